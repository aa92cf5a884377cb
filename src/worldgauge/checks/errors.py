"""The errors of the model and of the baselines beside it, which several checks read."""

from collections.abc import Iterator

import numpy as np

from worldgauge.arrays import Array, beside, namespace
from worldgauge.checks.gathering import Gathered, Step, Tallier
from worldgauge.checks.recording import Recorder, rooted
from worldgauge.checks.results import MODEL, Meaning
from worldgauge.checks.study import Study
from worldgauge.checks.units import Slice
from worldgauge.models.baselines import UNFITTED, FittedDynamics, unfitted
from worldgauge.rollout.engine import Rollouts
from worldgauge.stats.statistic import Statistic

SUBJECTS = (MODEL, *UNFITTED, "linear")
PARTICLE_NOTE = "includes the particles' sampling noise"

MEANINGS = {
    "obs/mse": Meaning(
        "How far is the mean forecast from what happened, squared, in the data's units?",
        "It includes the world's own noise, and the dimensions with the largest units dominate it.",
    ),
    "obs/nrmse": Meaning(
        "How large is the error against each dimension's own spread? At 1 it is as large as guessing the mean.",
        "It weighs all dimensions alike, whether or not they matter to the task.",
    ),
}


def lacks(study: Study, what: str) -> bool:
    """Whether saved rollouts came without something that a live model's always have.

    That is the "context" observation, the one before it ("velocity"), the "last reward", the "context latent",
    or "transitions" to fit a baseline on. Nothing may be reported that would rest on it.
    """
    return what in study.absent


def starting_obs(study: Study, rollouts: Rollouts, back: int = 0) -> np.ndarray:
    """The flat observation that each rollout starts from, or the one `back` before it where there is one."""
    block = rollouts.block
    return study.layout.flatten(
        block.obs(block.first[rollouts.episode] + np.maximum(rollouts.time - back, 0))
    )


class Track:
    """Fitted dynamics, run open loop beside the model."""

    def __init__(self, dynamics: FittedDynamics, start: np.ndarray) -> None:
        self._dynamics, self._obs = dynamics, start

    def advance(self, step: Step) -> np.ndarray:
        self._obs = self._dynamics.step(
            self._obs[step.kept], step.rollouts.block.action[step.transition], step.folds
        )
        return self._obs


class ModelErrors(Tallier):
    def add(self, step: Step) -> None:
        self.sums.add(f"squared/{MODEL}", step.rows, step.forecast.squared_error, step.index)


class BaselineErrors(Tallier):
    def __init__(self, study: Study, rollouts: Rollouts, into: Gathered) -> None:
        super().__init__(study, rollouts, into)
        self._last = starting_obs(study, rollouts)
        self._velocity = study.layout.difference(self._last, starting_obs(study, rollouts, back=1))
        needs = {"persistence": "context", "constant_velocity": "velocity"}
        self._unknown = [subject for subject, need in needs.items() if lacks(study, need)]
        self._linear = not lacks(study, "context") and study.linear and Track(study.linear, self._last)

    def add(self, step: Step) -> None:
        layout, target = self.study.layout, step.forecast.target
        self._last, self._velocity = (
            beside(each[step.kept], target) for each in (self._last, self._velocity)
        )
        for subject, forecast in zip(SUBJECTS[1:], self._forecasts(step), strict=False):
            if subject in self._unknown:
                continue
            error = layout.difference(forecast, target)
            namespace(error).abs(error, out=error)
            self.sums.add(f"absolute/{subject}", step.rows, layout.pool(error), step.index)
            error *= error
            self.sums.add(f"squared/{subject}", step.rows, layout.pool(error), step.index)

    def _forecasts(self, step: Step) -> Iterator[Array]:
        yield from unfitted(self.study.scale, self._last, self._velocity, step.index + 1)
        if self._linear:
            yield self._linear.advance(step)


def subjects(gathered: Gathered) -> list[str]:
    return [subject for subject in SUBJECTS if f"squared/{subject}" in gathered.sums]


def normalised(study: Study, gathered: Gathered, part: Slice, subject: str = MODEL) -> Statistic:
    """[steps, 1]: the squared error as a share of each dimension's variance, averaged over those that vary."""
    return gathered.mean(f"squared/{subject}", part).weighted(study.scale.weights)


def record_errors(record: Recorder, gathered: Gathered) -> None:
    layout, scale = record.study.layout, record.study.scale
    for subject in subjects(gathered):
        error = gathered.mean(f"squared/{subject}", record.part)
        record.add_by_dimension("obs/mse", error, layout.sizes, subject)
        record.add_by_dimension(
            "obs/nrmse", error * scale.inverse, scale.live * 1.0, subject, estimate=rooted
        )
