"""The RSSM, and its actor and critic."""

from functools import partial

import numpy as np
import pytest

import worldgauge as wg
from tests.zoo.families import Corridor, recorded, trained_and_reloaded
from worldgauge import zoo
from worldgauge.planning import OwnPolicy, play
from worldgauge.zoo.arena import Arena

torch = pytest.importorskip("torch")
pytest.importorskip("safetensors")

from worldgauge.zoo.actor_critic import lambda_returns  # noqa: E402
from worldgauge.zoo.rssm_latents import one_hot_draw  # noqa: E402


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {"frame_skip": 2}),
        ("CartPole-v1", {"latent": "categorical"}),
        (Arena, {"actor": False, "frame_size": 16}),
    ],
)
def test_it_conforms_and_survives_a_checkpoint(env, settings, tmp_path):
    summary = wg.check_model(trained_and_reloaded("rssm", tmp_path, env, **settings), env)
    assert summary.stochastic
    assert ("policy" in summary.observe) == settings.get("actor", True)


@pytest.mark.parametrize("rewards", [True, False])
def test_recorded_data_trains_an_actor_only_with_rewards(rewards, tmp_path):
    data = recorded("Pendulum-v1", rewards)
    heads = wg.check_model(trained_and_reloaded("rssm", tmp_path, data=data), data=data).imagine
    assert [name in heads for name in ("reward", "value", "policy")] == [rewards] * 3


@pytest.mark.parametrize("sees_actions", [True, False])
def test_actions_reach_the_state_only_if_it_sees_them(sees_actions):
    model = zoo.train("rssm", "Pendulum-v1", preset="tiny", sees_actions=sees_actions).cpu()
    state, _ = model.observe(None, None, torch.ones(1, 3), None)
    left, right = (model.imagine(state, torch.full((1, 1), a), None)[1].latent.mean for a in (-2.0, 2.0))
    assert torch.equal(left, right) != sees_actions


def test_lambda_returns_are_the_weighted_mean_of_n_step_returns():
    reward, carry, value = np.random.default_rng(0).uniform(size=(3, 5))
    discounts = np.append(1, carry.cumprod())
    n_step = (discounts[:-1] * reward).cumsum() + discounts[1:] * value
    weights = np.append(0.3 * 0.7 ** np.arange(4), 0.7**4)
    returns = lambda_returns(*map(torch.tensor, (reward, carry, value)), mix=0.7)
    assert returns[0].item() == pytest.approx(weights @ n_step)
    assert returns[-1].item() == pytest.approx(reward[-1] + carry[-1] * value[-1])


def test_classes_are_drawn_by_their_probabilities():
    torch.manual_seed(0)
    probs = torch.tensor([0.2, 0, 0.5, 0.3])
    assert one_hot_draw(probs.expand(20_000, 4)).mean(0).tolist() == pytest.approx(probs.tolist(), abs=0.015)


@pytest.mark.parametrize("discrete", [True, False], ids=["reinforce", "through the dynamics"])
def test_the_actor_learns_in_imagination_alone(discrete):
    env = partial(Corridor, discrete)
    rates = {"learning_rate": 0.02, "actor_learning_rate": 0.005}
    sizes = {"episodes": 100, "steps": 200, "batch": 24, "length": 3, "dreams": 32, "units": 2}
    model = zoo.train("rssm", env, preset="tiny", rounds=0, discount=0.8, **rates, **sizes)
    assert play(model, env, None, seeds=range(20)).returns.mean() < 0.8
    assert play(model, env, OwnPolicy(), seeds=range(20)).returns.mean() == 1
