"""Specs, coders, networks and the replay buffer."""

import numpy as np
import pytest
from gymnasium import spaces

import worldgauge as wg
from worldgauge.errors import ModelError
from worldgauge.planning import ActionSpace

torch = pytest.importorskip("torch")

from worldgauge.zoo.config import Config  # noqa: E402
from worldgauge.zoo.model import ReferenceModel  # noqa: E402
from worldgauge.zoo.networks import Decoder, Encoder  # noqa: E402
from worldgauge.zoo.replay import Replay  # noqa: E402
from worldgauge.zoo.spec import Spec  # noqa: E402


def model_of(obs, action=None, space=None, **settings):
    steps = len(next(iter(obs.values())) if isinstance(obs, dict) else obs) - 1
    episodes = wg.Episodes([wg.Episode(obs, np.zeros(steps) if action is None else action)])
    return ReferenceModel(Config(**settings), Spec.of(episodes, space and ActionSpace(space)))


def counter(first, steps, terminated=False):
    values = first + np.arange(steps + 1.0)
    return wg.Episode(values[:, None], values[:-1], values[:-1], terminated)


def replay_of(episodes, **settings):
    model = ReferenceModel(Config(**settings), Spec.of(wg.Episodes(episodes)))
    replay = Replay(model)
    replay.add(episodes)
    return model, replay


def test_vectors_are_standardised_and_come_back_in_their_units():
    obs = np.random.default_rng(0).normal([100, 0, 7], [10, 1e-4, 0], (500, 3))
    coder = model_of(obs).observations
    flat = coder.flatten(obs)
    np.testing.assert_allclose(flat.mean(0), 0, atol=1e-4)
    np.testing.assert_allclose(flat.std(0), [1, 1, 0], atol=1e-2)
    head = coder.restore(flat, torch.full_like(flat, 0.5))
    np.testing.assert_allclose(head.mean, obs, rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(head.variance[0, :2].sqrt(), obs.std(0)[:2] / 2, rtol=1e-4)


@pytest.mark.parametrize("shape", [(37, 50, 3), (3, 37, 50), (37, 50), (37, 50, 1), (9, 12, 4)])
def test_frames_come_back_in_their_layout_and_range(shape):
    grid = np.indices(shape)
    ramp = sum(weight * axis / size for weight, axis, size in zip((120, 80, 40), grid, shape, strict=False))
    pair = np.stack([ramp, 250 - ramp])
    # A table of floats is no image.
    for frames in [pair.astype(np.uint8)] + [pair / 100 - 1] * (len(shape) == 3):
        coder = model_of(frames).observations
        flat = coder.flatten(frames)
        assert flat.shape == (2, coder.channels * 32 * 32)
        assert 0 <= flat.min() < flat.max() <= 1 + 1e-6
        assert np.abs(coder.restore(flat).numpy() - frames).max() < 0.03 * np.ptp(frames)


@pytest.mark.parametrize("side", [16, 64])
def test_networks_take_dicts_of_frames_and_vectors(side):
    rng = np.random.default_rng(0)
    obs = {
        "wrist": rng.integers(256, size=(6, 20, 24, 3), dtype=np.uint8),
        "joints": rng.normal(size=(6, 2, 2)),
        "depth": rng.random((6, 1, 10, 10)),
        "grip": rng.normal(size=6),
    }
    coder = model_of(obs, frame_size=side).observations
    flat = coder.flatten(obs)
    np.testing.assert_allclose(coder.restore(flat)["joints"], obs["joints"], atol=1e-5)
    encoder, decoder = Encoder(coder, 5, depth=2), Decoder(5, coder, depth=2)
    decoded = decoder(encoder(flat.unflatten(0, (2, 3))))
    torch.testing.assert_close(decoded[1, 2], decoder(encoder(flat[5:]))[0])
    restored = coder.restore(decoded.flatten(0, 1))
    assert [(key, part.shape) for key, part in restored.items()] == [(k, v.shape) for k, v in obs.items()]


def test_other_shapes_are_refused():
    model = model_of(np.zeros((3, 4)), np.zeros((2, 1)))
    with pytest.raises(ModelError, match=r"observations of shape \[4\], and these have \[3\]"):
        model.observations.flatten(np.zeros((1, 3)))
    with pytest.raises(ModelError, match=r"actions of shape \[1\], and these have \[2\]"):
        model.actions.encode(np.zeros((1, 2)))


@pytest.mark.parametrize("action", [3, -1, 0.5])
def test_an_action_that_is_none_of_the_choices_is_refused(action):
    coder = model_of(np.zeros((2, 1)), space=spaces.Discrete(3)).actions
    with pytest.raises(ModelError, match=f"whole numbers from 0 to 2 as actions, and got {action}"):
        coder.encode(np.array([1, action]))


def test_actions_are_encoded_by_their_space():
    coder = model_of(np.zeros((2, 1)), space=spaces.Discrete(3, start=-1)).actions
    assert coder.encode(np.array([-1, 1])).tolist() == [[1, 0, 0], [0, 0, 1]]
    assert coder.decode(torch.eye(3)).tolist() == [-1, 0, 1]
    coder = model_of(np.zeros((2, 1)), space=spaces.Box(0, 4, (1,)), frame_skip=2).actions
    assert coder.encode(np.array([[[0], [0]], [[2], [4]]])).tolist() == [[-1], [0.5]]
    assert coder.decode(torch.tensor([[0.5]])).tolist() == [[3]]


def test_recorded_actions_give_the_bounds():
    assert model_of(np.zeros((3, 1)), np.array([1, 2])).actions.choices == 3
    coder = model_of(np.zeros((3, 1)), np.array([[1.0, 5], [3, 5]])).actions
    assert coder.encode(np.array([[3.0, 5]])).tolist() == [[1, -1]]


def test_windows_keep_time_and_never_cross_episodes():
    model, replay = replay_of([counter(0, 2, terminated=True), counter(10, 7)])
    windows = replay.sample(np.random.default_rng(0), 200, 4)
    obs = model.observations.restore(windows.obs.flatten(0, 1)).reshape(200, 5).round()
    assert torch.equal(obs.diff(), windows.mask)
    assert torch.equal(windows.reward, obs[:, :-1] * windows.mask)
    assert torch.equal(windows.terminated > 0, obs[:, 1:] == 2)
    real = windows.mask > 0
    torch.testing.assert_close(model.actions.decode(windows.action[real]), windows.reward[real])


def test_windows_show_the_true_rate_of_termination():
    rng = np.random.default_rng(0)
    _, replay = replay_of([counter(0, steps, True) for steps in rng.geometric(0.1, 1000)])
    windows = replay.sample(rng, 20_000, 8)
    assert windows.mean(windows.terminated) == pytest.approx(1000 / replay.lengths.sum(), rel=0.04)


def test_a_frame_skip_keeps_a_short_last_step():
    model, replay = replay_of([counter(0, 5, terminated=True)], frame_skip=2)
    windows = replay.windows(np.array([0]), np.array([0]), 3)
    assert model.observations.restore(windows.obs[0]).round().ravel().tolist() == [0, 2, 4, 5]
    assert windows.reward.tolist() == [[1, 5, 4]]
    assert windows.terminated.tolist() == [[0, 0, 1]]
