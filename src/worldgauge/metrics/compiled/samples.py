"""Scores from draws. Each takes the errors, draw − target, with the draws on axis 0."""

import functools
import math
from typing import Any

import numpy as np

from ...arrays.host import kernel

# Neighbouring samples are worked on side by side, so that every inner loop is this long.
_LANES = 128
# Below this many dimensions, a distance is too short to vectorise on its own.
_NARROW = 16
_SHORT_ROW = 128


def crps_of_errors(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean of |error|, less the weighted sum of the sorted errors."""
    scores = np.empty(errors.shape[1:], errors.dtype)
    _sorted_sum(errors.reshape(len(errors), -1), _sorting_network(len(errors)), weights, scores.reshape(-1))
    return scores


def energy_of_errors(errors: np.ndarray, pairs: int) -> np.ndarray:
    """The mean norm over the last axis, less the sum of the distances between draws divided by `pairs`."""
    count, *batch, width = errors.shape
    run = _narrow_energy(width) if width < _NARROW else _wide_energy(width if width <= _SHORT_ROW else 0)
    scores = np.empty(math.prod(batch), errors.dtype)
    run(errors.reshape(count, -1, width), pairs, scores)
    return scores.reshape(batch)


@functools.cache
def _sorting_network(count: int) -> np.ndarray:
    """Batcher's odd-even merge sort: pairs of positions which, put in order in turn, sort anything."""
    pairs = []
    for merged in (1 << level for level in range((count - 1).bit_length())):
        for gap in (merged >> level for level in range(merged.bit_length())):
            for start in range(gap % merged, count - gap, 2 * gap):
                lows = range(start, min(start + gap, count - gap))
                pairs += [
                    (low, low + gap) for low in lows if low // (2 * merged) == (low + gap) // (2 * merged)
                ]
    return np.array(pairs, np.uint32).reshape(-1, 2)


@kernel
def _sorted_sum(errors: Any, network: Any, weights: Any, scores: Any) -> None:
    count, size = errors.shape
    tile = np.zeros((count, _LANES), errors.dtype)
    totals = np.zeros(_LANES)
    for start in range(0, size, _LANES):
        lanes = min(_LANES, size - start)
        totals[:] = 0
        for k in range(count):
            for lane in range(lanes):
                tile[k, lane] = error = errors[k, np.uint64(start + lane)]
                totals[lane] += abs(error) * (1 / count)  # Sorting may drop a NaN, and this keeps it.
        for pair in range(len(network)):
            low, high = network[pair, 0], network[pair, 1]
            for lane in range(_LANES):
                a, b = tile[low, lane], tile[high, lane]
                tile[low, lane] = a if a < b else b
                tile[high, lane] = a if a > b else b
        for k in range(count):
            for lane in range(_LANES):
                totals[lane] -= weights[k] * tile[k, lane]
        for lane in range(lanes):
            scores[start + lane] = totals[lane]


@functools.cache
def _narrow_energy(width: int) -> Any:
    def narrow(errors: Any, pairs: int, scores: Any) -> None:
        count, size, _ = errors.shape
        tile = np.zeros((count + 1, width * _LANES), errors.dtype)  # The last row is the target, at zero.
        distances, totals = np.zeros(_LANES, errors.dtype), np.zeros(_LANES)
        for start in range(0, size, _LANES):
            lanes = min(_LANES, size - start)
            for k in range(count):
                for lane in range(lanes):
                    for d in range(width):
                        tile[k, d * _LANES + lane] = errors[k, np.uint64(start + lane), d]
            totals[:] = 0
            for j in range(1, count + 1):
                distances[:] = 0
                for k in range(j):
                    for lane in range(_LANES):
                        square = errors.dtype.type(0)
                        for d in range(width):
                            gap = tile[j, d * _LANES + lane] - tile[k, d * _LANES + lane]
                            square += gap * gap
                        distances[lane] += np.sqrt(square)
                weight = 1 / count if j == count else -1 / pairs
                for lane in range(_LANES):
                    totals[lane] += weight * distances[lane]
            for lane in range(lanes):
                scores[start + lane] = totals[lane]

    return kernel(narrow, str(width))


@functools.cache
def _wide_energy(short: int) -> Any:
    def wide(errors: Any, pairs: int, scores: Any) -> None:
        count, size, any_width = errors.shape
        # Zeros pad a row to whole vectors, and add nothing to a distance.
        width = -(-(short if short else any_width) // 16) * 16
        tile = np.zeros((count + 4, width), errors.dtype)  # Row `count` is the target, at zero.
        squares = np.zeros(count + 4, errors.dtype)
        for sample in range(size):
            for k in range(count):
                for d in range(short if short else any_width):
                    tile[k, d] = errors[k, sample, d]
            total = 0.0
            for j in range(1, count + 1):
                for k in range(0, j, 4):  # Four at a time share the loads of row j.
                    s0 = s1 = s2 = s3 = errors.dtype.type(0)
                    for d in range(width):
                        x = tile[j, d]
                        g0, g1, g2, g3 = (
                            x - tile[k, d],
                            x - tile[k + 1, d],
                            x - tile[k + 2, d],
                            x - tile[k + 3, d],
                        )
                        s0, s1, s2, s3 = s0 + g0 * g0, s1 + g1 * g1, s2 + g2 * g2, s3 + g3 * g3
                    squares[k], squares[k + 1], squares[k + 2], squares[k + 3] = s0, s1, s2, s3
                distances = errors.dtype.type(0)
                for k in range(j):
                    distances += np.sqrt(squares[k])
                total += distances * (1 / count if j == count else -1 / pairs)
            scores[sample] = total

    return kernel(wide, str(short))
