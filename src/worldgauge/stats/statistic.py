"""Means over rollouts whose uncertainty comes from whole episodes, and arithmetic that keeps it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from worldgauge.stats.estimate import Estimate


class Intervals(NamedTuple):
    """Estimates of one shape, as arrays."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    n: np.ndarray

    def through(self, increasing: Callable[[np.ndarray], np.ndarray]) -> "Intervals":
        """The same estimates on another scale."""
        return Intervals(increasing(self.value), increasing(self.low), increasing(self.high), self.n)

    def at(self, *index: int) -> Estimate:
        value, low, high, n = (part[index] for part in self)
        return Estimate(float(value), float(low), float(high), int(n))


class Traced(Intervals):
    """Intervals that still know each unit's pull, which a paired comparison with another run needs."""

    influence: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, intervals: Intervals, influence: np.ndarray, units: np.ndarray) -> "Traced":
        traced = cls(*intervals)
        traced.influence, traced.units = influence, units
        return traced

    def through(self, increasing: Callable[[np.ndarray], np.ndarray]) -> "Traced":
        with np.errstate(all="ignore"):
            # Where the scale ends, as a root does at zero, the pull is taken on the other side.
            down, up = (
                increasing(self.value + sign * self.influence) - increasing(self.value) for sign in (-1, 1)
            )
            return Traced.of(super().through(increasing), np.where(np.isnan(down), up, -down), self.units)


@dataclass(frozen=True)
class Statistic:
    """An array of values, with how far each unit of evidence pulls each of them.

    Arithmetic follows the delta method, so the difference of two statistics of the same units is a paired one.
    """

    value: np.ndarray
    influence: np.ndarray
    """[units, *value.shape]. Its sum of squares over the units is the squared standard error."""
    units: np.ndarray
    """The effective number of units: fewer than there are where a few hold most of the rollouts."""
    n: np.ndarray
    """The episodes behind each value."""

    __array_ufunc__ = None  # `array * statistic` must reach __rmul__

    @classmethod
    def mean_of(
        cls, totals: np.ndarray, counts: np.ndarray, episodes: np.ndarray | None = None
    ) -> "Statistic":
        """The mean over all rollouts, from each unit's sum and count. Axis 0 runs over the units.

        `episodes` says how many episodes each unit pools, where that is not one.
        """
        column = (len(totals), *[1] * (totals.ndim - 1))

        def by_unit(array: np.ndarray) -> np.ndarray:
            """Columns that share their counts share the work on them."""
            return np.broadcast_to(array, np.broadcast_shapes(np.shape(array), column))

        counts = by_unit(counts)
        count = counts.sum(0)
        with np.errstate(all="ignore"):
            value = totals.sum(0) / count
            # By the jackknife: a long episode drags the mean towards itself, which hides part of its residual.
            present = (counts > 0).sum(0)
            influence = totals - value * counts
            influence *= np.where(present > 1, np.sqrt(1 - 1 / present) / (count - counts), np.nan)
            units = count**2 / (counts**2).sum(0)
        n = (counts > 0 if episodes is None else by_unit(episodes)).sum(0)
        return cls(value, influence, np.full(value.shape, units)[()], np.full(value.shape, n)[()])

    @classmethod
    def least(cls, candidates: "Sequence[Statistic]") -> "Statistic":
        """In each place, the candidate with the lowest value. One that is not a number never wins."""
        values = np.array([candidate.value for candidate in candidates])
        winner = np.where(np.isnan(values), np.inf, values).argmin(0)
        influence = np.choose(winner, [candidate.influence for candidate in candidates])
        return cls(np.choose(winner, values), influence, candidates[0].units, candidates[0].n)

    @property
    def error(self) -> np.ndarray:
        """The standard error."""
        with np.errstate(all="ignore"):
            return np.sqrt((self.influence**2).sum(0))

    def quantile(self, tail: float) -> np.ndarray:
        """Student's quantile with `tail` above it."""
        distinct, position = np.unique(
            self.units, return_inverse=True
        )  # the function is slow, and they are few
        return -special.stdtrit(np.maximum(distinct - 1, 1), tail)[position].reshape(self.units.shape)

    def bounds(self, tail: float, least_error: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """A lower and an upper confidence bound, each wrong with probability `tail`.

        Student's bounds, pushed out on the side of the skew by Hall's (1992) transformation of the
        studentised mean. Errors are skewed, and plain Student bounds then cover too little.
        """
        error = self.error
        with np.errstate(all="ignore"):
            quantile = self.quantile(tail)
            scaled = self.influence / error
            error = np.maximum(error, least_error)
            skew = (scaled * scaled * scaled).sum(0) * self.units / np.maximum(self.units - 2, 1)
            size = np.where(np.abs(skew) > 1e-6, np.abs(skew), 1e-6)
            far = np.maximum(quantile, 3 / size * (1 - np.cbrt(1 - size * (quantile + size / 6))))
            return (
                self.value - error * np.where(skew < 0, far, quantile),
                self.value + error * np.where(skew > 0, far, quantile),
            )

    def intervals(self, lowest: float = -np.inf, highest: float = np.inf) -> Traced:
        """95% intervals, kept inside the range that the quantity can take."""
        estimates = Intervals(self.value, *self.bounds(0.025), self.n)
        inside = estimates.through(lambda values: np.clip(values, lowest, highest))
        return Traced.of(inside, self.influence, self.units)

    def shares(self) -> Intervals:
        """95% intervals for shares. None in n episodes does not show that it never happens."""
        value, low, high, n = self.intervals(0, 1)
        unseen = np.where(n > 1, 1 - 0.025 ** (1 / np.maximum(n, 1)), np.nan)
        low, high = np.where(value == 1, 1 - unseen, low), np.where(value == 0, unseen, high)
        return Traced.of(Intervals(value, low, high, n), self.influence, self.units)

    def __getitem__(self, index: Any) -> "Statistic":
        index = index if isinstance(index, tuple) else (index,)
        return Statistic(self.value[index], self.influence[:, *index], self.units[index], self.n[index])

    def weighted(self, weights: np.ndarray) -> "Statistic":
        """The weighted sum over the last axis, kept as an axis of one. A zero weight leaves its entry out."""
        used = np.flatnonzero(weights)
        with np.errstate(all="ignore"):
            return Statistic(
                (self.value[..., used] @ weights[used])[..., None],
                (self.influence[..., used] @ weights[used])[..., None],
                self.units[..., :1],
                self.n[..., :1],
            )

    def _combined(
        self, other: "Statistic | Any", rule: Callable[..., tuple[np.ndarray, np.ndarray]]
    ) -> "Statistic":
        if isinstance(other, Statistic):
            operand, units, n = (other.value, other.influence), other.units, other.n
        else:
            operand, units, n = (np.asarray(other), np.zeros(())), self.units, self.n
        with np.errstate(all="ignore"):
            value, influence = rule(self.value, self.influence, *operand)
        units, n = np.minimum(self.units, units), np.minimum(self.n, n)
        return Statistic(
            value, influence, np.broadcast_to(units, value.shape), np.broadcast_to(n, value.shape)
        )

    def __add__(self, other: "Statistic | Any") -> "Statistic":
        return self._combined(other, lambda a, da, b, db: (a + b, da + db))

    def __sub__(self, other: "Statistic | Any") -> "Statistic":
        return self._combined(other, lambda a, da, b, db: (a - b, da - db))

    def __rsub__(self, other: Any) -> "Statistic":
        return self._combined(other, lambda a, da, b, db: (b - a, db - da))

    def __mul__(self, other: "Statistic | Any") -> "Statistic":
        return self._combined(other, lambda a, da, b, db: (a * b, da * b + a * db))

    def __truediv__(self, other: "Statistic | Any") -> "Statistic":
        return self._combined(other, lambda a, da, b, db: (a / b, (da - a / b * db) / b))

    def __abs__(self) -> "Statistic":
        return self * np.where(self.value < 0, -1.0, 1.0)

    __rmul__ = __mul__


class Student(Statistic):
    """A statistic whose bounds are not pushed out for skew."""

    def bounds(self, tail: float, least_error: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        reach = self.quantile(tail) * np.maximum(self.error, least_error)
        return self.value - reach, self.value + reach


def student(statistic: Statistic, tail: float) -> Intervals:
    """Bounds with no allowance for skew, as suits a logarithm."""
    return Intervals(statistic.value, *Student(**vars(statistic)).bounds(tail), statistic.n)
