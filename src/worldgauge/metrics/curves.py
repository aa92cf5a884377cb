"""Calibration: does 90% mean 90%? All but the Brier score summarise a whole set of forecasts, in NumPy."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..arrays import Array, quietly, to_numpy
from ..arrays.reductions import count_last, sum_last
from ..distributions import Bernoulli, Categorical, Distribution, Mixture, Samples, as_distribution
from ..distributions.discrete import one_hot
from ..errors import WorldgaugeError
from ..numbers import whole_number
from . import formulas
from .driver import per_sample, summed
from .inputs import choice_of, distribution_of, elements_of, target_of
from .likelihood import checked_outcome
from .ranks import pit


@dataclass(frozen=True, eq=False)
class Calibration:
    """A calibration curve. If any forecast or target was NaN, so is every figure."""

    levels: np.ndarray
    kind: str
    ranks: np.ndarray = field(repr=False)
    """Every element's `pit`, sorted."""

    @property
    def observed(self) -> np.ndarray:
        """For each level, the share of targets under that quantile, or inside that central interval."""
        return self.coverage(self.levels) if self.kind == "interval" else self._share_under(self.levels)

    @property
    def miscalibration(self) -> float:
        """The area between the curve and the diagonal: 0 is perfect, and ½ the worst."""
        return float(miscalibration_area(self.levels, self.observed))

    def coverage(self, level: Any) -> Any:
        """The share of targets inside the central interval of this level, or of each of these."""
        level = _checked_levels(level)
        return self._share_under((1 + level) / 2) - self._share_under((1 - level) / 2)

    def _share_under(self, level: np.ndarray) -> Any:
        # A rank that rounded to 0 or 1 still lies between the two.
        count = np.where(level == 0, 0, np.searchsorted(self.ranks, level.astype(self.ranks.dtype), "right"))
        return count / len(self.ranks) + 0 * float(self.ranks[-1])

    def __repr__(self) -> str:
        return (
            f"Calibration(kind={self.kind!r}, miscalibration={self.miscalibration:.4f}, "
            f"coverage90={self.coverage(0.9):.4f}, n={len(self.ranks)})"
        )


def calibration(
    dist: Any,
    target: Any,
    *,
    levels: Any = 100,
    kind: Literal["quantile", "interval"] = "quantile",
    seed: int | np.random.Generator = 0,
) -> Calibration:
    """The calibration curve of all elements together, at a number of even `levels` or a list of them.

    A "quantile" curve shows bias as well as a wrong spread. An "interval" curve uses central intervals.
    """
    choice_of("kind", kind, "quantile", "interval")
    dist = distribution_of(dist, "dist")
    if isinstance(dist, Samples) and dist.count == 1:
        raise WorldgaugeError(
            "One draw has no spread to calibrate, and would cover as claimed whatever it was. Check the "
            "Samples' axis=, or pass more draws."
        )
    grid = (
        np.linspace(0, 1, max(levels, 0)) if isinstance(levels, int | np.integer) else _checked_levels(levels)
    )
    # Any forecast is exact at the levels 0 and 1.
    if grid.ndim != 1 or not ((grid > 0) & (grid < 1)).any() or (np.diff(grid) <= 0).any():
        raise WorldgaugeError(
            "`levels` must be a count from 3 up, or a list of levels that rise, some strictly between 0 and 1."
        )
    ranks = np.ravel(to_numpy(pit(dist, target, seed=seed)))
    if not len(ranks):
        raise WorldgaugeError(f"There is nothing to calibrate: the forecast is shaped {dist.shape}.")
    ranks.sort()
    return Calibration(grid, kind, ranks)


@quietly
def miscalibration_area(levels: Any, observed: Any) -> Any:
    """The area between a calibration curve and the diagonal, from 0 to ½, over the last axis.

    The curve joins (0, 0), the points (levels, observed) and (1, 1) with straight lines.
    """
    levels, observed = np.broadcast_arrays(_checked_levels(levels), to_numpy(observed))
    if not levels.ndim or (np.diff(levels) < 0).any():
        raise WorldgaugeError("`levels` must be a list of levels that rise.")
    gaps = np.pad(observed - levels, [(0, 0)] * (levels.ndim - 1) + [(1, 1)])
    left, right = gaps[..., :-1], gaps[..., 1:]
    span = abs(left) + abs(right)
    # Where the curve crosses the diagonal, a strip holds two triangles and not a trapezium.
    heights = np.where(left * right < 0, (left**2 + right**2) / span, span) / 2
    return (np.diff(levels, prepend=0, append=1) * heights).sum(-1)


def brier(dist: Any, target: Any) -> Array:
    """(p − y)² for a Bernoulli, and its sum over classes for a Categorical, averaged over the event axes.

    A plain array is read as the probabilities of events.
    """
    dist = _over_classes(dist)

    def score(dist: Distribution, target: Array) -> Array:
        target, axes = elements_of(dist, target)
        squares = summed(formulas.squared_error, (dist.mean, checked_outcome(target)), axes)
        return squares / count_last(dist.draw_shape, dist.event_dims)

    return per_sample(score, (dist, target_of(target, dist)), dist.batch_shape)


def ece(dist: Any, target: Any, *, bins: int = 10) -> float:
    """The expected calibration error: the mean gap between probability and frequency, over equal bins.

    A Bernoulli, or a plain array of probabilities, is binned by p(1). A Categorical is binned by the
    probability of its most likely class. The last bin includes 1.
    """
    dist = _over_classes(dist).map(to_numpy).marginals()
    whole_number("bins", bins)

    def claims(dist: Distribution, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probs = dist.mean
        if dist.shape == dist.draw_shape:
            return probs, probs - checked_outcome(target)
        # Classes that tie for the top share the credit, so that their order cannot matter.
        top = probs.max(-1)
        best = (probs == top[..., None]).astype(probs.dtype)
        return top, top - sum_last(best * one_hot(target, dist.shape)) / sum_last(best)

    claimed, gaps = map(
        np.ravel, per_sample(claims, (dist, to_numpy(target_of(target, dist))), dist.batch_shape)
    )
    if not len(gaps) or np.isnan(gaps.sum()):
        return math.nan
    totals = np.zeros(bins)
    for start in range(0, len(gaps), 1 << 18):
        run = slice(start, start + (1 << 18))
        totals += np.bincount(np.minimum(claimed[run] * bins, bins - 1).astype(np.intp), gaps[run], bins)
    return float(abs(totals).sum() / len(gaps))


def _over_classes(given: Any) -> Distribution:
    dist = part = as_distribution(given) or Bernoulli(probs=given)
    while isinstance(part, Mixture):
        part = part.components[0]
    if not isinstance(part, Bernoulli | Categorical):
        raise WorldgaugeError(
            f"This needs a Bernoulli or a Categorical, and got {dist!r}. Use calibration or crps."
        )
    return dist


def _checked_levels(levels: Any) -> np.ndarray:
    levels = to_numpy(levels).astype(np.float64)
    if not ((levels >= 0) & (levels <= 1)).all():
        raise WorldgaugeError(f"A level lies between 0 and 1, such as 0.9 for 90%. Got {levels}.")
    return levels
