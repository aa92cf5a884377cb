"""Sums, softmaxes and solves over trailing axes, for any array library."""

import math
import sys

import numpy as np

from .convert import Array, is_jax, is_tensor, namespace

# Up to this length a running float32 sum keeps six digits.
_SHORT_AXIS = 1024


def sum_last(x: Array, axes: int = 1) -> Array:
    """The sum over the last `axes` axes, which may be none."""
    if axes == 0:
        return x
    if type(x) is not np.ndarray:
        return x.sum(tuple(range(-axes, 0)))
    if axes > 1:
        x = x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))
    if x.shape[-1] <= _SHORT_AXIS:
        return np.einsum("...i->...", x)  # Several times quicker than sum() on a short axis.
    return x.sum(-1, dtype=np.float64).astype(x.dtype)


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
