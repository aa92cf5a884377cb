"""The stratified bootstrap: each task's runs are drawn again, apart from the other tasks'."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays.host import for_each, kernel, thread_count
from ..numbers import whole_number
from .inputs import tail_of

LARGE = 1 << 22
"""From this many draws in all, a bootstrap is worth threads and Numba. The draws are the same either way."""

MOST_RESAMPLES = 10_000_000
_DRAWS_IN_BLOCK = 1 << 18


def percentile_interval(
    statistic: Callable[[np.ndarray], np.ndarray],
    shape: tuple[int, int],
    resamples: int,
    confidence: float,
    seed: int | np.random.Generator,
) -> tuple[Any, Any]:
    """The interval of `statistic`, which maps random uint32 [resamples, *shape] to [resamples, ...]."""
    tail = tail_of(confidence)
    whole_number("resamples", resamples, 0, MOST_RESAMPLES)
    if resamples == 0:
        return math.nan, math.nan
    size = math.prod(shape)
    rows = max(1, _DRAWS_IN_BLOCK // size)
    # Each block has a seed of its own, so that the threads cannot change the result.
    seeds = np.random.default_rng(seed).integers(1 << 63, size=-(-resamples // rows))
    blocks: list[Any] = [None] * len(seeds)

    def resample(block: int) -> None:
        count = min(rows, resamples - block * rows)
        bits = np.random.SFC64(seeds[block]).random_raw((count * size + 1) // 2).view(np.uint32)
        blocks[block] = statistic(bits[: count * size].reshape(count, *shape))

    for_each(resample, range(len(seeds)), thread_count() if resamples * size >= LARGE else 1)
    return tuple(np.quantile(np.concatenate(blocks), [tail, 1 - tail], axis=0))


def drawn_cells(bits: Any) -> Any:
    """Random bits [resamples, tasks, runs] as indices into a flat [tasks, runs], each within its task."""
    _, tasks, runs = bits.shape
    cells = bits.astype(np.int64)
    cells *= runs
    cells >>= 32
    cells += runs * np.arange(tasks)[:, None]
    return cells


def drawn_counts(bits: np.ndarray) -> np.ndarray:
    """How often each run was drawn, as floats shaped like `bits`."""
    cells = drawn_cells(bits) + bits[0].size * np.arange(len(bits))[:, None, None]
    return np.bincount(cells.ravel(), minlength=bits.size).reshape(bits.shape).astype(np.float64)


@functools.cache
def trimmed_mean_kernel() -> Callable[..., np.ndarray]:
    """Trimmed means without a sort: count the draws of each score, and walk the scores in order."""

    def trimmed_means(bits: Any, ranks: Any, ordered: Any, cut: int) -> Any:
        resamples, tasks, runs = bits.shape
        size, lanes = len(ordered), 32  # Resamples are walked side by side, so that the walk vectorises.
        counts = np.zeros((size, lanes), np.int32)
        seen, totals, means = np.zeros(lanes, np.int32), np.zeros(lanes), np.empty(resamples)
        low, high = np.int32(cut), np.int32(size - cut)
        for start in range(0, resamples, lanes):
            used = min(lanes, resamples - start)
            for lane in range(used):
                for task in range(tasks):
                    for run in range(runs):
                        drawn = np.uint64(bits[np.uint64(start + lane), task, run]) * np.uint64(
                            runs
                        ) >> np.uint64(32)
                        counts[ranks[task, drawn], lane] += 1
            seen[:], totals[:] = 0, 0
            for rank in range(size):
                for lane in range(lanes):
                    after = np.int32(seen[lane] + counts[rank, lane])
                    kept = np.int32(min(max(after, low), high) - min(max(seen[lane], low), high))
                    totals[lane] += kept * ordered[rank]
                    seen[lane], counts[rank, lane] = after, 0
            for lane in range(used):
                means[start + lane] = totals[lane] / (high - low)
        return means

    return kernel(trimmed_means)
