"""The tensors of a file that `torch.save` wrote, through PyTorch's weights-only loader."""

import functools
import pickle
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from worldgauge.arrays import to_numpy
from worldgauge.data.access import require
from worldgauge.data.stored.lazy import Arrays, LazyArray
from worldgauge.data.validation import flatten
from worldgauge.errors import DataError

_REMAP_AFTER = 1 << 27  # bytes


class _Unloaded:
    """Stands in for each class and function that the file names, so that none of them is imported or run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Mapped:
    """Mapped pages stay resident, so the file is mapped anew each time that enough of it has been read."""

    def __init__(self, path: Path) -> None:
        self.torch = require("torch", "a .pt file")
        self.path = path
        named = self.torch.serialization.get_unsafe_globals_in_checkpoint(path)
        self.stand_ins = [(_Unloaded, name) for name in named]
        self.load()

    def load(self) -> None:
        try:
            with self.torch.serialization.safe_globals(self.stand_ins):
                content = self.torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            raise DataError(
                "It holds pickled objects, which are never loaded. Save a tensor or a dict of tensors."
            ) from error
        self.entries = flatten(content if isinstance(content, Mapping) else {self.path.stem: content})
        for name, entry in self.entries.items():  # such as the lengths, as a plain list
            if isinstance(entry, list | tuple) and entry and set(map(type, entry)) <= {bool, int, float}:
                self.entries[name] = self.torch.from_numpy(np.array(entry))
        self.bytes_read = 0

    def read_within(self, name: str, row: int, start: int, stop: int) -> np.ndarray:
        return self.read(name, start, stop, row)

    def read(self, name: str, start: int, stop: int, row: int | None = None) -> np.ndarray:
        if self.bytes_read > _REMAP_AFTER:
            self.load()
        entry = self.entries[name] if row is None else self.entries[name][row]
        if isinstance(entry, list | tuple):
            tensor = self.torch.stack(entry[start:stop])
        else:
            tensor = entry[start:stop] if entry.ndim else entry
        rows = np.array(to_numpy(tensor), order="C")  # a copy, which outlives the mapping
        self.bytes_read += rows.nbytes
        return rows


def open_pt(path: Path, stack: ExitStack) -> Arrays:
    file = _Mapped(path)
    stack.callback(lambda: file.entries.clear())
    arrays, skipped = {}, {}
    for name, entry in file.entries.items():
        listed = isinstance(entry, list | tuple) and len(entry) > 0
        parts = entry if listed else [entry]
        if not all(isinstance(part, file.torch.Tensor) and not part.is_complex() for part in parts):
            pickled = isinstance(parts[0], _Unloaded)
            skipped[name] = (
                "is a pickled object, which is never loaded" if pickled else "is not a real tensor"
            )
        elif len({part.shape for part in parts}) > 1:
            skipped[name] = "is a list of tensors of unequal shapes"
        else:
            shape = (len(entry), *parts[0].shape) if listed else tuple(entry.shape)
            dtype = to_numpy(parts[0].new_empty(0)).dtype
            readers = functools.partial(file.read, name), functools.partial(file.read_within, name)
            arrays[name] = LazyArray(path, name, shape, dtype, *readers)
    return Arrays(arrays, skipped)
