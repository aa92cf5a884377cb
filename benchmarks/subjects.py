"""What the benchmarks of whole runs evaluate: a small, quick model of Pendulum-v1 that every check can run on.

It counts the seconds inside itself and inside the simulator, and leaves them in the file that SECONDS_FILE names.
"""

import atexit
import os
import time
from functools import wraps
from itertools import pairwise
from pathlib import Path

import numpy as np

import worldgauge as wg

INSIDE = {"seconds": 0.0}
STD = np.float32(0.01)


def counted(function):
    @wraps(function)
    def timed(*arguments, **keywords):
        started = time.perf_counter()
        try:
            return function(*arguments, **keywords)
        finally:
            INSIDE["seconds"] += time.perf_counter() - started

    return timed


def count_the_simulator():
    from gymnasium.wrappers import TimeLimit  # the outermost layer of what Gymnasium makes

    TimeLimit.step, TimeLimit.reset = counted(TimeLimit.step), counted(TimeLimit.reset)


if file := os.environ.get("SECONDS_FILE"):
    count_the_simulator()
    atexit.register(lambda: Path(file).write_text(str(INSIDE["seconds"])))


class Model:
    """The true equations, nudged by a random network of two hidden layers, with a Gaussian latent."""

    def __init__(self, width=64, gravity=10.0):
        rng, sizes = np.random.default_rng(0), (4, width, width, 3)
        self.gravity = gravity
        self.weights = [rng.normal(0, a**-0.5, (a, b)).astype("f4") for a, b in pairwise(sizes)]

    @counted
    def observe(self, state, action, obs, rng):
        return obs, wg.Prediction(obs=obs, latent=wg.Normal(obs, std=STD / 2))

    @counted
    def imagine(self, state, action, rng):
        angle, speed, torque = np.arctan2(state[:, 1], state[:, 0]), state[:, 2], action[:, 0].clip(-2, 2)
        reward = -(angle**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = np.clip(speed + (1.5 * self.gravity * np.sin(angle) + 3 * torque) * 0.05, -8, 8)
        angle = angle + speed * 0.05
        hidden = np.hstack([state, action], dtype="f4")
        for weight in self.weights:
            hidden = np.tanh(hidden @ weight)
        mean = np.stack([np.cos(angle), np.sin(angle), speed], 1, dtype="f4") + STD * hidden
        forecast = wg.Normal(mean, std=STD)
        drawn = mean + STD * rng.standard_normal(mean.shape, "f4")
        return drawn, wg.Prediction(obs=forecast, latent=forecast, reward=reward)


def wide():
    return Model(width=512)


def worse(seed=0):
    return Model(gravity=8 + seed / 100)


def better(seed=0):
    return Model(gravity=10 + seed / 100)


CHECKPOINTS = {f"epoch-{number}": Model(gravity=6.0 + number) for number in range(5)}
CONTROL = wg.planning.Control(
    wg.planning.RandomShooting(horizon=8, candidates=16), episodes=5, max_steps=30, effort=0.05
)
