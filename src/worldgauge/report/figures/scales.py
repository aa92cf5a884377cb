"""Choosing an axis that stays readable when a model or a baseline blows up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

BLOWN_UP = 10
"""Past this many times its reference, the model gets a logarithmic axis."""
MOST_ABOVE = 1e3
MOST_DECADES = 8
_LARGEST = 1e100


class Scale(NamedTuple):
    low: float
    high: float
    log: bool = False

    def near(self, values: ArrayLike) -> np.ndarray:
        """Values pulled in close enough to draw, and still outside the axis where they were."""
        span = self.high - self.low
        edges = (self.low / 1e3, self.high * 1e3) if self.log else (self.low - 9 * span, self.high + 9 * span)
        values = np.asarray(values, dtype=float)
        return np.where(np.isfinite(values), values.clip(*edges), np.nan)


def finite(values: ArrayLike) -> np.ndarray:
    """Flat, and within a range in which an axis's arithmetic cannot overflow or underflow."""
    array = np.asarray(values, dtype=float).ravel()
    kept = array[np.isfinite(array)].clip(-_LARGEST, _LARGEST)
    return np.where(np.abs(kept) < 1 / _LARGEST, 0, kept)


def fit(
    focus: ArrayLike, reference: ArrayLike = (), extra: ArrayLike = (), marks: Sequence[float] = ()
) -> Scale:
    """An axis that holds `focus`, `reference` and `marks`, and those of `extra` that lie near them.

    Where `focus` dwarfs `reference` the axis is logarithmic, and past a thousandfold it stops following.
    """
    own, others, rest = finite(focus), finite(np.append(reference, marks)), finite(extra)
    held = np.append(own, others)
    if not held.any():
        held = np.append(held, rest)
    if not held.any():
        return Scale(0, 1)
    low, high = min(held.min(), 0), max(held.max(), 0)
    positive = held[held > 0]
    if low == 0:
        usual = others.max() if others.any() else BLOWN_UP**2 * own[own > 0][:1].sum()
        if usual and high > BLOWN_UP * usual:
            top = min(high, usual * MOST_ABOVE) * 2
            return Scale(max(positive.min() / 2, top / 10**MOST_DECADES), top, log=True)
    span = max(high - low, 1e-100)
    high = rest[rest <= high + 1.5 * span].max(initial=high)
    low = low and rest[rest >= low - span / 2].min(initial=low)
    span = max(high - low, span)
    return Scale(low and low - span / 20, high + span / 16)
