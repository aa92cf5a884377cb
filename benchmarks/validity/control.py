"""Exact models and planted faults for the control check.

Episodes are cut to at most 60 steps and the effort is lowered, so that a report takes a second or two.
"""

from functools import partial

import gymnasium as gym
import numpy as np

import worldgauge as wg
from benchmarks.validity.case import Case
from tests.simulators import WORLDS, model_of
from worldgauge.planning import CEM, Control, RandomShooting

CONTINUOUS = CEM(horizon=15, candidates=8, iterations=2, replan=3)
SETTINGS = {
    "pendulum": Control(CONTINUOUS, max_steps=100, effort=0.35),
    "cartpole": Control(RandomShooting(horizon=15, candidates=8), max_steps=60, effort=0.15),
    "noisy linear": Control(CEM(horizon=8, candidates=8, iterations=2, replan=2), particles=2, effort=0.2),
    "mountain car": Control(CONTINUOUS, max_steps=30, effort=0.1),
}


class HiddenTarget(gym.Env):
    """Pays for pushing towards a side that is drawn at the reset and never shown. The simulator knows it."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.steps, self.x = self.np_random.choice([-1, 1]), 0, np.zeros(1)
        return self.x, {}

    def step(self, action):
        self.x, self.steps = self.x + action, self.steps + 1
        return self.x, float(self.side * action[0]), False, self.steps >= 20, {}


class DrawnBelief:
    """Exact for `HiddenTarget`: each particle draws a side, and a planner can make that particle look rich."""

    def observe(self, state, action, obs, rng):
        return (obs, rng.choice([-1.0, 1.0], len(obs)) if state is None else state[1]), wg.Prediction()

    def imagine(self, state, action, rng):
        x, side = state
        return (x + action, side), wg.Prediction(obs=x + action, reward=side * action[:, 0])


def run(model, env, control, seed):
    return wg.evaluate(model, env=env, checks="control", control=control, episodes=10, horizon=2, seed=seed)


def case(world, name, expected, **faults):
    env, dynamics = WORLDS[world]
    return Case(
        f"{world}, {name}", partial(run, model_of(dynamics, **faults), env, SETTINGS[world]), expected
    )


def reverse(action):
    return -action if action.dtype.kind == "f" else 1 - action


def ignore(action):
    return np.zeros_like(action) if action.dtype.kind == "f" else np.full(action.shape, 0.5)


FAULTY = ("pendulum", "cartpole", "noisy linear")
HIDDEN = Control(CEM(horizon=5, candidates=8, iterations=2), particles=1, effort=0.1)
CASES = [
    *(case(world, "exact", None) for world in WORLDS),
    Case("hidden state, exact", partial(run, DrawnBelief(), HiddenTarget, HIDDEN), None),
    *(case(world, "reversed actions: return", "poor-control", action_fault=reverse) for world in FAULTY),
    *(case(world, "ignored actions", "poor-control", action_fault=ignore) for world in FAULTY),
    *(case(world, "reversed actions: plans", "exploitable", action_fault=reverse) for world in FAULTY),
]
