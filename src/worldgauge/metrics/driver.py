"""Run a score on any arrays: in their own library where gradients or a device ask for it, else in blocks."""

import contextvars
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..arrays import Array, is_tensor, namespace, on_host, to_numpy, together
from ..arrays.convert import leader, working_dtype
from ..arrays.host import for_each, thread_count
from ..arrays.reductions import sum_last
from ..distributions import Distribution

LARGE = 1 << 19
"""From this many elements in one array, a call is worth threads, and Numba's import and kernels.

The choice rests on the input's size alone, so the same call always gives the same bits.
"""

BLOCK_BYTES = 1 << 20
"""The share of the largest input that one block holds. It bounds the temporaries."""

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_in_large_call = contextvars.ContextVar("in_large_call", default=False)


def per_sample(
    score: Callable[..., Any],
    inputs: Sequence[Any],
    batch_shape: tuple[int, ...],
    *,
    block_scale: float = 1,
    in_order: bool = False,
) -> Any:
    """`score(*inputs)`, for distributions and arrays that all start with the batch axes.

    `score` gets float arrays of one library and type, and returns an array or a tuple of arrays that start
    with the batch axes too. `block_scale` shrinks the blocks of a score that makes many temporaries, and
    `in_order` keeps them on one thread, for a score that draws random numbers.
    """
    arrays = [array for x in inputs for array in (x.parameters() if isinstance(x, Distribution) else (x,))]
    dtype = arrays[0].dtype
    for array in arrays:
        if type(array) is not np.ndarray or array.dtype is not dtype or array.size >= LARGE:
            break
    else:
        if dtype in _FLOATS:
            with np.errstate(all="ignore"):
                return score(*inputs)
    if not all(map(_is_plain, arrays)):
        return score(*_holding(inputs, together(*arrays)))

    views = [_view(array) for array in arrays]
    size = max(math.prod(view.shape) for view in views)
    # As on a device, NumPy's default of float64 does not promote the tensors that it is given with.
    first = leader(arrays)
    dtype = working_dtype(
        [array for array in arrays if isinstance(array, np.ndarray) == isinstance(first, np.ndarray)], np
    )

    def score_block(index: tuple[Any, ...]) -> Any:
        with np.errstate(all="ignore"):
            return score(
                *_holding(inputs, [to_numpy(view[index]).astype(dtype, copy=False) for view in views])
            )

    if size < LARGE:
        result = score_block((...,))
    else:
        block_size = BLOCK_BYTES * block_scale / np.dtype(dtype).itemsize
        samples = max(1, int(block_size * math.prod(batch_shape) / size))
        result = _gather(score_block, batch_shape, samples, 1 if in_order else thread_count())
    if isinstance(result, tuple):
        return tuple([returned_like(each, first) for each in result])
    return returned_like(result, first)


def large_call(array: Array) -> bool:
    """Whether `array` belongs to a block of a large call, where compiled kernels pay."""
    return type(array) is np.ndarray and _in_large_call.get() and array.size > 0


def summed(
    formula: Callable[..., Any], arrays: Sequence[Array], axes: int, forms: tuple[int, ...] = ()
) -> Any:
    """Each term of an elementwise `formula(*arrays, *forms)`, summed over the last `axes` axes."""
    if large_call(arrays[0]):
        from . import compiled

        return compiled.row_sums(formula, arrays, axes, forms)
    terms = formula(*arrays, *forms)
    return tuple([sum_last(each, axes) for each in terms]) if type(terms) is tuple else sum_last(terms, axes)


def returned_like(result: Any, given: Array) -> Array:
    """A NumPy result in the library, and on the device, of what the caller gave."""
    if is_tensor(given):
        tensor = sys.modules["torch"].from_numpy(np.asarray(result))
        return tensor if given.is_cpu else tensor.to(given.device)
    return result if isinstance(given, np.ndarray) else namespace(given).asarray(result)


def _is_plain(array: Array) -> bool:
    """Whether NumPy can do the work: the array is on the host, and no gradient is being recorded."""
    wants_gradient = getattr(array, "requires_grad", False) and sys.modules["torch"].is_grad_enabled()
    return not wants_gradient and on_host(array)


def _view(array: Array) -> Array:
    """The array in NumPy, uncopied. A narrow tensor, such as bfloat16, is converted block by block."""
    if is_tensor(array):
        return array.detach() if array.itemsize < 4 else array.numpy(force=True)
    return np.asarray(array)


def _holding(inputs: Sequence[Any], arrays: list[Array]) -> list[Any]:
    """The inputs with their arrays replaced, in order."""
    take = functools.partial(next, iter(arrays))
    return [x.map(take) if isinstance(x, Distribution) else take() for x in inputs]


def _blocks(batch_shape: tuple[int, ...], samples: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cover the batch in runs of at most `samples`, and keep every axis."""
    if math.prod(batch_shape) <= samples:
        yield (...,)
        return
    rows = max(1, samples // math.prod(batch_shape[1:]))
    for start in range(0, batch_shape[0], rows):
        for rest in _blocks(batch_shape[1:], samples):
            yield (slice(start, start + rows), *rest)


def _gather(score_block: Callable[..., Any], batch_shape: tuple[int, ...], samples: int, threads: int) -> Any:
    outputs: list[np.ndarray] = []
    lock = threading.Lock()

    def store(index: tuple[Any, ...]) -> None:
        _in_large_call.set(True)
        result = score_block(index)
        results = result if isinstance(result, tuple) else (result,)
        with lock:
            if not outputs:
                outputs.extend(np.empty(batch_shape + x.shape[len(batch_shape) :], x.dtype) for x in results)
        for output, each in zip(outputs, results, strict=True):
            output[index] = each

    for_each(store, _blocks(batch_shape, samples), threads)
    return outputs[0][()] if len(outputs) == 1 else tuple(output[()] for output in outputs)
