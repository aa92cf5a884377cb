"""Minari data sets, in HDF5, Arrow or Parquet."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from worldgauge.data.access import listing, natural_order, reading
from worldgauge.data.episodes import Episode, as_observation
from worldgauge.data.formats import arrow
from worldgauge.data.formats.nodes import Node
from worldgauge.data.formats.recording import Recording, Request, side_by_side
from worldgauge.errors import DataError


def episode_names(root: Node) -> list[str]:
    """The episodes' groups in order, and none where the file is not Minari's."""
    names = sorted((name for name in root.names() if re.fullmatch(r"episode_\d+", name)), key=natural_order)
    return names if names and all(key in root[names[0]] for key in ("observations", "terminations")) else []


def read_hdf5(root: Node, request: Request) -> Recording:
    request.allow_only("minari", "obs")
    names = episode_names(root)
    episodes = []
    for index in request.chosen(len(names)):
        group = root[names[index]]
        obs, actions = request.observed(group["observations"].datasets()), group["actions"].datasets()
        episodes.append(
            Episode(
                as_observation({key: part.values() for key, part in obs.items()}),
                side_by_side([actions[key].values() for key in sorted(actions, key=natural_order)]),
                group["rewards"].values(),
                bool(group["terminations"].values()[-1:].any()),
                seed=group.whole_number("seed"),
                name=names[index],
            )
        )
    return Recording("minari", episodes)


def read_arrow(folder: Path, request: Request) -> Recording:
    """`folder` has a numbered folder for each episode, whose table pads all but the observations by a row."""
    request.allow_only("minari", "obs")
    metadata = json.loads((folder / "metadata.json").read_bytes())
    spaces = {part: json.loads(metadata[f"{part}_space"]) for part in ("observation", "action")}
    count = metadata["total_episodes"]
    if count > len(listing(folder)):
        raise DataError(f"Its metadata.json counts {count} episodes, but some are missing. Copy it again.")
    episodes = []
    for index in request.chosen(count):
        place = folder / str(index)
        with reading(place):
            (table,) = (arrow.read_table(file) for file in listing(place) if file.name.startswith("part-"))
            obs = request.observed(_leaves(table["observations"].combine_chunks(), spaces["observation"]))
            actions = _leaves(table["actions"].combine_chunks()[:-1], spaces["action"])
            episodes.append(
                Episode(
                    as_observation({key: _shaped(*leaf) for key, leaf in obs.items()}),
                    side_by_side([_shaped(*actions[key]) for key in sorted(actions, key=natural_order)]),
                    arrow.to_numpy(table["rewards"], "rewards")[:-1],
                    table["terminations"][-2].as_py(),
                    seed=json.loads((place / "metadata.json").read_bytes()).get("seed"),
                    name=f"episode_{index}",
                )
            )
    return Recording("minari", episodes)


def _leaves(column: Any, space: dict[str, Any], name: str = "") -> dict[str, tuple[Any, dict[str, Any]]]:
    """The column and the space of each part of a Dict or Tuple space. Text is left out."""
    if "subspaces" not in space:
        return {} if space["type"] == "Text" else {name: (column, space)}
    parts = space["subspaces"]
    leaves: dict[str, tuple[Any, dict[str, Any]]] = {}
    for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        leaves |= _leaves(column.field(str(key)), part, f"{name}/{key}".lstrip("/"))
    return leaves


def _shaped(column: Any, space: dict[str, Any]) -> np.ndarray:
    values = arrow.to_numpy(column, "observations")
    shape = {"Box": space.get("shape"), "MultiBinary": space.get("n")}.get(space["type"])
    if space["type"] == "MultiDiscrete":
        shape = np.shape(space["nvec"])
    return values if shape is None else values.reshape(len(values), *np.ravel(shape).astype(int))
