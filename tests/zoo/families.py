"""What the tests of the ensemble, the RSSM, the JEPA and MuZero share."""

import gymnasium
import numpy as np

import worldgauge as wg
from worldgauge import zoo


def trained_and_reloaded(name, folder, env=None, data=None, **settings):
    """A tiny model from its checkpoint, once it has passed `check_model` and scored as it did before saving."""
    model = zoo.train(name, env, data, out=folder, preset="tiny", **settings)
    loaded = zoo.load(folder)
    data = wg.collect(env, 3, max_steps=12) if data is None else data
    wg.check_model(loaded, data=data)
    before, after = (
        wg.evaluate(m, data=data, horizon=2, stride=4, particles=2).table() for m in (model, loaded)
    )
    assert len(before)
    assert before.equals(after)
    return loaded


def recorded(env, rewards=True):
    """Episodes with dict observations, as a robot's log has them."""
    return wg.Episodes(
        wg.Episode(
            {"a": e.obs[:, :1], "b": e.obs[:, 1:]}, e.action, e.reward if rewards else None, e.terminated
        )
        for e in wg.collect(env, 4, max_steps=12)
    )


class Corridor(gymnasium.Env):
    """From cell 0, 1 or 2, walking right earns 1 on reaching cell 3, which ends the episode."""

    observation_space = gymnasium.spaces.Box(0, 3, (1,))

    def __init__(self, discrete=True):
        self.action_space = gymnasium.spaces.Discrete(2) if discrete else gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.time = float(self.np_random.integers(3)), 0
        return np.float32([self.cell]), {}

    def step(self, action):
        move = 2 * action - 1 if self.action_space.shape == () else np.clip(action[0], -1, 1)
        self.cell, self.time = float(np.clip(self.cell + move, 0, 3)), self.time + 1
        return np.float32([self.cell]), float(self.cell == 3), self.cell == 3, self.time >= 8, {}
