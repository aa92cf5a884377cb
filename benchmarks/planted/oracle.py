"""Whether a fault is material, from the sound model beside it. Nothing here uses the diagnosis."""

from dataclasses import replace
from functools import cache

import numpy as np

from benchmarks.planted.faults import Setup
from worldgauge.planning import play

EPISODES = 40
LOST_RETURN = 0.2
"""Of what the sound model gains over random actions."""
DYNAMICS, REWARD, ENDING, SPREAD = 0.1, 0.2, 0.4, 2.0
"""Squared gaps to the sound model: of a dimension's squared change, of the reward's size, and of the flag's variance.
And a factor on the deviation."""


@cache
def is_material(world, kind, strength):
    faulty, sound = (change(Setup.exact(world), strength) for change in (kind.plant, kind.mended))
    own, best, random = _played(faulty), _played(sound), _played(replace(sound, planner=None))
    if best.returns.mean() - own.returns.mean() >= LOST_RETURN * (
        best.returns.mean() - random.returns.mean()
    ):
        return True
    if kind.component == "uncertainty":
        return not world.noise / SPREAD < faulty.model.std < world.noise * SPREAD
    # A latent is judged by the observation behind it.
    models = [replace(each.model, shows="obs", std=0) for each in (faulty, sound)]
    return any(_errs(*models, played.episodes) for played in (random, own))


@cache
def _played(setup):
    model, particles = setup.model, 4 if setup.model.world.noise or setup.model.std else 1
    seeds = range(EPISODES)
    return play(
        model, setup.env, setup.planner, seeds=seeds, max_steps=model.world.steps, particles=particles
    )


def _errs(faulty, sound, episodes):
    gaps = np.square(_one_step(faulty, episodes) - _one_step(sound, episodes)).mean(0)
    change = np.concatenate([np.square(np.diff(episode.obs, axis=0)) for episode in episodes]).mean(0)
    reward = np.concatenate([episode.reward for episode in episodes])
    sizes = [
        *(DYNAMICS * change),
        REWARD * max(reward.var(), (reward.mean() / 2) ** 2),
        ENDING * len(episodes) / len(reward),
    ]
    return bool((gaps > sizes).any())


def _one_step(model, episodes):
    """[steps, the observation's dimensions, the reward and the ending]"""
    lengths, rng, rows = episodes.lengths, np.random.default_rng(0), []
    state = model.observe(None, None, np.array([episode.obs[0] for episode in episodes]), rng)[0]
    for time in range(lengths.max()):
        steps = list(zip(episodes, np.minimum(time, lengths - 1), strict=True))
        action = np.array([episode.action[step] for episode, step in steps])
        said = model.imagine(state, action, rng)[1]
        rows.append(np.column_stack([said.obs, said.reward, said.terminated])[time < lengths])
        state = model.observe(
            state, action, np.array([episode.obs[step + 1] for episode, step in steps]), rng
        )[0]
    return np.concatenate(rows)
