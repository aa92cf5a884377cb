"""What leaves a model's device. With no GPU at hand, tensors on the CPU count their own trips to NumPy."""

import numpy as np
import pytest

import worldgauge as wg
from tests.simulators import LinearEnv
from tests.worlds import linear_episodes
from worldgauge.planning import ActionSpace, Objective, Position, Problem
from worldgauge.rollout.runner import Runner

torch = pytest.importorskip("torch")
BINS = np.linspace(-5, 5, 51)


class Decoding(torch.nn.Module):
    """Has a wide latent, and a reward over 51 bins."""

    def observe(self, state, action, obs, rng):
        return obs, wg.Prediction()

    def imagine(self, state, action, rng):
        state, bins = state + action, torch.tensor(BINS)
        reward = wg.TwoHot(-((state[:, :1] - bins) ** 2), BINS, transform=None, interpolate="raw")
        latent = torch.distributions.Normal(state.repeat(1, 50), 1.0)
        return state, wg.Prediction(obs=state, reward=reward, latent=latent)


def test_plans_are_scored_from_means_that_are_taken_on_the_device(monkeypatch):
    runner, rng, obs = Runner(Decoding()), np.random.default_rng(0), np.zeros((1, 2))
    plans, moved, to_numpy = rng.uniform(-1, 1, (1, 7, 3, 1)), [], torch.Tensor.numpy
    with runner.running():
        position = Position(*runner.observe(None, None, obs, rng), obs)
        problem = Problem(runner, ActionSpace(LinearEnv.action_space), Objective(), rng)
        with monkeypatch.context() as patch:
            patch.setattr(
                torch.Tensor, "numpy", lambda x, **how: moved.append(x.numel()) or to_numpy(x, **how)
            )
            scores = problem.score(position, plans)
        assert isinstance(runner.imagine(position.state, plans[0, :1, 0], rng)[1].reward, wg.TwoHot)
    # The bins' weights are a narrow Gaussian about the first coordinate.
    assert scores == pytest.approx(plans.cumsum(2).sum((2, 3)), abs=5e-3)
    assert sum(moved) == 7 * 3  # one number a row and step


def test_what_eval_mode_did_to_a_module_is_undone():
    class Merging(Decoding):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    with Runner(model := Merging()).running():
        assert model.merged
    assert not model.merged


def test_a_module_that_is_reached_through_a_closure_runs_in_eval_mode_and_keeps_its_statistics():
    nets = {"dynamics": torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Dropout())}

    def predict(obs):
        return nets["dynamics"](torch.tensor(obs).float())

    model = wg.from_step(lambda obs, action: predict(obs))
    report = wg.evaluate(model, data=linear_episodes(0, 5), horizon=1, checks="prediction")
    assert report.measure("obs/mse", 1).value == pytest.approx(
        report.measure("obs/mse", 1, "persistence").value, rel=1e-3
    )
    assert (nets["dynamics"][0].num_batches_tracked, nets["dynamics"].training) == (0, True)
