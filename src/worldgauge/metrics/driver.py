"""Run a score on any arrays: in their own library where gradients or a device ask for it, else in blocks."""

import contextvars
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..arrays import Array, is_tensor, namespace, on_host, to_numpy, together
from ..arrays.convert import leader, working_dtype
from ..arrays.reductions import sum_last
from ..distributions import Distribution

LARGE = 1 << 19
"""From this many elements in one array, a call is worth Numba's import and threads.

The choice rests on the input's size alone, so the same call always gives the same bits.
"""

BLOCK_BYTES = 1 << 20
"""The share of the largest input that one block holds. It bounds the temporaries."""

_MOST_THREADS = 4
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))

large_call = contextvars.ContextVar("large_call", default=False)
"""Set while a block of a large call is scored, where compiled kernels may be used."""


def per_sample(
    score: Callable[..., Any],
    inputs: Sequence[Any],
    batch_shape: tuple[int, ...],
    *,
    block_scale: float = 1,
    in_order: bool = False,
) -> Any:
    """`score(*inputs)`, for distributions and arrays that all start with the batch axes.

    `score` gets float arrays of one library and type, and returns an array or a tuple of arrays that start with
    the batch axes too. `block_scale` enlarges the blocks of a score that makes few temporaries, and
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

    first = leader(arrays)
    hosted = [to_numpy(array) for array in arrays]
    dtype = working_dtype([view for view, array in zip(hosted, arrays, strict=True)])

    def score_block(index: tuple[Any, ...]) -> Any:
        with np.errstate(all="ignore"):
            return score(*_holding(inputs, [array[index].astype(dtype, copy=False) for array in hosted]))

    size = max(array.size for array in hosted)
    if size < LARGE:
        result = score_block((...,))
    else:
        block_size = BLOCK_BYTES * block_scale / np.dtype(dtype).itemsize
        samples = max(1, int(block_size * math.prod(batch_shape) / size))
        result = _gather(score_block, batch_shape, samples, 1 if in_order else thread_count())
    if isinstance(result, tuple):
        return tuple(returned_like(each, first) for each in result)
    return returned_like(result, first)


def summed(
    formula: Callable[..., Any], arrays: Sequence[Array], axes: int, forms: tuple[int, ...] = ()
) -> Any:
    """An elementwise `formula(*arrays, *forms)`, or each of a tuple of them, summed over the last `axes` axes."""
    terms = formula(*arrays, *forms)
    return tuple([sum_last(each, axes) for each in terms]) if type(terms) is tuple else sum_last(terms, axes)


def returned_like(result: Any, given: Array) -> Array:
    """A NumPy result in the library, and on the device, of what the caller gave."""
    if is_tensor(given):
        tensor = sys.modules["torch"].from_numpy(np.asarray(result))
        return tensor if given.is_cpu else tensor.to(given.device, working_dtype([given]))
    return result if isinstance(given, np.ndarray) else namespace(given).asarray(result)


def thread_count() -> int:
    """The cores that this process may use, within OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, _MOST_THREADS, int(asked) if asked.isdecimal() else cores))


def _is_plain(array: Array) -> bool:
    """Whether NumPy can do the work: the array is on the host, and no gradient is being recorded."""
    wants_gradient = getattr(array, "requires_grad", False) and sys.modules["torch"].is_grad_enabled()
    return not wants_gradient and on_host(array)


def _holding(inputs: Sequence[Any], arrays: list[Array]) -> list[Any]:
    """The inputs with their arrays replaced, in order."""
    take = functools.partial(next, iter(arrays))
    return [x.map(take) if isinstance(x, Distribution) else take() for x in inputs]


def _blocks(batch_shape: tuple[int, ...], samples: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cover the batch in runs of at most `samples`, and keep every axis."""
    if math.prod(batch_shape) <= samples:
        yield (...,)
        return
    rows = samples // math.prod(batch_shape[1:])
    for start in range(0, batch_shape[0], max(rows, 1)):
        for rest in _blocks(batch_shape[1:], samples):
            yield (slice(start, start + max(rows, 1)), *rest)


def _gather(
    score_block: Callable[[tuple[Any, ...]], Any], batch_shape: tuple[int, ...], samples: int, threads: int
) -> Any:
    import threading
    from concurrent.futures import ThreadPoolExecutor

    pending = iter(list(_blocks(batch_shape, samples)))
    outputs: list[np.ndarray] = []
    lock = threading.Lock()

    def work() -> bool:
        large_call.set(True)
        several = False
        try:
            for index in pending:
                result = score_block(index)
                several = isinstance(result, tuple)
                results = result if several else (result,)
                with lock:
                    if not outputs:
                        outputs.extend(
                            np.empty(batch_shape + each.shape[len(batch_shape) :], each.dtype)
                            for each in results
                        )
                for output, each in zip(outputs, results, strict=True):
                    output[index] = each
        finally:
            for _ in pending:  # After an error or an interrupt, the other threads find nothing left.
                pass
        return several

    # A pool for each call costs 0.1 ms, and leaves no threads behind for a fork to trip over.
    with ThreadPoolExecutor(threads) as pool:
        helpers = [pool.submit(work) for _ in range(threads - 1)]
        several = any([contextvars.copy_context().run(work), *(helper.result() for helper in helpers)])
    return tuple(output[()] for output in outputs) if several else outputs[0][()]
