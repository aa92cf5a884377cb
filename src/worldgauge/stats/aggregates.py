"""Summaries of scores shaped [runs, tasks], with stratified percentile bootstrap intervals.

The definitions are those of Agarwal et al., "Deep RL at the Edge of the Statistical Precipice" (2021). Put
the tasks on one scale first. An Estimate's `n` is the number of runs, and one run has no interval.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..arrays import as_array, to_numpy
from ..arrays.reductions import mean_last
from ..errors import WorldgaugeError
from . import bootstrap
from .estimate import Estimate
from .inputs import score_table

Seed = int | np.random.Generator
RESAMPLES = 10_000


def mean(scores: Any, *, resamples: int = RESAMPLES, confidence: float = 0.95, seed: Seed = 0) -> Estimate:
    """The mean over all runs and tasks."""
    return _estimate(lambda x: mean_last(x, 2), score_table(scores, "scores"), resamples, confidence, seed)


def median(scores: Any, *, resamples: int = RESAMPLES, confidence: float = 0.95, seed: Seed = 0) -> Estimate:
    """The median over tasks of each task's mean. Of a flat list of runs, their median."""
    flat = as_array(scores, "scores").ndim == 1

    def statistic(x: np.ndarray) -> np.ndarray:
        ordered = np.sort(x[:, 0] if flat else mean_last(x), axis=-1)
        count = ordered.shape[-1]
        return (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2

    return _estimate(statistic, score_table(scores, "scores"), resamples, confidence, seed)


def iqm(scores: Any, *, resamples: int = RESAMPLES, confidence: float = 0.95, seed: Seed = 0) -> Estimate:
    """The interquartile mean: that of all scores, less the lowest and highest quarter (rounded down)."""
    table = score_table(scores, "scores")
    cut = table.size // 4

    def statistic(x: np.ndarray) -> np.ndarray:
        return mean_last(np.sort(x.reshape(len(x), -1), axis=-1)[:, cut : table.size - cut])

    if resamples * table.size < bootstrap.LARGE:
        return _estimate(statistic, table, resamples, confidence, seed)
    ordered, run = np.sort(table, axis=None), bootstrap.trimmed_mean_kernel()
    ranks = np.ascontiguousarray(np.searchsorted(ordered, table.T), np.uint32)
    return _estimate(
        statistic, table, resamples, confidence, seed, lambda bits: run(bits, ranks, ordered, cut)
    )


def optimality_gap(
    scores: Any, *, goal: float = 1.0, resamples: int = RESAMPLES, confidence: float = 0.95, seed: Seed = 0
) -> Estimate:
    """The mean shortfall below `goal`, which is human level on human-normalised scores. Lower is better."""
    shortfall = np.maximum(goal - score_table(scores, "scores"), 0)
    return mean(shortfall, resamples=resamples, confidence=confidence, seed=seed)


def probability_of_improvement(
    scores: Any, baseline: Any, *, resamples: int = RESAMPLES, confidence: float = 0.95, seed: Seed = 0
) -> Estimate:
    """The chance that a run of `scores` beats a run of `baseline` on a random task, a tie being half.

    The two are resampled independently, and may differ in their number of runs.
    """
    first, second = score_table(scores, "scores").T, np.sort(score_table(baseline, "baseline").T, axis=-1)
    (tasks, runs), other_runs = first.shape, second.shape[1]
    if len(second) != tasks:
        raise WorldgaugeError(
            f"`scores` has {tasks} tasks and `baseline` {len(second)}. Both are [runs, tasks]."
        )
    # For each run, how many of the baseline's lie below it, and how many below or level with it.
    positions = [
        np.array([np.searchsorted(row, own, side) for row, own in zip(second, first, strict=True)])
        + (other_runs + 1) * np.arange(tasks)[:, None]
        for side in ("left", "right")
    ]

    def chance(counts: np.ndarray, other_counts: np.ndarray) -> np.ndarray:
        running = np.pad(other_counts.cumsum(-1), [(0, 0), (0, 0), (1, 0)]).reshape(len(counts), -1)
        return mean_last(counts * (running[:, positions[0]] + running[:, positions[1]]), 2) / (2 * other_runs)

    fewest = min(runs, other_runs)
    low, high = bootstrap.percentile_interval(
        lambda bits: chance(
            bootstrap.drawn_counts(bits[..., :runs]), bootstrap.drawn_counts(bits[..., runs:])
        ),
        (tasks, runs + other_runs),
        resamples if fewest > 1 else 0,
        confidence,
        seed,
    )
    value = chance(np.ones((1, *first.shape)), np.ones((1, *second.shape)))[0]
    return Estimate(float(value), float(low), float(high), fewest)


class PerformanceProfile(NamedTuple):
    """The share of scores above each threshold, with a pointwise band."""

    thresholds: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    n: int


def performance_profile(
    scores: Any, thresholds: Any = None, *, resamples: int = 2000, confidence: float = 0.95, seed: Seed = 0
) -> PerformanceProfile:
    """The share of all scores that exceed each threshold: by default, 101 across the scores' range."""
    table = score_table(scores, "scores").T
    if thresholds is None:
        thresholds = np.linspace(table.min(), table.max(), 101)
    thresholds = to_numpy(as_array(thresholds, "thresholds")).astype(np.float64)
    if thresholds.ndim != 1 or np.isnan(thresholds).any():
        raise WorldgaugeError(f"`thresholds` must be a list of numbers, and is {thresholds}.")
    order = np.argsort(table, axis=None)
    not_above = np.searchsorted(table.ravel()[order], thresholds, "right")

    def shares(counts: np.ndarray) -> np.ndarray:
        running = np.pad(counts.reshape(len(counts), -1)[:, order].cumsum(-1), [(0, 0), (1, 0)])
        return (table.size - running[:, not_above]) / table.size

    runs = table.shape[1]
    low, high = bootstrap.percentile_interval(
        lambda bits: shares(bootstrap.drawn_counts(bits)),
        table.shape,
        resamples if runs > 1 else 0,
        confidence,
        seed,
    )
    value = shares(np.ones((1, *table.shape)))[0]
    return PerformanceProfile(thresholds, value, low + 0 * value, high + 0 * value, runs)


def _estimate(
    statistic: Callable[[np.ndarray], np.ndarray],
    table: np.ndarray,
    resamples: int,
    confidence: float,
    seed: Seed,
    from_bits: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Estimate:
    """`statistic` maps [resamples, tasks, runs] to [resamples]. `from_bits` is a quicker way to the same."""
    by_task, runs = np.ascontiguousarray(table.T), len(table)
    low, high = bootstrap.percentile_interval(
        from_bits or (lambda bits: statistic(by_task.take(bootstrap.drawn_cells(bits)))),
        by_task.shape,
        resamples if runs > 1 else 0,
        confidence,
        seed,
    )
    return Estimate(float(statistic(by_task[None])[0]), float(low), float(high), runs)
