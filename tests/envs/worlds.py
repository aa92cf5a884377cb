"""Small environments whose right answers are plain."""

import gymnasium
import numpy as np
from gymnasium import spaces


def box(*shape):
    return spaces.Box(-np.inf, np.inf, shape, np.float64)


def latest(name):
    """The newest version of an environment that this Gymnasium has."""
    return max(known for known in gymnasium.registry if known.startswith(f"{name}-v"))


class Counter(gymnasium.Env):
    """Observes the step count in one reused buffer, pays 1 a step and terminates at `length`."""

    def __init__(self, length=3):
        self.length = length
        self.observation_space, self.action_space = box(1), spaces.Discrete(2)
        self.buffer = np.zeros(1)
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[:] = 0
        return self.buffer, {}

    def step(self, action):
        self.buffer += 1
        return self.buffer, 1.0, bool(self.buffer[0] == self.length), False, {}

    def close(self):
        self.closed = True


class Walk(gymnasium.Env):
    """x' = x + gain · a + noise, which is uniform on [-1, 1] as the actions are."""

    def __init__(self):
        self.observation_space, self.action_space = box(1), spaces.Box(-1, 1, (1,), np.float64)
        self.gain, self.unused = 1.0, 1.0

    def noise(self):
        return self.np_random.uniform(-1, 1, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = np.zeros(1)
        return self.x, {}

    def step(self, action):
        self.x = self.x + self.gain * action + self.noise()
        return self.x, float(self.x[0]), False, False, {}


class Sampled(gymnasium.Env):
    """Observes samples of any space, and insists on actions of its action space."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = box(1) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), 0.0, False, False, {}
