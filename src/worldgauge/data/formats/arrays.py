"""Episodes in a file of named arrays: telling its layout from the names and the shapes."""

from typing import Any

import numpy as np

from worldgauge.data.formats import flat
from worldgauge.data.formats.columns import Columns, columns_of
from worldgauge.data.formats.recording import Recording, Request
from worldgauge.data.formats.rows import packed_episodes
from worldgauge.data.stored import Arrays, LazyArray
from worldgauge.errors import DataError

_LENGTHS = ("lengths", "length", "episode_lengths", "ep_len", "ep_lens")


def read(arrays: Arrays, request: Request, opens: np.ndarray | None = None) -> Recording:
    """`opens` gives the rows that start an episode for certain, where the arrays were joined from files."""
    columns = columns_of(arrays, arrays.skipped, request)
    recording = _read_layout(arrays, columns, request, opens)
    recording.notes += [f"{name!r} {reason}." for name, reason in arrays.skipped.items()]
    return recording


def _read_layout(arrays: Arrays, columns: Columns, request: Request, opens: np.ndarray | None) -> Recording:
    obs, action = next(iter(columns.obs.values())), columns.action
    if not obs.shape or not action.shape:
        raise DataError("Its observation or action is a single number. Give one row for each step.")
    lengths = next((arrays[key][:].reshape(-1) for key in _LENGTHS if key in arrays), None)
    if _has_episode_axis(columns):
        if obs.shape[1] == action.shape[1]:
            return _read_unrolled(columns, lengths, request)
        return _read_stacked(columns, lengths, request)
    if len(obs) == len(action) + 1 and _ends_early(columns):
        # One stream from an environment that resets itself: what follows a last action is the next start.
        columns.obs = {key: part[:-1] for key, part in columns.obs.items()}
        return flat.read(columns, request, "transitions")
    if len(obs) > len(action) and (lengths is not None or len(obs) == len(action) + 1):
        return _read_packed(columns, np.array([len(action)]) if lengths is None else lengths, request)
    if lengths is not None:
        stops = np.cumsum(lengths, dtype=np.int64)
        opens = stops - lengths
        offsets = arrays["ep_offset"][:] if "ep_offset" in arrays else opens
        if (lengths < 0).any() or lengths.sum() != len(action) or not np.array_equal(offsets, opens):
            raise DataError(
                f"Its episode lengths and offsets cover {lengths.sum()} rows, which do not fit its "
                f"{len(action)} rows. It is cut off or damaged: write it again."
            )
        opens = opens[lengths > 0]
    return flat.read(columns, request, _recognised(arrays), opens)


def _recognised(arrays: Arrays) -> str | None:
    if "ep_len" in arrays and "ep_offset" in arrays:
        return "stable-worldmodel"
    if "stepid" in arrays and "is_first" in arrays:
        return "dreamerv3"
    observes = any(key.partition("/")[0] == "observations" for key in arrays)
    return "d4rl" if observes and "actions" in arrays and "terminals" in arrays else None


def _has_episode_axis(columns: Columns) -> bool:
    """Whether the arrays are [episodes, steps, ...]. Frames of [3, H, W] can look so, but not their flags."""
    action, parts = columns.action, list(columns.obs.values())
    fits = action.ndim > 1 and all(
        part.ndim > 1 and len(part) == len(action) and part.shape[1] - action.shape[1] in (0, 1)
        for part in parts
    )
    if not fits:
        return False
    numbers = [array for role, array in columns.others.items() if role != "seed"]
    if any(array.shape[:2] == action.shape[:2] and action.shape[1] > 1 for array in numbers):
        return True
    could_be_frames = action.ndim == 2 and parts[0].ndim > 3
    per_row = "reward" in columns.others or (could_be_frames and (bool(numbers) or action.dtype.kind == "f"))
    return not per_row and all(part.ndim > 2 for part in parts)


def _ends_early(columns: Columns) -> bool:
    count = len(columns.action)
    flags = [columns.flags(role) for role in ("terminated", "truncated", "done")]
    several = "episode" in columns.others and len(np.unique(columns.others["episode"])) > 1
    first = columns.flags("first")
    early = any(len(each) == count and each[:-1].any() for each in flags if each is not None)
    return several or early or (first is not None and bool(first[1:].any()))


def _read_packed(columns: Columns, lengths: np.ndarray, request: Request) -> Recording:
    """T+1 observations and T actions for each episode, end to end."""
    if request.format not in (None, "transitions"):
        raise DataError(f"It has T+1 observations for T actions, unlike {request.format}. Leave format= out.")
    others = {"action": columns.action} | {k: v for k, v in columns.others.items() if k == "reward"}

    def at_end(role: str) -> np.ndarray | None:
        flags = columns.flags(role)
        if flags is None or len(flags) == len(lengths):
            return flags
        if len(flags) - len(columns.action) not in (0, len(lengths)):
            raise DataError(
                f"{columns.keys[role]!r} has {len(flags)} flags. Give one an episode or one a step."
            )
        return flags[np.cumsum(lengths + (len(flags) > len(columns.action))) - 1]

    tags: dict[str, Any] = {"terminated": flat.endings(columns, at_end, len(lengths))}
    if (seeds := columns.others.get("seed")) is not None and seeds.shape == lengths.shape:
        tags["seed"] = seeds[:].tolist()
    return Recording("transitions", packed_episodes(columns.obs, others, lengths, tags, request))


def _read_stacked(columns: Columns, lengths: np.ndarray | None, request: Request) -> Recording:
    """[episodes, T+1, ...] and [episodes, T, ...]. Steps past a length or an ending are padding."""
    count, steps = columns.action.shape[:2]
    if lengths is None:
        ended = np.zeros((count, steps), bool)
        for role in ("terminated", "truncated", "done"):
            if (flags := columns.flags(role)) is not None and len(flags) == ended.size:
                ended |= flags.reshape(ended.shape)
        ended[:, -1] = True
        lengths = ended.argmax(axis=1) + 1
    _refuse_bad_lengths(lengths, count, steps)
    columns = columns.mapped(lambda array: _unpadded(array, lengths, steps))
    return _read_packed(columns, lengths, request)


def _refuse_bad_lengths(lengths: np.ndarray, count: int, steps: int) -> None:
    if len(lengths) != count or lengths.min() < 0 or lengths.max() > steps:
        raise DataError(f"Its lengths do not fit {count} episodes of up to {steps} actions. Repair them.")


def _unpadded(array: Any, lengths: np.ndarray, steps: int) -> Any:
    """The steps in use, end to end. Only the episodes that hold the rows asked for are read."""
    if array.ndim < 2 or (array.shape[1] == 1 and steps > 1):
        return array  # one value an episode
    if len(array) != len(lengths) or array.shape[1] - steps not in (0, 1):
        raise DataError(f"An array has shape {array.shape}, but the actions have {(len(lengths), steps)}.")
    used = lengths.astype(np.int64) + array.shape[1] - steps
    stops = np.cumsum(used)

    def read(start: int, stop: int) -> np.ndarray:
        low, high = np.searchsorted(stops, [start, stop - 1], side="right")
        base = stops[low] - used[low]
        rows = array[low : high + 1][np.arange(array.shape[1]) < used[low : high + 1, None]]
        return rows[start - base : stop - base]

    if isinstance(array, np.ndarray):
        return read(0, stops[-1])
    return LazyArray(array.path, array.name, (stops[-1], *array.shape[2:]), array.dtype, read)


def _read_unrolled(columns: Columns, lengths: np.ndarray | None, request: Request) -> Recording:
    """As many observations as actions: [episodes, steps, ...], or a vector environment's [steps, envs]."""
    shape = columns.action.shape[:2]
    columns = columns.mapped(
        lambda array: np.broadcast_to(array[:][:, None], shape) if array.shape == shape[:1] else array[...]
    )
    columns.others = {role: array for role, array in columns.others.items() if array.ndim}
    if lengths is None and _time_comes_first(columns):
        columns = columns.mapped(lambda array: array.swapaxes(0, 1))
    count, steps = columns.action.shape[:2]
    lengths = np.full(count, steps) if lengths is None else lengths
    _refuse_bad_lengths(lengths, count, steps)
    for role in ("terminated", "truncated", "done"):
        if role in columns.others and columns.others[role].strides[1] == 0:  # one flag an episode
            columns.others[role] = columns.others[role] * (np.arange(steps) == lengths[:, None] - 1)
    columns = columns.mapped(lambda array: _unpadded(array, lengths, steps))
    return flat.read(columns, request, None, (np.cumsum(lengths) - lengths)[lengths > 0])


def _time_comes_first(columns: Columns) -> bool:
    if columns.action.shape[1] == 1:
        return True
    if columns.next_obs is not None:
        key = next(iter(columns.obs))
        before, after = columns.obs[key], columns.next_obs[key]
        along_second = np.mean(after[:, :-1] == before[:, 1:])
        return len(before) > 1 and bool(np.mean(after[:-1] == before[1:]) > along_second)
    first = columns.flags("first")
    if first is None:
        return False
    first = first.reshape(columns.action.shape[:2])
    return bool(first[0].all() and not first[:, 0].all())
