"""Minari and robomimic, which keep each episode in a group or folder of its own."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from worldgauge.data.access import listing, natural_order, reading
from worldgauge.data.episodes import Episode
from worldgauge.data.formats import arrow
from worldgauge.data.formats.recording import Recording, Request, as_observation, side_by_side
from worldgauge.data.stored import hdf5
from worldgauge.data.stored.media import decode_images
from worldgauge.errors import DataError

_JPEG = b"\xff\xd8\xff"


def format_of(file: Any) -> str | None:
    """Which of the two formats an open HDF5 file is in, if any."""
    if (name := next((name for name in file if re.fullmatch(r"episode_\d+", name)), None)) and _is_group(
        file[name]
    ):
        return "minari"
    data = file.get("data")
    is_robomimic = _is_group(data) and any(_is_group(data[name]) and "actions" in data[name] for name in data)
    return "robomimic" if is_robomimic else None


def _is_group(node: Any) -> bool:
    return hasattr(node, "keys")


def _datasets(node: Any) -> dict[str, Any]:
    """A dataset under the key "", or a group's datasets by name. Text is left out."""
    if not _is_group(node):
        return {"": node}
    found: dict[str, Any] = {}
    node.visititems(lambda name, item: None if _is_group(item) else found.update({name: item}))
    return {name.replace("_index_", ""): item for name, item in found.items() if not _is_text(item)}


def _is_text(dataset: Any) -> bool:
    return dataset.dtype.kind == "S" or (dataset.dtype.metadata or {}).get("vlen") in (str, bytes)


def _values(dataset: Any, path: Path) -> np.ndarray:
    """A dataset's content. Minari keeps images as JPEG, in rows of equal or of unequal length."""
    if (dataset.dtype.metadata or {}).get("vlen") == np.uint8:
        return decode_images([row.tobytes() for row in dataset[()]])
    values = hdf5.read_whole(dataset, path)
    if values.dtype == np.uint8 and values.ndim == 2 and values[:, :3].tobytes() == _JPEG * len(values):
        return decode_images([row.tobytes() for row in values])
    return values


def _member(group: Any, name: str) -> Any:
    try:
        return group[name]
    except KeyError:
        raise DataError(
            f"Episode {group.name.rpartition('/')[2]!r} has no {name!r}. Write it again."
        ) from None


def read_minari_hdf5(file: Any, path: Path, request: Request) -> Recording:
    request.allow_only("minari", "obs")
    names = sorted((name for name in file if name.startswith("episode_")), key=natural_order)
    episodes = []
    for index in request.chosen(len(names)):
        group = file[names[index]]
        obs = request.observed(_datasets(_member(group, "observations")))
        actions = _datasets(_member(group, "actions"))
        seed = group.attrs.get("seed")
        episodes.append(
            Episode(
                as_observation({key: _values(part, path) for key, part in obs.items()}),
                side_by_side([_values(actions[key], path) for key in sorted(actions, key=natural_order)]),
                _values(_member(group, "rewards"), path),
                bool(_values(_member(group, "terminations"), path)[-1:].any()),
                seed=int(seed) if isinstance(seed, int | np.integer) else None,
                name=names[index],
            )
        )
    return Recording("minari", episodes)


def read_minari_arrow(folder: Path, request: Request) -> Recording:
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


def read_robomimic(file: Any, path: Path, request: Request) -> Recording:
    request.allow_only("robomimic", "obs", "action", "reward")
    data = file["data"]
    names = sorted((name for name in data if _is_group(data[name])), key=natural_order)
    splits = {
        name.decode(): split
        for split in ("train", "valid", "test")
        if f"mask/{split}" in file
        for name in hdf5.read_whole(file[f"mask/{split}"], path)
    }
    episodes, notes = [], set()
    for index in request.chosen(len(names)):
        group = data[names[index]]
        # A raw demonstration has simulator states and no observations yet.
        seen = request.observed(_datasets(_member(group, "obs" if "obs" in group else "states")))
        obs = {key: _values(part, path) for key, part in seen.items()}
        action = side_by_side([_values(_member(group, key), path) for key in request.action or ["actions"]])
        rewarded = request.reward or "rewards" in group
        reward = _values(_member(group, request.reward or "rewards"), path) if rewarded else None
        if "next_obs" in group:
            after = request.observed(_datasets(group["next_obs"]))
            obs = {key: np.concatenate([part, after[key][-1:]]) for key, part in obs.items()}
        else:
            action, reward = action[:-1], None if reward is None else reward[:-1]
            notes.add("Each episode's last action is left out, because the file lacks what it led to.")
        # `dones` marks success, the end of the recording or both, and the file does not say which.
        cut_off = "dones" in group and not group["dones"][-1]
        split = splits.get(names[index])
        episodes.append(
            Episode(
                as_observation(obs),
                action,
                reward,
                False if cut_off else None,
                name=names[index],
                split=split,
            )
        )
    return Recording("robomimic", episodes, list(notes))
