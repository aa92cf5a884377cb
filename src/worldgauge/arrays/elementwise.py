"""Elementwise functions for any array library.

A formula that uses only these and arithmetic also compiles for one element at a time, since
`metrics/compiled/scalars.py` gives each of them a scalar form.
"""

import functools
import sys
from typing import Any

import numpy as np

from .convert import Array, is_jax, is_tensor, namespace

# NumPy converts a Python number anew for each operation, which shows in a small call.
_CONSTANTS = {
    np.dtype(f): functools.cache(functools.partial(np.array, dtype=f)) for f in (np.float32, np.float64)
}


def real(x: Array) -> Any:
    """The type to write constants in beside `x`. In a kernel, a bare 0.5 would promote float32 to float64."""
    return _CONSTANTS.get(x.dtype, float) if type(x) is np.ndarray else float


def exp(x: Array) -> Array:
    return namespace(x).exp(x)


def expm1(x: Array) -> Array:
    return namespace(x).expm1(x)


def log(x: Array) -> Array:
    return namespace(x).log(x)


def sqrt(x: Array) -> Array:
    return namespace(x).sqrt(x)


def erfc(x: Array) -> Array:
    if is_tensor(x):
        return x.erfc()
    if is_jax(x):
        return sys.modules["jax"].lax.erfc(x)
    import scipy.special

    return scipy.special.erfc(x)


def where(condition: Array, then: Any, otherwise: Any) -> Array:
    return namespace(condition).where(condition, then, otherwise)
