"""Exact models under all eight checks at once, where every check's false alarms add up.

Episodes are cut short and the planner is that of `control.py`, so that a report takes a few seconds.
"""

from dataclasses import replace
from functools import partial

import gymnasium as gym

import worldgauge as wg
from benchmarks.validity.case import Case
from benchmarks.validity.control import SETTINGS
from tests.simulators import WORLDS, model_of


class WithLatent:
    """The observation doubles as the latent, so that the latent check runs too."""

    def __init__(self, dynamics):
        self.model = model_of(dynamics)

    def observe(self, state, action, obs, rng):
        state, posterior = self.model.observe(state, action, obs, rng)
        return state, replace(posterior, latent=obs)

    def imagine(self, state, action, rng):
        state, prior = self.model.imagine(state, action, rng)
        return state, replace(prior, latent=prior.obs)


def run(world, seed):
    env, dynamics = WORLDS[world]
    env = partial(gym.make, env, max_episode_steps=60) if isinstance(env, str) else env
    report = wg.evaluate(WithLatent(dynamics), env=env, control=SETTINGS[world], seed=seed)
    assert report.skipped.keys() <= {"calibration"}, report.skipped  # which a point forecast lacks
    return report


CASES = [Case(f"{world}, exact, all checks", partial(run, world), None) for world in WORLDS]
