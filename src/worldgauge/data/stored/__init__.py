"""Arrays in files, read a few rows at a time."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from worldgauge.data.access import listing, reading, some
from worldgauge.data.stored import binary, hdf5, media, tensors
from worldgauge.data.stored.lazy import Arrays, LazyArray
from worldgauge.data.stored.media import Clips
from worldgauge.errors import DataError

__all__ = ["Arrays", "Clips", "LazyArray", "container_of", "open_arrays", "read_labels"]

_OPENERS = {
    "npy": binary.open_npy,
    "npz": binary.open_npz,
    "safetensors": binary.open_safetensors,
    "hdf5": hdf5.open_hdf5,
    "pt": tensors.open_pt,
    "video": media.open_video,
}
ARRAY_CONTAINERS = ("npy", "npz", "safetensors", "hdf5", "pt")


@contextmanager
def open_arrays(path: str | os.PathLike[str]) -> Iterator[Arrays]:
    """The arrays at `path` by name, each a `LazyArray` that can be read until the block ends.

    | path | names |
    |---|---|
    | .npz, safetensors | as saved |
    | HDF5, or a .pt dict | as saved, nested ones as "a/b"; a list of like tensors is stacked |
    | .npy, or a .pt of one tensor | the file's name without its suffix |
    | a folder of .npy files | each file's name without its suffix |
    | a video; a folder of videos, of folders of images, or of images | "frames", a `Clips` |

    The kind of file is told from its content. Opening reads headers only, and refuses an array that declares
    more than the file can hold. Indexing reads the rows asked for and keeps nothing, so memory follows the
    size of the slice. Walk a compressed .npz forwards: a step back unpacks that array from its start again.
    bfloat16 comes out as float32. Pickled and non-numeric entries are never loaded; they are absent from the
    mapping, and its `skipped` gives each with the reason. Every failure, at opening or at a later read, is a
    `DataError` that names the file. An open file serves one thread.
    """
    path = Path(path).expanduser()
    with ExitStack() as stack:
        with reading(path):
            kind = container_of(path)
            if kind != "folder" and kind not in _OPENERS:
                raise DataError(
                    "It is not an array file. Give .npz, .npy, HDF5, safetensors, .pt, a video, or a folder "
                    "of videos or images."
                )
            arrays = _open_folder(path, stack) if kind == "folder" else _OPENERS[kind](path, stack)
        yield arrays


def read_labels(path: Path, name: str) -> np.ndarray:
    """An entry of text, which `open_arrays` leaves out. A pickled one is refused."""
    with reading(path):
        kind = container_of(path)
        if kind == "hdf5":
            with hdf5.open_file(path) as file:
                return np.asarray(file[name].asstr()[()], str)
        if kind in ("npz", "npy", "folder"):
            file = path / f"{name}.npy" if kind == "folder" else path
            with open_arrays(file) as arrays:
                is_text = "holds text" in arrays.skipped[name]
            if is_text and kind == "npz":
                with np.load(file) as archive:
                    return archive[name].astype(str)
            if is_text:
                return np.load(file).astype(str)
        raise DataError(
            f"{name!r} is stored as Python objects, which are never loaded. Save whole numbers, or in NumPy "
            "np.array(labels, dtype=str)."
        )


def _open_folder(folder: Path, stack: ExitStack) -> Arrays:
    if clips := media.clips_in(folder):
        return Arrays({"frames": Clips(folder, clips)})
    entries = listing(folder)
    files = [stack.enter_context(open_arrays(entry)) for entry in entries if entry.suffix.lower() == ".npy"]
    if not files:
        raise DataError(f"It holds no video, image or .npy file, but {some(e.name for e in entries)}.")
    return Arrays(
        {name: array for file in files for name, array in file.items()},
        {name: reason for file in files for name, reason in file.skipped.items()},
    )


def container_of(path: Path) -> str:
    """What `path` is, from its first bytes: a key of `_OPENERS`, "folder", "parquet", "arrow" or "other"."""
    if path.is_dir():
        return "folder"
    with path.open("rb") as file:
        head = file.read(520)
    if not head:
        raise DataError("The file is empty. Copy or write it again.")
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if "xl/workbook.xml" in names:
            raise DataError("It is an Excel workbook. Save the sheet as CSV.")
        return "pt" if any(name.endswith("/data.pkl") for name in names) else "npz"
    if head.startswith(b"version https://git-lfs"):
        raise DataError("It is a Git LFS pointer and not the data. Fetch the data: git lfs pull")
    for kind, offset, marks in _MARKS:
        if head.startswith(marks, offset):
            return kind
    if head[6:9] == b"\0\0{":
        return "safetensors"
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        raise DataError("It is a pickle, which is never loaded. Save its arrays with numpy.savez instead.")
    return "other"


_MARKS = (
    ("npy", 0, (b"\x93NUMPY",)),
    ("hdf5", 0, (b"\x89HDF",)),
    ("hdf5", 512, (b"\x89HDF",)),
    ("parquet", 0, (b"PAR1",)),
    ("arrow", 0, (b"ARROW1", b"\xff\xff\xff\xff")),
    ("video", 4, (b"ftyp",)),
    ("video", 8, (b"AVI LIST",)),
    ("video", 0, (b"\x1a\x45\xdf\xa3", b"GIF87a", b"GIF89a")),
)
