"""JAX compiles again for every batch size. So its models get few sizes, and their rows are picked on the host."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from worldgauge.arrays import is_jax
from worldgauge.models.protocol import State
from worldgauge.rollout import states

SMALLEST_BATCH = 32


@dataclass(frozen=True)
class HostState:
    """A state held as NumPy arrays."""

    nest: State
    kinds: tuple[str, ...]
    """What each leaf was: "array" (of JAX), a random key's implementation, or "" for anything else."""


def padded_rows(batch: int) -> np.ndarray:
    """The rows 0 to batch - 1, and the last again up to a power of two."""
    size = max(SMALLEST_BATCH, 1 << (batch - 1).bit_length())
    return np.minimum(np.arange(size), batch - 1)


def to_host(state: State) -> HostState:
    if isinstance(state, HostState):
        return state
    leaves, structure = states.flatten(state)
    moved = [_leaf_to_host(leaf) for leaf in leaves]
    return HostState(structure.unflatten([leaf for leaf, _ in moved]), tuple(kind for _, kind in moved))


def _leaf_to_host(leaf: Any) -> tuple[Any, str]:
    if not is_jax(leaf) or leaf.ndim == 0:
        return leaf, ""
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(leaf)), str(jax.random.key_impl(leaf))
    return np.asarray(leaf), "array"


def to_device(state: HostState) -> State:
    jax = sys.modules["jax"]
    leaves, structure = states.flatten(state.nest)
    moved = [jax.device_put(leaf) if kind else leaf for leaf, kind in zip(leaves, state.kinds, strict=True)]
    return structure.unflatten(
        leaf if kind in ("", "array") else jax.random.wrap_key_data(leaf, impl=kind)
        for leaf, kind in zip(moved, state.kinds, strict=True)
    )
