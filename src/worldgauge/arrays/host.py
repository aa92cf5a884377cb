"""Large work on the host: threads, and kernels that Numba compiles on first use."""

import contextvars
import functools
import os
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

_Item = TypeVar("_Item")

# Memory bandwidth is spent by then, and each thread holds a block's temporaries.
_MOST_THREADS = 4


def thread_count() -> int:
    """The cores that this process may use, within OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, _MOST_THREADS, int(asked) if asked.isdecimal() else cores))


def for_each(work: Callable[[_Item], None], items: Iterable[_Item], threads: int) -> None:
    """Call `work` on every item, on this thread and `threads` − 1 others, each in a copy of this context."""
    from concurrent.futures import ThreadPoolExecutor

    pending = iter(list(items))

    def drain() -> None:
        try:
            for item in pending:
                work(item)
        finally:
            for _ in pending:  # After an error or an interrupt, the other threads find nothing left.
                pass

    # A pool for each call costs 0.1 ms, and leaves no threads behind for a fork to trip over.
    with ThreadPoolExecutor(threads) as pool:
        helpers = [pool.submit(contextvars.copy_context().run, drain) for _ in range(threads - 1)]
        contextvars.copy_context().run(drain)
        for helper in helpers:
            helper.result()


def kernel(function: Callable[..., Any], variant: str = "") -> Callable[..., Any]:
    """`function` compiled to run without the GIL, and cached on disk wherever a folder can be written.

    Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning. Closures of one
    function need a `variant` each, so that processes which compile at once never share a cache file.
    """
    # Numba names the cache after the function, and would not notice a change in another file that it calls.
    function.__qualname__ = f"{function.__name__}_{variant}_{_source_stamp():08x}"
    return compiled(function, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    import numba

    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the installation nor the user's cache folder can be written.
        return numba.njit(**options)(function)


@functools.cache
def _source_stamp() -> int:
    package = Path(__file__).parent.parent
    patterns = ("distributions/continuous.py", "metrics/formulas.py", "metrics/compiled/*.py")
    return zlib.crc32(b"".join(path.read_bytes() for each in patterns for path in sorted(package.glob(each))))
