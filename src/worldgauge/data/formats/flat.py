"""Episodes from a file with one row for each step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from worldgauge.data.formats.boundaries import find_starts, split_where_the_chain_breaks
from worldgauge.data.formats.columns import ENDINGS, Columns, blank_rows, label
from worldgauge.data.formats.conventions import convention_of
from worldgauge.data.formats.recording import LAST_ACTION_NOTE, Recording, Request, plain
from worldgauge.data.formats.resets import Reset, reset_of
from worldgauge.data.formats.rows import LEAVES, TIMINGS, Rows
from worldgauge.errors import DataError

_SMALL = 1 << 27  # bytes; an array up to this size is read once and not at each use
_MAY_MERGE = ("terminal", "terminals")  # with no column for time limits, people flag those here too


def read(
    columns: Columns, request: Request, recognised: str | None = None, opens: np.ndarray | None = None
) -> Recording:
    """Episodes from `columns`.

    Args:
        recognised: the format that the file's names show, where they show one.
        opens: rows known to open an episode, such as the first of each file.
    """
    _refuse_unequal_rows(columns)
    columns = columns.mapped(lambda array: np.asarray(array) if array.nbytes <= _SMALL else array)
    notes: list[str] = []
    columns, starts = find_starts(columns, opens, notes)
    if columns.next_obs is not None:
        starts = split_where_the_chain_breaks(columns, starts, notes)
    stops = np.append(starts[1:], len(columns.action))
    format = convention_of(columns, starts, stops, request.format, recognised)
    timing = TIMINGS[format]
    whole = np.full(len(starts), columns.next_obs is not None)
    last_is_blank = blank_rows(columns.action)[stops - 1]
    flagged = columns.ended(len(columns.action))[stops - 1]
    followed = (stops < len(columns.action)) & ~np.isin(stops, () if opens is None else opens)
    ends = followed & (whole | flagged)
    may_reset = timing == LEAVES and format != "d4rl" and not last_is_blank.any()
    reset = reset_of(columns, stops[ends] - 1) if may_reset or whole.any() else None
    notes += [reset.value] if reset else []
    if reset is Reset.SAME_STEP:
        whole &= ~(followed | flagged)
    if timing == LEAVES and columns.next_obs is None and not last_is_blank.all():
        notes.append(LAST_ACTION_NOTE)
    tags = _tags(columns, starts)
    if (lone := np.flatnonzero((stops - starts == 1) & ~whole)).size:
        if (stray := lone[~last_is_blank[lone]]).size and last_is_blank.any():
            raise DataError(
                f"Episode {tags['name'][stray[0]]!r} is the single row {starts[stray[0]]}, an action with no "
                "observation after it. Correct what marks its episode, or remove the row."
            )
        notes.append(f"{len(lone)} episodes of one row hold no transition, and are left out.")
    # The row that only resets holds the last observation of the episode above it.
    regained = ends & (reset is Reset.NEXT_STEP)
    tags["terminated"] = _endings(
        columns, stops, whole | regained | last_is_blank | (timing != LEAVES), format
    )
    starts, stops = starts + np.roll(regained, 1), stops + (regained & ~whole)
    rows = Rows(
        columns.obs, columns.action, starts, stops, columns.others.get("reward"), columns.next_obs, tags
    )
    return Recording(format, rows.episodes(timing, request, whole), notes)


def _refuse_unequal_rows(columns: Columns) -> None:
    count = len(columns.action)
    if count == 0:
        raise DataError("It has no rows. Copy or write it again.")
    if "seed" in columns.others and columns.others["seed"].shape[:1] != (count,):
        del columns.others["seed"]  # the seed of the whole run, which replays no episode
    arrays = {key or "obs": array for key, array in columns.obs.items()}
    arrays |= {f"next {key or 'obs'}": array for key, array in (columns.next_obs or {}).items()}
    for name, array in (arrays | {columns.keys[role]: a for role, a in columns.others.items()}).items():
        if array.shape[:1] != (count,):
            raise DataError(
                f"{name!r} has shape {array.shape}, but there are {count} actions. Give one row a step."
            )
    for role, array in columns.others.items():
        if np.prod(array.shape) != count:
            raise DataError(f"{columns.keys[role]!r} has shape {array.shape}. Give one number for each row.")


def _endings(columns: Columns, stops: np.ndarray, complete: np.ndarray, format: str) -> list[bool | None]:
    """How each episode ended. `complete` is False where its last row's transition had to be left out."""
    last = stops - 1

    def at_end(role: str) -> np.ndarray | None:
        flags = columns.flags(role)
        if role == "terminated" and flags is None and "discount" in columns.others:
            flags = columns.values("discount") == 0
        if role == "truncated" and flags is None and format == "d4rl":
            return np.zeros(len(last), bool)
        return None if flags is None else flags[last] | (flags[last - 1] & blank_rows(columns.action)[last])

    # Without its last transition, an episode that terminated neither shows that nor was merely cut off.
    ended = endings(columns, at_end, len(last))
    return [None if ending and not kept else ending for ending, kept in zip(ended, complete, strict=True)]


def endings(columns: Columns, at_end: Callable[[str], np.ndarray | None], count: int) -> list[bool | None]:
    """`Episode.terminated` for each episode, given each kind of flag at the episodes' ends."""
    terminated, truncated, done = map(at_end, ENDINGS)
    if truncated is None and plain(columns.keys.get("terminated")) in _MAY_MERGE:
        terminated, done = None, terminated
    if terminated is None and truncated is not None and done is not None:
        terminated = done & ~truncated
    if terminated is not None:
        return terminated.tolist()
    cut_off = ~done if done is not None else truncated if truncated is not None else np.zeros(count, bool)
    return [False if cut else None for cut in cut_off]


def _tags(columns: Columns, starts: np.ndarray) -> dict[str, Any]:
    tags: dict[str, Any] = {"name": [str(index) for index in range(len(starts))]}
    if "episode" in columns.others:
        tags["name"] = [label(name) for name in columns.values("episode")[starts]]
    if "seed" in columns.others:
        seeds = columns.values("seed")[starts]
        # A seed that all episodes share is the run's, and would replay only the first of them.
        is_own = columns.keys["seed"] == "episode_seed" or len(np.unique(seeds)) == len(seeds)
        if is_own and np.isfinite(seeds).all() and (seeds % 1 == 0).all():
            tags["seed"] = [int(seed) for seed in seeds]
    return tags
