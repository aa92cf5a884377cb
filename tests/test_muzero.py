"""A MuZero that somebody else trained: it plays perfectly, with a value that its bins cannot hold."""

import numpy as np
import pytest

import worldgauge as wg
from examples.muzero_cartpole import CartPoleMuZero
from worldgauge.planning import OwnPolicy, play


@pytest.fixture
def muzero(shared_data):
    return CartPoleMuZero(shared_data / "muzero-cartpole" / "weights.npz")


def test_the_adapter_gives_the_numbers_of_the_authors_code(muzero):
    state, root = muzero.observe(None, None, np.array([[0.01, -0.02, 0.03, 0.04]], np.float32), None)
    assert root.value.mean == pytest.approx([103.25], abs=0.01)
    assert root.policy.probs[0] == pytest.approx([0.3811, 0.6189], abs=1e-4)
    for action, reward, value in [(1, 1.070, 102.70), (1, 1.022, 101.13), (0, 1.012, 101.83)]:
        state, prediction = muzero.imagine(state, np.array([action]), None)
        assert prediction.reward.mean == pytest.approx([reward], abs=1e-3)
        assert prediction.value.mean == pytest.approx([value], abs=0.01)


def test_its_greedy_policy_never_drops_the_pole(muzero):
    assert play(muzero, "CartPole-v1", OwnPolicy(), seeds=range(20)).returns.tolist() == [500] * 20


def test_its_value_is_wrong_because_its_support_is_saturated(muzero):
    report = wg.evaluate(muzero, env="CartPole-v1", checks="utility")
    (finding,) = report.findings
    assert finding.code == "wrong-value"
    assert "saturated" in finding.message
    assert "117.4" in finding.message
    assert finding.evidence[0].estimate == report.measure("value/saturated")
    assert report.measure("value/saturated").value > 0.9
    # 500 rewards of 1, then the head's own value of about 101.5, averaged over the starts.
    left = np.arange(1, 501)
    returns = (1 - 0.997**left) / 0.003 + 0.997**left * 101.5
    assert report.measure("value/bias", 0).value == pytest.approx(101.5 - returns.mean(), abs=3)


def test_its_own_recorded_episodes_show_the_same_without_an_environment(muzero):
    episodes = play(muzero, "CartPole-v1", OwnPolicy(), seeds=range(8)).episodes
    report = wg.evaluate(muzero, data=episodes, checks="utility", horizon=3)
    assert [finding.code for finding in report.findings] == ["wrong-value"]
