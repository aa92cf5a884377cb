"""MuZero."""

import numpy as np
import pytest

import worldgauge as wg
from tests.zoo.families import Corridor, recorded, trained_and_reloaded
from worldgauge import zoo
from worldgauge.planning import TreeSearch

pytest.importorskip("torch")
pytest.importorskip("safetensors")

from worldgauge.zoo.muzero_targets import reanalyse
from worldgauge.zoo.replay import Replay


@pytest.mark.parametrize("frame_skip", [1, 2])
def test_it_conforms_and_survives_a_checkpoint(frame_skip, tmp_path):
    model = trained_and_reloaded("muzero", tmp_path, "CartPole-v1", frame_skip=frame_skip)
    assert wg.check_model(model, "CartPole-v1").imagine == ("reward", "value", "policy", "features")


def test_it_trains_on_recorded_data(tmp_path):
    assert trained_and_reloaded("muzero", tmp_path, data=recorded("CartPole-v1")).env is None


def test_what_it_cannot_learn_from_is_refused():
    with pytest.raises(wg.WorldgaugeError, match="Discrete"):
        zoo.train("muzero", "Pendulum-v1", preset="tiny")
    with pytest.raises(wg.WorldgaugeError, match="rewards"):
        zoo.train("muzero", data=recorded("CartPole-v1", rewards=False), preset="tiny")


@pytest.mark.parametrize("terminated", [True, False])
def test_an_ending_absorbs_and_a_cut_is_bootstrapped(terminated):
    data = wg.Episodes([wg.Episode(np.arange(4.0)[:, None], np.array([0, 1, 0]), [1, 2, 4], terminated)])
    model = zoo.train("muzero", data=data, preset="tiny", discount=0.5)
    replay = Replay(model)
    replay.add(data)
    unrolls = reanalyse(model, replay, TreeSearch(4), np.random.default_rng(0))
    first = int(unrolls.obs[:, 0].argmin())
    value = unrolls.value[first].cpu().numpy()

    assert unrolls.reward[first].tolist() == [1, 2, 4, 0, 0]
    assert unrolls.known[first].tolist() == [1, 1, 1, 1, terminated, terminated]
    assert unrolls.policy[first].sum(-1).tolist() == pytest.approx([1, 1, 1, 1 - terminated, 0, 0])
    assert (value[3] == 0) == terminated
    assert value[:3] == pytest.approx([3, 4, 4] + value[3] * np.array([0.125, 0.25, 0.5]))


def test_from_random_play_alone_it_learns_the_rewards_and_the_best_policy():
    sizes = {
        "steps": 250,
        "batch": 48,
        "unroll": 2,
        "simulations": 12,
        "reanalyse_every": 25,
        "reanalysed": 48,
    }
    data = wg.collect(Corridor, 50)
    model = zoo.train(
        "muzero", data=data, preset="tiny", discount=0.7, td_steps=1, learning_rate=0.02, **sizes
    )
    state, prediction = model.observe(None, None, np.arange(3.0)[:, None], None)
    assert prediction.policy.mode.tolist() == [1, 1, 1]
    for action, rewards in ((0, [0, 0, 0]), (1, [0, 0, 1])):
        _, prediction = model.imagine(state, np.full(3, action), None)
        assert prediction.reward.mean.tolist() == pytest.approx(rewards, abs=0.2)
