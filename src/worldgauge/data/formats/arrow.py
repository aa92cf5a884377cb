"""Arrow and Parquet columns as NumPy arrays."""

from pathlib import Path
from typing import Any

import numpy as np

from worldgauge.data.access import reading, require
from worldgauge.data.stored import container_of
from worldgauge.data.stored.media import decode_images
from worldgauge.errors import DataError


def read_table(path: Path) -> Any:
    """A Parquet or Arrow file as a `pyarrow.Table`."""
    with reading(path):
        pa = require("pyarrow", "Parquet and Arrow")
        if container_of(path) != "arrow":
            with require("pyarrow.parquet", "Parquet").ParquetFile(path) as file:
                return file.read()
        content = path.read_bytes()
        return (pa.ipc.open_file if content.startswith(b"ARROW1") else pa.ipc.open_stream)(content).read_all()


def to_numpy(column: Any, name: str) -> np.ndarray:
    """Numbers, nested lists of one shape, or encoded images. A null becomes NaN."""
    import pyarrow as pa

    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        is_tensor = isinstance(column, pa.FixedShapeTensorArray)
        return column.to_numpy_ndarray().copy() if is_tensor else to_numpy(column.storage, name)
    kind = column.type
    if pa.types.is_dictionary(kind):
        return to_numpy(column.dictionary_decode(), name)
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:  # an image of Hugging Face's datasets
        return to_numpy(column.field("bytes"), name)
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return decode_images(column.to_pylist())
    if not hasattr(column, "value_lengths"):
        return column.to_numpy(zero_copy_only=False, writable=True)
    sizes = column.value_lengths().fill_null(0).to_numpy()
    width, filled = sizes.max(initial=0), sizes > 0
    if (odd := np.flatnonzero(filled & (sizes != width))).size:
        raise DataError(
            f"{name!r} has {sizes[odd[0]]} values in row {odd[0]} and {width} in others. Make them agree."
        )
    values = to_numpy(column.flatten(), name)
    values = values.reshape(filled.sum(), width, *values.shape[1:])
    if filled.all():
        return values
    rows = np.full((len(sizes), *values.shape[1:]), np.nan, np.result_type(values, np.float32))
    rows[filled] = values
    return rows
