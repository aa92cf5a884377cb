"""Logs of Gymnasium's vector environments, checked step by step against the simulator."""

import functools

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from worldgauge import DataError, load_episodes

pytestmark = pytest.mark.skipif(not hasattr(gym.vector, "AutoresetMode"), reason="It needs Gymnasium 1.1.")
STEPS, ENVS = 100, 3


@functools.cache
def log(mode):
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * ENVS, autoreset_mode=mode)
    envs.action_space.seed(0)
    obs, rows = envs.reset(seed=0)[0], []
    for _ in range(STEPS):
        action = envs.action_space.sample()
        after, reward, terminated, truncated, _ = envs.step(action)
        rows.append((obs, action, reward, after, terminated, truncated))
        obs = after
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def assert_real(episodes, least):
    world = gym.make("CartPole-v1").unwrapped
    for episode in episodes:
        for obs, action, after in zip(episode.obs, episode.action, episode.obs[1:], strict=False):
            world.reset()
            world.state = obs.astype(float)
            np.testing.assert_allclose(world.step(int(action))[0], after, atol=1e-4)
        assert (episode.reward == 1).all()
    assert episodes.lengths.sum() >= least


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("axes", ["steps, envs", "envs, steps", "steps"])
@pytest.mark.parametrize("kept", ["next_obs", "T+1", "T"])
def test_no_reset_becomes_a_transition(tmp_path, mode, axes, kept):
    arrays = dict(log(mode))
    after = arrays["next_obs"] if kept == "next_obs" else arrays.pop("next_obs")
    if kept == "T+1":
        arrays["obs"] = np.concatenate([arrays["obs"], after[-1:]])
    arrange = {
        "steps, envs": lambda a: a,
        "envs, steps": lambda a: a.swapaxes(0, 1),
        "steps": lambda a: a[:, 0],
    }
    np.savez(tmp_path / "log.npz", **{name: arrange[axes](array) for name, array in arrays.items()})
    episodes = load_episodes(tmp_path / "log.npz", format="transitions" if kept == "T" else None)
    assert_real(episodes, 0.9 * STEPS * (1 if axes == "steps" else ENVS))
    assert episodes[0].terminated is (True if mode == "NextStep" else None)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_table_with_the_environments_in_turns(tmp_path, mode):
    arrays = {name: array.reshape(STEPS * ENVS, -1) for name, array in log(mode).items()}
    table = pd.DataFrame(arrays["obs"], columns=list("abcd")).assign(env_id=np.arange(STEPS * ENVS) % ENVS)
    table = table.assign(**{name: arrays[name] for name in ("action", "reward", "terminated")})
    table.to_csv(tmp_path / "log.csv", index=False)
    assert_real(load_episodes(tmp_path / "log.csv", obs=list("abcd")), 0.9 * STEPS * ENVS)


def test_time_first_with_no_flag_is_not_guessed(tmp_path):
    walk = np.random.default_rng(0).normal(size=(50, 4, 2)).cumsum(0)
    np.savez(tmp_path / "log.npz", obs=walk, action=walk)
    with pytest.raises(DataError, match="If that is time, swap the two axes"):
        load_episodes(tmp_path / "log.npz", format="transitions")
    np.savez(tmp_path / "log.npz", obs=walk, action=walk, lengths=[4] * 50)
    assert len(load_episodes(tmp_path / "log.npz", format="transitions")) == 50


@pytest.mark.parametrize("has_next", [True, False])
def test_episodes_that_start_with_no_reward_keep_their_first_step(tmp_path, has_next):
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(12, 21, 2)).cumsum(1)
    arrays = {"obs": obs[:, :-1], "action": np.diff(obs, axis=1), "reward": np.tile(np.arange(20.0), (12, 1))}
    arrays |= {"done": arrays["reward"] == 19} | ({"next_obs": obs[:, 1:]} if has_next else {})
    np.savez(tmp_path / "log.npz", **{name: np.concatenate(array) for name, array in arrays.items()})
    assert set(load_episodes(tmp_path / "log.npz", format="transitions").lengths) == {19 + has_next}
