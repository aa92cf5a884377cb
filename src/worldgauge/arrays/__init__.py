"""The little that differs between NumPy, PyTorch and JAX. Importing this imports neither of the last two."""

from .convert import (
    Array,
    as_array,
    is_jax,
    is_tensor,
    like,
    namespace,
    on_host,
    quietly,
    to_numpy,
    together,
    widen,
)

__all__ = [
    "Array",
    "as_array",
    "is_jax",
    "is_tensor",
    "like",
    "namespace",
    "on_host",
    "quietly",
    "to_numpy",
    "together",
    "widen",
]
