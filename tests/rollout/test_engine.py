"""The time convention, boundaries, and the kinds of model and state that the engine takes."""

from dataclasses import dataclass

import numpy as np
import pytest

import worldgauge as wg
from tests.worlds import A, B, codes, linear_episodes, linear_model


def mse(model, data, **settings):
    report = wg.evaluate(model, data=data, checks="prediction", **settings)
    return report.curve("obs/mse").value


def ragged(count=7):
    episodes = linear_episodes(0, count)
    return wg.Episodes(
        [wg.Episode(e.obs[: 3 * i + 2], e.action[: 3 * i + 1]) for i, e in enumerate(episodes)]
    )


def by_hand(episodes, horizon, context=1, stride=1):
    errors = [[] for _ in range(horizon)]
    for episode in episodes:
        for start in range(context - 1, len(episode), stride):
            x = episode.obs[start]
            for k in range(min(horizon, len(episode) - start)):
                x = A @ x + B @ episode.action[start + k]
                errors[k].append(np.mean((x - episode.obs[start + k + 1]) ** 2))
    return [np.mean(step) for step in errors]


class Linear:
    def observe(self, state, action, obs, rng):
        return self.pack(obs), wg.Prediction()

    def imagine(self, state, action, rng):
        x = self.unpack(state) @ A.T + action @ B.T
        return self.pack(x), wg.Prediction(obs=x)

    def pack(self, x):
        return x

    unpack = pack


def test_step_k_is_k_actions_after_the_last_observation():
    seen = []

    def step(obs, action):
        seen.append(obs[0, 0] + action[0, 0])
        return obs + action

    episode = wg.Episode([[0.0], [1], [11], [111]], [[1.0], [10], [100]])
    assert mse(wg.from_step(step), [episode], stride=3) == (0, 0, 0)
    assert seen[-3:] == [1, 11, 111]


def test_no_rollout_crosses_from_one_episode_into_the_next():
    episodes = [wg.Episode([0.0, 1, 2], [0, 0]), wg.Episode([10.0, 11], [0])]
    report = wg.evaluate(wg.from_step(lambda obs, action: obs + 1), data=episodes, checks="prediction")
    assert report.curve("obs/mse").value == (0, 0)
    assert report.curve("obs/mse").n == (2, 1)
    assert report.data["rollouts"] == 3


@pytest.mark.parametrize(("context", "stride", "batch"), [(1, 1, None), (1, 1, 3), (3, 2, 5), (2, 7, 1)])
def test_it_agrees_with_a_plain_loop(context, stride, batch):
    measured = mse(Linear(), ragged(), horizon=6, context=context, stride=stride, batch=batch)
    assert measured == pytest.approx(by_hand(ragged(), 6, context, stride))


def test_each_observation_is_filtered_once():
    class Counting(Linear):
        rows = 0

        def observe(self, state, action, obs, rng):
            self.rows += len(obs)
            return super().observe(state, action, obs, rng)

    model = Counting()
    mse(model, linear_episodes(0, 10, 50))
    trial = 2 * 2 * 4
    assert model.rows == 10 * 51 + trial


def test_pooled_units_give_the_same_mean():
    episodes = linear_episodes(0, 700, 3)
    report = wg.evaluate(Linear(), data=episodes, checks="prediction")
    assert report.curve("obs/mse").value == pytest.approx(by_hand(episodes, 3))
    assert report.measure("obs/mse", 1).n == 700


@dataclass(frozen=True)
class Record:
    x: dict
    label: str


class InDataclass(Linear):
    def pack(self, x):
        return Record({"x": [x, None]}, "text")

    def unpack(self, state):
        return state.x["x"][0]


class WritesInPlace(Linear):
    def imagine(self, state, action, rng):
        state[:] = state @ A.T + action @ B.T
        action[:] = 99
        return state, wg.Prediction(obs=state)


class GrowingCache(Linear):
    def observe(self, state, action, obs, rng):
        return obs[:, None] if state is None else np.concatenate([state, obs[:, None]], 1), wg.Prediction()

    def imagine(self, state, action, rng):
        x = state[:, -1] @ A.T + action @ B.T
        return np.concatenate([state, x[:, None]], 1), wg.Prediction(obs=x)


class BatchSecond(Linear):
    def pack(self, x):
        return x.T

    unpack = pack

    def select(self, state, rows):
        return state[:, rows]


class WholeClip:
    observe, pack = Linear.observe, Linear.pack

    def rollout(self, state, actions, rng):
        assert actions.shape[1] == 6
        return wg.Prediction(
            obs=np.stack([state := state @ A.T + a @ B.T for a in actions.swapaxes(0, 1)], 1)
        )


@pytest.mark.parametrize("kind", [InDataclass, WritesInPlace, GrowingCache, BatchSecond, WholeClip])
def test_every_kind_of_state_gives_the_same_numbers(kind):
    episodes = ragged()
    before = episodes.fingerprint()
    report = wg.evaluate(kind(), data=episodes, horizon=6)
    assert report.curve("obs/mse").value == pytest.approx(by_hand(episodes, 6))
    assert episodes.fingerprint() == before


def test_a_model_that_skips_frames_counts_steps_in_the_environments():
    class Skipping(Linear):
        frame_skip = 2

        def imagine(self, state, action, rng):
            return super().imagine(super().imagine(state, action[:, 0], rng)[0], action[:, 1], rng)

    episodes = linear_episodes(0, 5, 12)
    curve = wg.evaluate(Skipping(), data=episodes, horizon=4, checks="prediction").curve("obs/mse")
    assert curve.steps == (2, 4)
    assert curve.value == pytest.approx(by_hand(episodes, 4, stride=2)[1::2])
    with pytest.raises(wg.WorldgaugeError, match="multiple of 2"):
        wg.evaluate(Skipping(), data=episodes, horizon=5)


def test_the_seed_alone_decides_the_numbers():
    episodes = linear_episodes(0, 6)
    first = mse(linear_model(), episodes, seed=1)
    np.random.seed(5)  # noqa: NPY002
    assert wg.evaluate(linear_model(), data=episodes, seed=1).curve("obs/mse").value == first
    assert mse(linear_model(), episodes, seed=2) != first


def test_a_module_gets_tensors_and_is_left_as_it_was_found():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Parameter(torch.tensor(np.hstack([A, B]).T, dtype=torch.float32))
            self.dropout, self.frozen = torch.nn.Dropout(0.5), torch.nn.Dropout().eval()

        def forward(self, obs, action):
            assert not torch.is_grad_enabled()
            return torch.distributions.Normal(self.dropout(torch.cat([obs, action], -1)) @ self.weights, 0.2)

    net, generator = Net(), torch.get_rng_state()
    assert mse(wg.from_step(net, sample=False), ragged(), horizon=6) == pytest.approx(
        by_hand(ragged(), 6), rel=1e-4
    )
    assert not codes(wg.evaluate(wg.from_step(net), data=linear_episodes(0)))
    assert (net.dropout.training, net.frozen.training, net.weights.grad) == (True, False, None)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_jax_model_is_compiled_for_few_batch_sizes():
    jax = pytest.importorskip("jax")
    sizes = []

    @jax.jit
    def advance(state, action):
        sizes.append(len(action))
        return {"x": state["x"].at[:].set(state["x"] @ A.T + action @ B.T), "keys": state["keys"]}

    class Jitted:
        def observe(self, state, action, obs, rng):
            return {
                "x": jax.numpy.asarray(obs),
                "keys": jax.random.split(jax.random.key(0), len(obs)),
            }, wg.Prediction()

        def imagine(self, state, action, rng):
            state = advance(state, action)
            return state, wg.Prediction(obs=state["x"])

    assert mse(Jitted(), ragged(12), horizon=15) == pytest.approx(by_hand(ragged(12), 15), rel=1e-4)
    assert len(sizes) <= 5


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda obs, action: obs[:, :1],
            r"has shape \(4, 1\), but a batch of observations has shape \(4, 2\)",
        ),
        (lambda obs, action: (obs, 0), "Prediction"),
        (lambda obs, action: wg.Prediction(obs, reward=obs), r"reward head has shape \(4, 2\)"),
        (lambda obs, action: wg.Prediction(obs, terminated=obs[:, 0] + 9), "outside 0 to 1"),
        (lambda obs, action: {}[0], r"imagine raised KeyError at .*test_engine.py, line \d+"),
    ],
)
def test_a_broken_model_gets_the_cause_and_the_place(step, message):
    with pytest.raises(wg.ModelError, match=message):
        mse(wg.from_step(step), ragged())


def test_an_error_late_in_the_run_names_the_step():
    class Fragile(Linear):
        def observe(self, state, action, obs, rng):
            assert len(obs) > 1
            return super().observe(state, action, obs, rng)

    with pytest.raises(wg.ModelError, match="observation 17 of episode 6"):
        mse(Fragile(), ragged())


def test_any_pytorch_distribution_can_be_a_head():
    torch = pytest.importorskip("torch")

    def step(obs, action):
        return torch.distributions.StudentT(200, torch.tensor(obs @ A.T + action @ B.T), 0.2)

    report = wg.evaluate(
        wg.from_step(step), data=linear_episodes(0), horizon=2, checks=["prediction", "calibration"]
    )
    assert report.measure("obs/coverage90", 2).value == pytest.approx(0.9, abs=0.03)
    assert "obs/nll" not in report.meanings
