"""Errors of a point forecast, or of a distribution's mean."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array, as_array, cast, namespace, precise, quietly, to_numpy, widen
from ..arrays.reductions import count_last, mean_last, root
from ..distributions import Distribution
from ..errors import WorldgaugeError
from . import formulas
from .driver import per_sample, summed
from .inputs import elements_of, forecast_of, target_of


def mse(forecast: Any, target: Any, *, event_dims: int | None = None, angles: Any = None) -> Array:
    """The squared error, averaged over each sample's event axes: by default the last axis of a plain array.

    `angles` gives the indices on the last axis that are angles in radians, or True for all. Their errors
    are taken the short way round.
    """
    return _mean_error(formulas.squared_error, forecast, target, event_dims, angles)


def mae(forecast: Any, target: Any, *, event_dims: int | None = None, angles: Any = None) -> Array:
    """The absolute error, averaged over each sample's event axes. The arguments are those of `mse`."""
    return _mean_error(formulas.absolute_error, forecast, target, event_dims, angles)


def rmse(forecast: Any, target: Any, *, event_dims: int | None = None, angles: Any = None) -> Array:
    """The root of each sample's `mse`. For a whole data set, take the root of the mean `mse` instead."""
    return root(mse(forecast, target, event_dims=event_dims, angles=angles))


def cosine_distance(forecast: Any, target: Any, *, event_dims: int | None = None) -> Array:
    """1 − cos of the angle between forecast and target, from 0 to 2. NaN where either is all zeros."""
    dist = forecast_of(forecast, event_dims)

    def score(dist: Distribution, target: Array) -> Array:
        target, axes = elements_of(dist, target)
        dot, first, second = summed(formulas.cosine_terms, (dist.mean, target), axes)
        xp = namespace(target)
        # Squares that underflowed have lost the length, and would give any angle.
        limits = xp.finfo(target.dtype)
        lost = xp.minimum(first, second) < limits.tiny / limits.eps
        lengths = xp.where(lost, math.nan, first**0.5 * second**0.5)
        # Adding 0 · lengths turns an overflowed length into NaN, where it would have given a right angle.
        return xp.clip(1 - dot / lengths, 0, 2) + 0 * lengths

    return per_sample(score, (dist, target_of(target, dist)), dist.batch_shape)


@quietly
def wrap_angle(x: Any) -> Array:
    """Radians brought into [−π, π]. Angles already there keep every digit."""
    x = widen(as_array(x, "x"))
    wide = precise(x)  # In float32, every turn taken off would add the rounding of 2π.
    return cast(wide - 2 * math.pi * namespace(x).round(wide / (2 * math.pi)), x.dtype)


def _mean_error(
    formula: Callable[..., Array], forecast: Any, target: Any, event_dims: int | None, angles: Any
) -> Array:
    dist = forecast_of(forecast, event_dims)
    inputs = [dist, target_of(target, dist)]
    if angles is None or angles is False:
        return per_sample(lambda dist, target: mean_of(formula, dist, target), inputs, dist.batch_shape)

    def score(dist: Distribution, target: Array, wraps: Array) -> Array:
        target, axes = elements_of(dist, target)
        error = dist.mean - target
        error = namespace(error).where(wraps > 0, wrap_angle(error), error)
        return mean_last(formula(error, 0), axes)

    wraps = np.zeros(dist.shape[-1:], bool)
    try:
        wraps[... if angles is True else indices if (indices := to_numpy(angles)).size else []] = True
    except IndexError:
        raise WorldgaugeError(
            f"angles={angles!r} must be True, or indices into the last axis of a forecast shaped "
            f"{dist.shape}."
        ) from None
    return per_sample(score, [*inputs, np.broadcast_to(wraps, dist.shape)], dist.batch_shape)


def mean_of(formula: Callable[..., Array], dist: Distribution, target: Array) -> Array:
    """An elementwise error of the mean, averaged over each sample of a block."""
    target, axes = elements_of(dist, target)
    return summed(formula, (dist.mean, target), axes) / count_last(target.shape, axes)
