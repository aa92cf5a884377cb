"""Rollouts of the imitation library: its older .npz, and its Hugging Face dataset folders."""

import json
from pathlib import Path

import numpy as np

from worldgauge.data.episodes import Episode
from worldgauge.data.formats import arrow
from worldgauge.data.formats.recording import Recording, Request
from worldgauge.data.formats.rows import packed_episodes
from worldgauge.data.stored import Arrays
from worldgauge.errors import DataError

KEYS = {"obs", "acts", "indices"}
_NOTE = "imitation sets 'terminal' at a time limit too, so it does not say how an episode ended."


def _ending(terminal: object) -> bool | None:
    return None if terminal else False


def read_npz(arrays: Arrays, request: Request) -> Recording:
    request.allow_only("imitation")
    lengths = np.diff(arrays["indices"][:].astype(np.int64), prepend=0, append=len(arrays["acts"]))
    others = {ours: arrays[key] for ours, key in (("action", "acts"), ("reward", "rews")) if key in arrays}
    terminal = arrays["terminal"][:] if "terminal" in arrays else np.ones(len(lengths))
    tags = {"terminated": [_ending(flag) for flag in terminal]}
    notes = [_NOTE, *arrays.notes]
    return Recording("imitation", packed_episodes({"": arrays["obs"]}, others, lengths, tags, request), notes)


def read_folder(folder: Path, request: Request) -> Recording:
    """One row an episode. `infos` holds pickles as JSON, and is never touched."""
    request.allow_only("imitation")
    state = json.loads((folder / "state.json").read_bytes())
    tables = [arrow.read_table(folder / Path(file["filename"]).name) for file in state["_data_files"]]
    if not all({"obs", "acts", "terminal"} <= set(table.column_names) for table in tables):
        raise DataError(
            "It is a Hugging Face dataset, but not of imitation's rollouts. Give one of its files."
        )
    rows = [(table, row) for table in tables for row in range(len(table))]
    episodes = []
    for index in request.chosen(len(rows)):
        table, row = rows[index]
        obs, action, reward = (
            arrow.to_numpy(table[key][row].values, key) if key in table.column_names else None
            for key in ("obs", "acts", "rews")
        )
        ending = _ending(table["terminal"][row].as_py())
        episodes.append(Episode(obs, action, reward, ending, name=str(index)))  # type: ignore[arg-type]
    return Recording("imitation", episodes, [_NOTE])
