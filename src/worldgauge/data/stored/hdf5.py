"""The datasets of an HDF5 file."""

import contextlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from worldgauge.data.access import require
from worldgauge.data.stored.lazy import Arrays, LazyArray, why_skipped
from worldgauge.errors import DataError

# HDF5 serves fill values for chunks that were never written, so a tiny file can declare any size.
_MAX_RATIO = 10_000
_ALWAYS_ALLOWED = 1 << 26


def open_file(path: Path) -> Any:
    h5py = require("h5py", "HDF5")
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401  (registers Blosc, LZ4 and Zstandard)
    return h5py.File(path, "r")


def open_hdf5(path: Path, stack: ExitStack) -> Arrays:
    """The datasets, with names such as "a/b". Links to other files are not followed."""
    file = stack.enter_context(open_file(path))
    import h5py

    arrays, skipped = {}, {}

    def visit(name: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset):
            return
        if reason := ("is empty" if node.shape is None else why_skipped(node.dtype)):
            skipped[name] = reason
        else:
            arrays[name] = lazy_dataset(node, path)

    file.visititems(visit)
    return Arrays(arrays, skipped)


def lazy_dataset(dataset: Any, path: Path) -> LazyArray:
    name = dataset.name.lstrip("/")

    def read(start: int, stop: int) -> np.ndarray:
        with naming_missing_filters(dataset.id):
            return np.asarray(dataset[start:stop] if dataset.shape else dataset[()])

    def read_within(row: int, start: int, stop: int) -> np.ndarray:
        with naming_missing_filters(dataset.id):
            return dataset[row, start:stop]

    array = LazyArray(path, name, dataset.shape, dataset.dtype, read, read_within)
    if array.nbytes > _ALWAYS_ALLOWED and not dataset.is_virtual:
        held = min(dataset.id.get_storage_size(), path.stat().st_size)
        if array.nbytes > _MAX_RATIO * held:
            raise DataError(
                f"{name!r} declares the shape {array.shape}, a size of {array.nbytes:,} bytes, but the file "
                f"has {held:,} for it. It was never filled, or is damaged: write it again."
            )
    return array


@contextlib.contextmanager
def naming_missing_filters(handle: Any) -> Iterator[None]:
    """Tell a compression that is not installed from damage, which h5py reports alike."""
    try:
        yield
    except OSError as error:
        import h5py

        settings = handle.get_create_plist()
        if all(h5py.h5z.filter_avail(settings.get_filter(i)[0]) for i in range(settings.get_nfilters())):
            raise
        raise DataError(
            "It is compressed in a way that needs a plugin. Install it: pip install hdf5plugin"
        ) from error
