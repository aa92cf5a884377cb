"""Intervals that need no resampling."""

import math
from typing import Any

import numpy as np

from ..arrays import as_array, to_numpy
from ..errors import WorldgaugeError
from .estimate import Estimate
from .inputs import score_table, tail_of


def success_rate(successes: Any, trials: int | None = None, *, confidence: float = 0.95) -> Estimate:
    """A rate from a count and its `trials`, or from a list of outcomes, with the Clopper-Pearson interval.

    That interval covers at least as often as it claims at every true rate. For 20 in 20 it is [0.83, 1].
    """
    from scipy.special import betaincinv

    tail = tail_of(confidence)
    given = to_numpy(as_array(successes, "successes"))
    if trials is None:
        if given.ndim != 1 or not len(given) or not ((given == 0) | (given == 1)).all():
            raise WorldgaugeError("Pass a flat list of outcomes, each 0 or 1, or a count and its trials.")
        given, trials = given.sum(dtype=np.int64), len(given)
    else:
        trials = to_numpy(as_array(trials, "trials")).tolist()
    if isinstance(trials, list) or given.ndim:
        raise WorldgaugeError(
            "`successes` and `trials` are one count each. Sum them, or call this for each task."
        )
    if not 0 <= given <= trials < math.inf or trials < 1 or given % 1 or trials % 1:
        raise WorldgaugeError(
            f"{successes!r} successes in {trials!r} trials cannot be. Both are whole counts."
        )
    count, trials = int(given), int(trials)
    low = betaincinv(count, trials - count + 1, tail) if count > 0 else 0
    high = betaincinv(count + 1, trials - count, 1 - tail) if count < trials else 1
    return Estimate(count / trials, float(low), float(high), trials)


def paired_difference(scores: Any, baseline: Any, *, confidence: float = 0.95) -> Estimate:
    """The mean of scores − baseline, with Student's interval, where each row shares a seed or episode.

    Both are [pairs] or [pairs, tasks]. A row's tasks are averaged first, so they need not be independent.
    """
    from scipy.special import stdtrit

    tail = tail_of(confidence)
    first, second = score_table(scores, "scores"), score_table(baseline, "baseline")
    if first.shape != second.shape:
        raise WorldgaugeError(
            f"Paired scores have one shape, and these are {first.shape} and {second.shape}. "
            "For runs that are not paired, use probability_of_improvement."
        )
    differences = (first - second).mean(1)
    count, value = len(differences), float(differences.mean())
    margin = (
        stdtrit(count - 1, 1 - tail) * differences.std(ddof=1) / math.sqrt(count) if count > 1 else math.nan
    )
    return Estimate(value, value - float(margin), value + float(margin), count)
