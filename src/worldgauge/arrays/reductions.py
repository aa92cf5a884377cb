"""Sums, softmaxes and solves over trailing axes, for any array library."""

import functools
import math
import sys

import numpy as np

from .convert import Array, is_jax, is_tensor, namespace

# Up to this length a running float32 sum keeps six digits.
_SHORT_AXIS = 1024
_HAS_VECDOT = hasattr(np, "vecdot")
_ones = functools.cache(np.ones)


def sum_last(x: Array, axes: int = 1) -> Array:
    """The sum over the last `axes` axes, which may be none."""
    if axes == 0:
        return x
    if type(x) is not np.ndarray:
        return x.sum(tuple(range(-axes, 0)))
    if axes > 1:
        x = x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))
    length = x.shape[-1]
    if length > _SHORT_AXIS:
        return x.sum(-1, dtype=np.float64).astype(x.dtype)
    # Both beat sum() on a short axis, and unlike a matrix product they round a row alike in any batch.
    return np.vecdot(x, _ones(length, x.dtype)) if length >= 16 and _HAS_VECDOT else np.einsum("...i->...", x)


def count_last(shape: tuple[int, ...], axes: int) -> int:
    """How many elements the last `axes` axes hold."""
    return math.prod(shape[len(shape) - axes :])


def mean_last(x: Array, axes: int = 1) -> Array:
    """The mean over the last `axes` axes, which may be none."""
    return sum_last(x, axes) / count_last(x.shape, axes) if axes else x


def log_softmax(logits: Array) -> Array:
    """Normalised log probabilities over the last axis."""
    if is_tensor(logits):
        return logits.log_softmax(-1)
    xp = namespace(logits)
    if xp is np and logits.shape[-1] <= 16:  # NumPy is slow along a short last axis, so it goes first.
        shifted = np.moveaxis(logits, -1, 0).copy()
        shifted -= shifted.max(0)
        shifted -= np.log(functools.reduce(np.add, np.exp(shifted)))
        return np.moveaxis(shifted, 0, -1)
    shifted = logits - xp.max(logits, axis=-1, keepdims=True)
    return shifted - xp.log(sum_last(xp.exp(shifted)))[..., None]


def log_sum_exp(terms: list[Array]) -> Array:
    """log Σ exp(term) over a list of arrays of one shape."""
    xp = namespace(terms[0])
    stacked = xp.stack(terms)
    largest = xp.max(stacked, axis=0)
    shift = xp.where(xp.isfinite(largest), largest, 0.0)
    return shift + xp.log(xp.sum(xp.exp(stacked - shift), axis=0))


def log_of_probability(p: Array) -> Array:
    """log p, with a zero gradient where p is 0 and not a NaN."""
    xp = namespace(p)
    return xp.where(p == 0, -math.inf, xp.log(xp.where(p == 0, 1.0, p)))


def root(squares: Array) -> Array:
    """The square root, with a zero gradient at zero and not a NaN."""
    xp = namespace(squares)
    return xp.sqrt(xp.where(squares == 0, 1.0, squares)) * (squares != 0)


def weighted_log(weight: Array, log_p: Array) -> Array:
    """weight · log p, with 0 · log 0 = 0."""
    return weight * namespace(log_p).where((weight == 0) & (log_p == -math.inf), 0.0, log_p)


def solve_lower(lower: Array, right: Array) -> Array:
    """The X in `lower @ X = right`, for [..., D, D] and [..., D, K]. If singular, it is not finite."""
    if is_tensor(lower):
        return sys.modules["torch"].linalg.solve_triangular(lower, right, upper=False)
    if is_jax(lower):
        return sys.modules["jax"].lax.linalg.triangular_solve(lower, right, left_side=True, lower=True)
    solved = np.empty(right.shape, right.dtype)
    for row in range(lower.shape[-1]):
        known = np.einsum("...j,...jk->...k", lower[..., row, :row], solved[..., :row, :])
        solved[..., row, :] = (right[..., row, :] - known) / lower[..., row, row, None]
    return solved
