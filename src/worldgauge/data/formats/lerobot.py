"""LeRobot data sets. Version 2 keeps a table and a video for each episode; version 3 packs many into each."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from worldgauge.data.access import natural_order, reading, refuse_past_memory
from worldgauge.data.episodes import Episode, as_observation
from worldgauge.data.formats import arrow
from worldgauge.data.formats.recording import LAST_ACTION_NOTE, Recording, Request, find, side_by_side
from worldgauge.data.stored.media import video_frames
from worldgauge.errors import DataError

_PREFIX = "observation."


def read(root: Path, request: Request) -> Recording:
    request.allow_only("lerobot", "obs", "action", "reward")
    info = json.loads((root / "meta/info.json").read_bytes())
    version = str(info.get("codebase_version"))
    if not version.startswith(("v2", "v3")):
        raise DataError(f"It is a LeRobot data set of version {version}. Convert it to v2 or v3.")
    features = info["features"]
    available = [key for key, feature in features.items() if feature["dtype"] != "string"]
    if request.obs:
        keys = request.observed({key: key for key in available})
    else:
        keys = {key: key for key in available if key.startswith(_PREFIX)}
    for key in keys.values():
        if features[key]["dtype"] == "video" and _is_depth(features[key]):
            raise DataError(f"{key!r} is a quantised depth video, which is not read. Leave it out with obs=.")
    acting = [find(name, available, "action") for name in request.action or ["action"]]
    rewards = [key for key in ("next.reward", "reward") if key in features]
    reward = find(request.reward, available, "reward") if request.reward else next(iter(rewards), None)
    listed = [entry for entry in _episode_list(root, version) if entry["length"] > 1]
    chosen = [listed[index] for index in request.chosen(len(listed))]
    row_size = sum(int(np.prod(features[key]["shape"])) for key in keys.values())
    refuse_past_memory(row_size * sum(entry["length"] for entry in chosen), "These episodes")
    tables = functools.lru_cache(maxsize=1)(_indexed_table)
    episodes = []
    for entry in chosen:
        rows = _rows(entry, *tables(_located(root, info, entry, None)))
        obs = {
            name: _video(root, info, entry, key, rows)
            if features[key]["dtype"] == "video"
            else arrow.to_numpy(rows[key], key)
            for name, key in keys.items()
        }
        episodes.append(
            Episode(
                as_observation(obs),
                side_by_side([arrow.to_numpy(rows[key], key) for key in acting])[:-1],
                None if reward is None else arrow.to_numpy(rows[reward], reward)[:-1],
                None,
                task=" / ".join(entry.get("tasks") or ()) or None,
                name=str(entry["episode_index"]),
            )
        )
    names = features[keys[""]].get("names") if "" in keys else None
    names = next(iter(names.values()), None) if isinstance(names, dict) else names
    fits = names and obs[""].shape[1:] == (len(names),)
    return Recording("lerobot", episodes, [LAST_ACTION_NOTE], names if fits else None)


def _is_depth(feature: dict[str, Any]) -> bool:
    details = feature.get("info") or feature.get("video_info") or {}
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


def _episode_list(root: Path, version: str) -> list[dict[str, Any]]:
    if version.startswith("v2"):
        lines = (root / "meta/episodes.jsonl").read_bytes().splitlines()
        entries = [json.loads(line) for line in lines if line.strip()]
    else:
        entries = []
        for file in sorted((root / "meta/episodes").glob("*/*.parquet"), key=natural_order):
            table = arrow.read_table(file)
            entries += table.select([key for key in table.column_names if "stats/" not in key]).to_pylist()
    return sorted(entries, key=lambda entry: entry["episode_index"])


def _located(root: Path, info: dict[str, Any], entry: dict[str, Any], video: str | None) -> Path:
    """The file that holds an episode's table, or one of its videos."""
    part = f"videos/{video}" if video else "data"
    relative = Path(
        info["video_path" if video else "data_path"].format(
            video_key=video,
            episode_index=entry["episode_index"],
            episode_chunk=entry["episode_index"] // info.get("chunks_size", 1000),
            chunk_index=entry.get(f"{part}/chunk_index"),
            file_index=entry.get(f"{part}/file_index"),
        )
    )
    if relative.is_absolute() or ".." in relative.parts:
        raise DataError(f"meta/info.json points to {str(relative)!r}, outside the data set. Repair the path.")
    if not (root / relative).is_file():
        raise DataError(
            f"Episode {entry['episode_index']} needs {relative}, which is missing. Fetch it, or leave it out "
            f"with {'obs=' if video else 'select='}."
        )
    return root / relative


def _indexed_table(path: Path) -> tuple[Any, np.ndarray]:
    table = arrow.read_table(path).sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])
    return table, arrow.to_numpy(table["episode_index"], "episode_index").reshape(-1)


def _rows(entry: dict[str, Any], table: Any, episode_of_row: np.ndarray) -> Any:
    start, stop = np.searchsorted(episode_of_row, [entry["episode_index"], entry["episode_index"] + 1])
    if stop - start != entry["length"]:
        raise DataError(
            f"Episode {entry['episode_index']} has {stop - start} rows, but its metadata says "
            f"{entry['length']}. Copy the data set again."
        )
    return table.slice(start, stop - start)


def _video(root: Path, info: dict[str, Any], entry: dict[str, Any], key: str, rows: Any) -> np.ndarray:
    """The frame shown at each row's time, which counts from the episode's start in its video."""
    path = _located(root, info, entry, key)
    times = arrow.to_numpy(rows["timestamp"], "timestamp").reshape(-1).astype(float)
    times += entry.get(f"videos/{key}/from_timestamp", 0.0)
    slack = 0.5 / info["fps"]
    frames: list[np.ndarray] = []
    with reading(path):
        for time, frame in video_frames(path, times[0] - slack):
            while len(frames) < len(times) and abs(time - times[len(frames)]) <= slack:
                frames.append(frame)
            if len(frames) == len(times) or time > times[len(frames)]:
                break
        if len(frames) < len(times):
            raise DataError(
                f"Episode {entry['episode_index']} has {len(times)} rows, but the video has frames for "
                f"only the first {len(frames)}. Copy or encode it again."
            )
    return np.stack(frames)
