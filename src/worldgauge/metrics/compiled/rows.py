"""Any elementwise formula, fused with the sum over each sample."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from ...arrays.host import kernel
from .scalars import OPTIONS

# A formula is evaluated over a flat tile that fits the first-level cache, and the tile is summed afterwards.
# So the formula vectorises whatever the length of a row.
_TILE = 2048
# Rows up to this length get a kernel of their own, since a short loop of unknown length does not vectorise.
_SHORT_ROW = 64
_MOST_INPUTS = 5


def row_sums(
    formula: Callable[..., Any], arrays: Sequence[np.ndarray], axes: int, forms: tuple[int, ...]
) -> Any:
    """What `driver.summed` gives, for NumPy arrays of one shape and type."""
    shape, dtype = arrays[0].shape, arrays[0].dtype
    batch, width = shape[: len(shape) - axes], math.prod(shape[len(shape) - axes :])
    run, outputs = _fused(formula, len(arrays), forms, width if width <= _SHORT_ROW else 0)
    inputs = [flat(array) for array in arrays]
    sums = np.empty((outputs, math.prod(batch)), dtype)
    run(*inputs, *inputs[:1] * (_MOST_INPUTS - len(inputs)), width, sums)
    return sums.reshape(batch) if outputs == 1 else tuple(sums.reshape(outputs, *batch))


def flat(array: np.ndarray) -> np.ndarray:
    """A contiguous, read-only run of the elements, so that every input has the same type in Numba."""
    view = (array if array.flags.aligned else array.copy()).ravel()
    view.flags.writeable = False
    return view


def _as_tuple(terms: Any) -> Any:
    return terms if isinstance(terms, tuple) else (terms,)


@overload(_as_tuple, jit_options=OPTIONS, strict=False)
def _compiled_as_tuple(terms: Any) -> Any:
    return (lambda terms: terms) if isinstance(terms, types.BaseTuple) else (lambda terms: (terms,))


@functools.cache
def _fused(formula: Callable[..., Any], inputs: int, forms: tuple[int, ...], short: int) -> tuple[Any, int]:
    outputs = len(_as_tuple(formula(*[np.ones(1)] * inputs, *forms)))

    def run(a: Any, b: Any, c: Any, d: Any, e: Any, any_width: int, sums: Any) -> None:
        width = short if short else any_width
        rows_in_tile = max(1, _TILE // width)
        tile = np.empty((outputs, _TILE), sums.dtype)
        totals = np.zeros(outputs)
        for row in range(0, sums.shape[1], rows_in_tile):
            rows = min(rows_in_tile, sums.shape[1] - row)
            end = (row + rows) * width
            totals[:] = 0
            for start in range(
                row * width, end, _TILE
            ):  # More than once only for a row longer than the tile.
                count = min(_TILE, end - start)
                for j in range(count):
                    i = np.uint64(start + j)  # Unsigned, so that Numba adds no test for a negative index.
                    terms = _as_tuple(formula(*((a[i], b[i], c[i], d[i], e[i])[:inputs] + forms)))
                    for k in range(outputs):
                        tile[k, j] = terms[k]
                length = short if short else min(width, count)
                for k in range(outputs):
                    for r in range(rows):
                        total = sums.dtype.type(0)
                        for j in range(length):
                            total += tile[k, np.uint64(r * length + j)]
                        if not short and width > _TILE:
                            totals[k] += total
                            total = sums.dtype.type(totals[k])
                        sums[k, np.uint64(row + r)] = total

    return kernel(run, "_".join(map(str, (formula.__name__, *forms, short)))), outputs
