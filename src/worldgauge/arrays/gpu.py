"""Work on a model's predictions where they are: on its GPU, or else in NumPy. For NumPy nothing here moves."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np

from .convert import Array, is_tensor, is_traced, like, on_host, to_tensor

MANY_DRAWS = 1 << 16
"""From here on the host would be slower at drawing than a GPU is at all the rest."""
_checking = ContextVar("checking", default=False)


def on_gpu(x: object) -> bool:
    """Whether `x` is a CUDA or ROCm tensor. Sums need float64, which other accelerators may lack."""
    return type(x) is not np.ndarray and is_tensor(x) and x.is_cuda  # type: ignore[attr-defined]


@contextmanager
def checking_values() -> Iterator[None]:
    """In here a bad value on a GPU is refused as on the host, at the cost of waiting for the device."""
    token = _checking.set(True)
    try:
        yield
    finally:
        _checking.reset(token)


def is_checked(x: Array) -> bool:
    """Whether to look at the values of `x` for a mistake."""
    return on_host(x) or (on_gpu(x) and not is_traced(x) and _checking.get())


def beside(x: Any, other: Any) -> Any:
    """A NumPy array on the GPU of `other`, if that is on one. A number or a tensor stays as it is."""
    return to_tensor(x, other.device) if on_gpu(other) and isinstance(x, np.ndarray) else x


def empty_beside(shape: tuple[int, ...], other: Array) -> Array:
    """Room for float64 numbers, where `other` is."""
    return other.new_empty(shape, dtype=sys.modules["torch"].float64) if on_gpu(other) else np.empty(shape)


def drawn(
    rng: np.random.Generator,
    kind: Literal["random", "standard_normal"],
    shape: tuple[int, ...],
    other: Array,
    dtype: Any = np.float64,
) -> Array:
    """Draws of this kind, made in `dtype`, like `other`. Many are made on its GPU, with a seed from `rng`."""
    if not on_gpu(other) or math.prod(shape) < MANY_DRAWS:
        return like(getattr(rng, kind)(shape, dtype), other)
    torch = sys.modules["torch"]
    generator = torch.Generator(other.device).manual_seed(int(rng.integers(2**63)))
    draw = torch.rand if kind == "random" else torch.randn
    return draw(shape, generator=generator, device=other.device, dtype=other.dtype)
