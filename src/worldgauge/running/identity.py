"""What a run depends on, so that work from before an interruption is used only by the same run."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

import worldgauge
from worldgauge.checks.study import Study
from worldgauge.rollout import torch_support
from worldgauge.rollout.blocks import Block
from worldgauge.rollout.traits import first_difference, random_windows, run_trial
from worldgauge.running.digest import digest
from worldgauge.running.isolation import seeded_generators

WINDOWS = 64
FIRST_STEPS = 10_000


@dataclass(frozen=True)
class Identity:
    facts: dict[str, Any]
    """By what a message calls it: settings as they are, and hashes of the rest."""
    behaviour: dict[str, np.ndarray]
    """What the model said in a few whole rollouts, and in the first step of many."""
    batch: int
    """The rows that fitted in memory, which may be fewer than the settings ask for."""

    def difference(self, earlier: "Identity") -> str | None:
        for name, value in self.facts.items():
            if value != (was := earlier.facts.get(name)):
                return f"{name} changed" + ("" if name.startswith("the ") else f" from {was!r} to {value!r}")
        if first_difference(self.behaviour, earlier.behaviour):
            return "the model changed, or its randomness ignores the seed"
        return None


def identify(study: Study, settings: dict[str, Any], data_hash: str) -> Identity:
    runner, world = study.runner, study.world
    assert runner is not None
    weights = [module.state_dict() for module in torch_support.modules(runner.model)]
    facts = {"worldgauge's version": worldgauge.__version__, "the model": digest(weights), **settings}
    facts |= {"the data": data_hash}
    facts |= {
        f"the {name}": digest(getattr(world, name))
        for name in ("env", "policy", "shifts", "control", "policies")
    }
    return Identity(
        facts, behaviour(study, study.schedule.horizon) | _first_steps(study), study.schedule.batch
    )


def behaviour(study: Study, steps: int) -> dict[str, np.ndarray]:
    """What the model says in rollouts from a few stretches from all over the data."""
    schedule = study.schedule
    count = min(WINDOWS, schedule.batch)
    block = random_windows(study.episodes, count, schedule.context, steps, np.random.default_rng(0))
    return _said(study, block, np.arange(count), steps)


def _first_steps(study: Study) -> dict[str, np.ndarray]:
    """One step from each of the earliest starts, since a change that shows in rare states alone can move a mean."""
    assert study.runner is not None
    if study.runner.takes_clips:  # a step would cost a whole rollout
        return {}
    schedule, said = study.schedule, defaultdict(list)
    left = FIRST_STEPS // schedule.context
    for indices in study.blocks:
        if not left:
            break
        block = Block(study.episodes, indices)
        counts = schedule.starts(block.lengths)
        episodes = np.repeat(np.arange(len(counts)), counts)[:left]
        times = (np.arange(len(episodes)) - (np.cumsum(counts) - counts)[episodes]) * schedule.stride
        tails, left = block.tails(episodes, times), left - len(episodes)
        for start in range(0, len(episodes), schedule.batch):
            rows = np.arange(start, min(start + schedule.batch, len(episodes)))
            for place, sketch in _said(study, tails, rows, 1).items():
                said[f"{place}, from each start"].append(sketch)
    return {place: np.concatenate(sketches) for place, sketches in said.items()}


def _said(study: Study, block: Block, episodes: np.ndarray, steps: int) -> dict[str, np.ndarray]:
    runner, schedule = study.runner, study.schedule
    assert runner is not None
    # A model that draws from another generator than the one it is given is still the same model.
    with seeded_generators(runner.model, 0):
        trial = run_trial(runner, block, episodes, schedule.context, schedule.horizon, 0, steps)
    return {place: row_sketch(array) for place, array in trial.arrays().items()}


def row_sketch(array: np.ndarray) -> np.ndarray:
    """One number a row, which any change to the row moves. It keeps the precision, which sets the tolerance."""
    flat = array.reshape(len(array), -1)
    return (flat @ np.linspace(1, 2, flat.shape[1])).astype(np.result_type(array, np.float32))
