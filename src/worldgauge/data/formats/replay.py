"""Dreamer's replay folders: one .npz for each episode or, in DreamerV3, for each chunk of a stream."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from worldgauge.data.formats import arrays
from worldgauge.data.formats.recording import Recording, Request
from worldgauge.data.stored import Arrays, LazyArray, open_arrays
from worldgauge.errors import DataError

_CHUNK_NAME = re.compile(r"[^-]+-(?P<id>[^-]+)-(?P<next>[^-]+)-\d+")
_KEPT_ROW = 512  # bytes


def is_replay(file: Arrays) -> bool:
    """Whether the file is Dreamer's, whose meaning only shows across all files of its folder."""
    if "action" not in file or not ("is_first" in file or "discount" in file):
        return False
    return all(array.shape[:1] == file["action"].shape[:1] for array in file.values())


def read(files: Sequence[Path], request: Request) -> Recording:
    streams = _streams(files)
    ordered = [file for stream in streams for file in stream]
    layouts, counts, kept = [], [], []
    for path in ordered:
        with open_arrays(path) as file:
            layouts.append({name: (array.shape[1:], array.dtype) for name, array in file.items()})
            if not is_replay(file):
                raise DataError(f"{path}: Its arrays are not Dreamer's, or differ in length. Move it away.")
            counts.append(len(file["action"]))
            skipped = file.skipped
            # Opening a file costs more than reading all of it but its frames.
            kept.append({name: a[:] for name, a in file.items() if a.nbytes <= _KEPT_ROW * len(a)})
    stops = np.cumsum(counts)
    starts = stops - counts

    def joined(name: str) -> LazyArray:
        def read_rows(start: int, stop: int) -> np.ndarray:
            parts = []
            for index in range(np.searchsorted(stops, start, "right"), np.searchsorted(starts, stop)):
                rows = slice(max(start - starts[index], 0), stop - starts[index])
                if layouts[index].get(name, (None,))[0] != shape:
                    raise DataError(f"{ordered[index]}: It lacks {name!r} of shape {shape}. Move it away.")
                if name in kept[index]:
                    parts.append(kept[index][name][rows])
                else:
                    with open_arrays(ordered[index]) as file:
                        parts.append(file[name][rows])
            return np.concatenate(parts)

        shape = layouts[0][name][0]
        dtype = np.result_type(*{layout[name][1] for layout in layouts if name in layout})
        return LazyArray(files[0].parent, name, (stops[-1], *shape), dtype, read_rows)

    opens = starts[np.cumsum([0, *map(len, streams[:-1])])]
    return arrays.read(
        Arrays({name: joined(name) for name in layouts[0]}, skipped), request, opens[opens < stops[-1]]
    )


def _streams(files: Sequence[Path]) -> list[list[Path]]:
    """The files in runs that continue one another. A chunk's name gives its id and that of its successor."""
    named = {file: match for file in files if (match := _CHUNK_NAME.fullmatch(file.stem))}
    # A chunk that was saved again after it grew stands there twice, and the longer one counts.
    by_size = sorted(named, key=lambda file: int(file.stem.rpartition("-")[2]))
    by_id = {named[file]["id"]: file for file in by_size}
    continued = {named[file]["next"] for file in by_id.values()}
    streams = []
    for file in files:
        if file not in named:
            streams.append([file])
        elif by_id.get(named[file]["id"]) == file and named[file]["id"] not in continued:
            stream = [by_id.pop(named[file]["id"])]
            while named[stream[-1]]["next"] in by_id:
                stream.append(by_id.pop(named[stream[-1]]["next"]))
            streams.append(stream)
    return streams + [[file] for file in by_id.values()]
