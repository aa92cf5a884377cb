"""Episodes in a file of named arrays: telling its layout from the names and the shapes."""

import re
from typing import Any

import numpy as np

from worldgauge.data.formats import flat, stacks
from worldgauge.data.formats.boundaries import looks_like_boundaries
from worldgauge.data.formats.columns import ENDINGS, Columns, columns_of
from worldgauge.data.formats.recording import Recording, Request, plain
from worldgauge.data.formats.rows import packed_episodes
from worldgauge.data.stored import Arrays
from worldgauge.errors import DataError

_LENGTHS = re.compile(r"((episode|ep|traj|trajectory|seq)_)?(lengths?|lens?)")
_ENDS = re.compile(r"(meta/)?(episode|ep|traj)_ends")
_MASKS = ("mask", "valid", "filled")


def read(arrays: Arrays, request: Request, opens: np.ndarray | None = None) -> Recording:
    """`opens` gives the rows that start an episode for certain, where the arrays were joined from files."""
    columns = columns_of(arrays, arrays.skipped, request)
    recording = _read_layout(arrays, columns, request, opens)
    recording.notes += arrays.notes
    return recording


def _read_layout(arrays: Arrays, columns: Columns, request: Request, opens: np.ndarray | None) -> Recording:
    obs, action = next(iter(columns.obs.values())), columns.action
    if not obs.shape or not action.shape:
        raise DataError("Its observation or action is a single number. Give one row for each step.")
    if _is_time_first_with_last_obs(columns):
        columns = columns.mapped(lambda array: array[...].swapaxes(0, 1) if array.ndim > 1 else array)
        return _read_stacked(columns, None, request)
    lengths = _stated_lengths(arrays)
    if _has_episode_axis(columns):
        lengths = _masked_lengths(arrays, columns) if lengths is None else lengths
        if obs.shape[1] == action.shape[1]:
            return _read_unrolled(columns, lengths, request)
        return _read_stacked(columns, lengths, request)
    if lengths is not None and len(lengths) == len(action) != lengths.sum():
        lengths = None  # a value for each row
    if len(obs) == len(action) + 1 and _ends_early(columns):
        # One stream from an environment that resets itself: what follows a last action is the next start.
        columns.obs = {key: part[:-1] for key, part in columns.obs.items()}
        return flat.read(columns, request, "transitions")
    if len(obs) > len(action) + 1 and lengths is None:
        lengths = _lengths_from_rows(columns, len(obs) - len(action))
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
    recording = flat.read(columns, request, _recognised(arrays), opens)
    if (
        opens is None
        and columns.next_obs is None
        and not columns.others.keys() & {"episode", "first", *ENDINGS}
    ):
        _refuse_unnamed_episodes(arrays, columns)
    return recording


def _stated_lengths(arrays: Arrays) -> np.ndarray | None:
    for key, array in arrays.items():
        if array.shape and _LENGTHS.fullmatch(plain(key)):
            return array[:].reshape(-1)
        if array.ndim == 1 and _ENDS.fullmatch(plain(key)):
            return np.diff(array[:].astype(np.int64), prepend=0)
    return None


def _masked_lengths(arrays: Arrays, columns: Columns) -> np.ndarray | None:
    """From a mask over [episodes, steps] that is 1 for the steps in use and then 0."""
    shape = columns.action.shape[:2]
    for key, array in arrays.items():
        if plain(key) in _MASKS and array.shape in (shape, (*shape, 1)):
            mask = array[...].reshape(shape)
            lengths = np.count_nonzero(mask, axis=1)
            if not mask.all() and np.array_equal(mask, np.arange(shape[1]) < lengths[:, None]):
                return lengths
    return None


def _lengths_from_rows(columns: Columns, count: int) -> np.ndarray | None:
    """Where the actions' flags or labels show exactly `count` episodes."""
    ends = columns.ended(len(columns.action))
    ends[-1:] = True
    if (ids := columns.others.get("episode")) is not None and ids.shape == ends.shape:
        ends[:-1] |= ids[1:] != ids[:-1]
    return np.diff(np.flatnonzero(ends), prepend=-1) if ends.sum() == count else None


def _refuse_unnamed_episodes(arrays: Arrays, columns: Columns) -> None:
    """Reading many episodes as one would invent a transition at each boundary."""
    count, used = len(columns.action), [*columns.obs.values(), columns.action, *columns.others.values()]
    for key, array in arrays.items():
        if not 1 < len(array) == np.prod(array.shape) or any(array is other for other in used):
            continue
        values = array[:].reshape(-1)
        if looks_like_boundaries(values) if len(values) == count else count in (values.sum(), values[-1]):
            raise DataError(
                f"Nothing marks its episodes, but {key!r} looks as if it did. Name an array that numbers them "
                "with episode=, or one that flags their first rows with first=. Flags on their last rows are "
                "called 'done', and their sizes 'lengths'. If it is all one episode, give it 'lengths'."
            )


def _is_time_first_with_last_obs(columns: Columns) -> bool:
    """A vector environment's [T+1, envs, ...] observations, with a reward or a flag for each of [T, envs]."""
    shape = columns.action.shape[:2]
    if len(shape) < 2 or shape[1] == 1:
        return False
    numbers = (columns.others[role] for role in ("reward", *ENDINGS) if role in columns.others)
    return any(array.shape == shape for array in numbers) and all(
        part.shape[:2] == (shape[0] + 1, shape[1]) for part in columns.obs.values()
    )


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
    several = "episode" in columns.others and len(np.unique(columns.others["episode"])) > 1
    first = columns.flags("first")
    early = bool(columns.ended(len(columns.action))[:-1].any())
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
    if lengths is None and stacks.goes_on_after_endings(columns):
        return _read_streams(columns, request)
    lengths = stacks.lengths_before_padding(columns) if lengths is None else lengths
    stacks.refuse_bad_lengths(lengths, count, steps)
    columns = columns.mapped(lambda array: stacks.unpadded(array, lengths, steps))
    return _read_packed(columns, lengths, request)


def _read_streams(columns: Columns, request: Request) -> Recording:
    """[envs, T+1, ...] from environments that reset themselves."""
    columns.obs = {key: part[:, :-1] for key, part in columns.obs.items()}
    count, steps = columns.action.shape[:2]
    return _read_unrolled(columns, np.full(count, steps), request, "transitions")


def _read_unrolled(
    columns: Columns, lengths: np.ndarray | None, request: Request, recognised: str | None = None
) -> Recording:
    """As many observations as actions: [episodes, steps, ...], or a vector environment's [steps, envs]."""
    shape = columns.action.shape[:2]
    columns = columns.mapped(
        lambda array: np.broadcast_to(array[:][:, None], shape) if array.shape == shape[:1] else array[...]
    )
    columns.others = {role: array for role, array in columns.others.items() if array.ndim}
    if lengths is None and stacks.time_comes_first(columns):
        columns = columns.mapped(lambda array: array.swapaxes(0, 1))
    count, steps = columns.action.shape[:2]
    lengths = np.full(count, steps) if lengths is None else lengths
    stacks.refuse_bad_lengths(lengths, count, steps)
    for role in ENDINGS:
        if role in columns.others and columns.others[role].strides[1] == 0:  # one flag an episode
            columns.others[role] = columns.others[role] * (np.arange(steps) == lengths[:, None] - 1)
    columns = columns.mapped(lambda array: stacks.unpadded(array, lengths, steps))
    return flat.read(columns, request, recognised, (np.cumsum(lengths) - lengths)[lengths > 0])
