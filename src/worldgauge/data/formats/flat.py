"""Files with one row for each step: where their episodes start, what a row means, and how each one ended."""

from collections.abc import Callable
from typing import Any

import numpy as np

from worldgauge.data.formats.columns import Columns
from worldgauge.data.formats.recording import Recording, Request, plain
from worldgauge.data.formats.rows import LEAVES, LEAVES_ARRIVED, LED_TO, TIMINGS, Rows, Timing
from worldgauge.errors import DataError

_BLOCK = 1 << 22  # elements compared at a time
_WHICH_CONVENTION = (
    "{}, and more than one time convention fits. Say what a row holds: format='transitions' (the action "
    "taken at the observation, and its reward), format='dreamerv3' (that action, and the reward that "
    "arrived with the observation) or format='dreamerv3-torch' (the action and reward that led to the "
    "observation)."
)


def read(
    columns: Columns, request: Request, recognised: str | None = None, opens: np.ndarray | None = None
) -> Recording:
    """Episodes from `columns`.

    Args:
        recognised: the format that the file's names show, where they show one.
        opens: rows known to open an episode, such as the first of each file.
    """
    _refuse_unequal_rows(columns)
    notes: list[str] = []
    columns, starts = _find_starts(columns, opens, notes)
    if columns.next_obs is not None:
        starts = _split_where_the_chain_breaks(columns, starts, notes)
    stops = np.append(starts[1:], len(columns.action))
    format = _format(columns, starts, stops, request.format, recognised)
    timing = TIMINGS[format]
    whole = np.full(len(starts), columns.next_obs is not None)
    if columns.next_obs is not None and _holds_resets(columns, stops):
        whole[:-1] = False
        notes.append("Each episode's last next observation is the next episode's first, so it is left out.")
    last_is_blank = _blank(columns.action)[stops - 1]
    if timing == LEAVES and columns.next_obs is None and not last_is_blank.all():
        notes.append("Each episode's last action is left out, because the file lacks what it led to.")
    tags = _tags(columns, starts)
    if (lone := np.flatnonzero((stops - starts == 1) & ~whole)).size:
        if (stray := lone[~last_is_blank[lone]]).size and last_is_blank.any():
            raise DataError(
                f"Episode {tags['name'][stray[0]]!r} is the single row {starts[stray[0]]}, an action with no "
                "observation after it. Correct what marks its episode, or remove the row."
            )
        notes.append(f"{len(lone)} episodes of one row hold no transition, and are left out.")
    tags["terminated"] = _endings(columns, stops, whole | last_is_blank | (timing != LEAVES), format)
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


def _find_starts(columns: Columns, opens: np.ndarray | None, notes: list[str]) -> tuple[Columns, np.ndarray]:
    """The columns with each episode's rows together and in order, and each episode's first row."""
    new = np.zeros(len(columns.action), bool)
    new[0] = True
    if opens is not None:
        new[opens] = True
    if "episode" in columns.others:
        columns = _in_order(columns, new)
        ids = np.asarray(columns.others["episode"]).reshape(-1)
        new[1:] |= ids[1:] != ids[:-1]
    if (first := columns.flags("first")) is not None:
        new |= first
    elif "episode" not in columns.others:
        for role in ("terminated", "truncated", "done"):
            if (last := columns.flags(role)) is not None:
                # Where a row with no action closes the episode, the flag may stand one row above it.
                closing = np.append(_blank(columns.action)[1:], False) & _blank(columns.action)[-1]
                new[1:] |= (last & ~closing)[:-1]
        blank = _blank(columns.action)
        if blank[-1] and not blank[0]:
            new[1:] |= blank[:-1]
        elif blank[0] and not blank[-1]:
            new |= blank
    if (steps := _counter(columns)) is not None:
        jumps = (np.diff(steps) != 1) & ~new[1:]
        if jumps.any():
            name = columns.keys["step"]
            notes.append(f"{name!r} jumps at {jumps.sum()} rows, so a new episode starts at each.")
        new[1:] |= jumps
    return columns, np.flatnonzero(new)


def _counter(columns: Columns) -> np.ndarray | None:
    """The step column, where it mostly counts up by one."""
    if "step" not in columns.others or len(columns.action) < 2:
        return None
    steps = np.asarray(columns.others["step"], float).reshape(-1)
    return steps if np.mean(np.diff(steps) == 1) >= 0.5 else None


def _in_order(columns: Columns, opens: np.ndarray) -> Columns:
    """Bring together episodes that were logged in turns, or whose rows were sorted by something else."""
    ids = np.asarray(columns.others["episode"]).reshape(-1)
    _, first_row, number = np.unique(ids, return_index=True, return_inverse=True)
    part = np.cumsum(opens)
    episode = part * len(ids) + first_row[number]
    runs = np.flatnonzero(np.diff(episode, prepend=-1))
    together = len(runs) == len(np.unique(episode))
    order = np.argsort(episode, kind="stable")
    numbered = False
    if "step" in columns.others:
        steps = np.asarray(columns.others["step"], float).reshape(-1)
        by_step = np.lexsort((steps, episode))
        rises = np.diff(steps[by_step])[np.diff(episode[by_step]) == 0]
        if numbered := bool((rises > 0).all() and (not together or (rises == 1).all())):
            order = by_step
    if not together and not numbered:
        if _counter(columns) is not None or "first" in columns.others:
            return columns  # another episode under an old number, as where two logs were joined
        if columns.next_obs is None and len(runs) < len(ids) / 2:
            again = runs[
                np.setdiff1d(np.arange(len(runs)), np.unique(episode[runs], return_index=True)[1])[0]
            ]
            raise DataError(
                f"Episode {_label(ids[again])!r} comes back at row {again} after other episodes. It may go "
                f"on there or start anew: give each episode its own {columns.keys['episode']!r} and keep "
                "its rows together, or add a column called 'step'."
            )
    if (np.diff(order) == 1).all():
        return columns
    return columns.mapped(lambda array: np.asarray(array)[order])


def _split_where_the_chain_breaks(columns: Columns, starts: np.ndarray, notes: list[str]) -> np.ndarray:
    breaks = np.setdiff1d(np.flatnonzero(~follows(columns)) + 1, starts)
    if breaks.size and "episode" in columns.others:
        start = starts[np.searchsorted(starts, breaks[0]) - 1]
        name = _label(np.asarray(columns.others["episode"]).reshape(-1)[start])
        raise DataError(
            f"Episode {name!r}: the next observation of step {breaks[0] - start - 1} is not the observation "
            f"of step {breaks[0] - start}. Rows are missing or out of order; write each episode whole."
        )
    if breaks.size:
        notes.append(f"{len(breaks)} rows do not follow on from the row above, so each opens an episode.")
    return np.union1d(starts, breaks)


def follows(columns: Columns) -> np.ndarray:
    """For each row but the last, whether its next observation is the following row's observation."""
    count = len(columns.action) - 1
    same = np.ones(count, bool)
    for key, after in (columns.next_obs or {}).items():
        before = columns.obs[key]
        if before.shape != after.shape:
            raise DataError(
                f"The observations have shape {before.shape} and the next ones {after.shape}. Make them "
                "agree."
            )
        rows = max(1, _BLOCK // max(1, int(np.prod(before.shape[1:]))))
        for start in range(0, count, rows):
            stop = min(start + rows, count)
            ours, theirs = after[start:stop], before[start + 1 : stop + 1]
            equal = ours == theirs
            if ours.dtype.kind == "f":  # allow for one of them having been rounded to float32
                odd = np.nonzero(~equal)
                close = np.isclose(ours[odd], theirs[odd], rtol=2e-7, atol=0)
                equal[odd] = close | np.isnan(ours[odd]) | np.isnan(theirs[odd])
            same[start:stop] &= equal.reshape(stop - start, -1).all(axis=1)
    return same


def _holds_resets(columns: Columns, stops: np.ndarray) -> bool:
    """Whether an environment that resets itself put each new start where the last observation belongs."""
    if len(stops) < 2 or columns.next_obs is None:
        return False
    ends = stops[:-1][:200] - 1
    inner = np.setdiff1d(np.linspace(0, ends[-1], 500).astype(int), ends)
    jumps = []
    for key, before in columns.obs.items():
        after = columns.next_obs[key]
        if not inner.size or not np.array_equal(after[ends], before[ends + 1]):
            return False
        moves = [
            np.abs(after[rows].astype(float) - before[rows]).reshape(len(rows), -1) for rows in (ends, inner)
        ]
        # One long run that was cut into episodes also follows on, but it does not jump at the cuts.
        jumps.append((np.median(moves[0], axis=0) > 2 * np.quantile(moves[1], 0.75, axis=0)).any())
    return any(jumps)


def _blank(array: Any) -> np.ndarray:
    if array.dtype.kind != "f":
        return np.zeros(len(array), bool)
    return np.isnan(np.asarray(array)).reshape(len(array), -1).all(axis=1)


def _format(
    columns: Columns, starts: np.ndarray, stops: np.ndarray, stated: str | None, recognised: str | None
) -> str:
    """The name in `TIMINGS` of what a row means."""
    if columns.next_obs is not None:
        if stated and TIMINGS[stated] != LEAVES:
            raise DataError(f"It has next observations, which {stated} files do not. Leave format= out.")
        return stated or recognised or "transitions"
    if stated or recognised not in (None, "table"):
        return stated or recognised or ""
    long = stops - starts > 1
    if long.any() and (timing := _timing_from_gaps(columns, starts[long], stops[long] - 1, recognised)):
        return {LEAVES: recognised or "transitions", LEAVES_ARRIVED: "dreamerv3", LED_TO: "dreamerv3-torch"}[
            timing
        ]
    if recognised:
        return recognised
    counts = (
        f"Episode 0 has {stops[0]} observations and as many actions, where T actions need T+1 observations"
    )
    raise DataError(_WHICH_CONVENTION.format(counts))


def _timing_from_gaps(
    columns: Columns, firsts: np.ndarray, lasts: np.ndarray, recognised: str | None
) -> Timing | None:
    """No action leads to a first observation and none leaves a last one, so one of those rows is padding."""
    blank = _blank(columns.action)
    reward = columns.others.get("reward")
    if blank[firsts].all() and not blank[lasts].any():
        return LED_TO
    if reward is not None and _blank(reward)[firsts].all() and not blank[firsts].any():
        return LEAVES_ARRIVED if blank[lasts].any() else None
    if blank[lasts].all():
        if reward is None or _blank(reward)[lasts].all():
            return LEAVES
        values = np.asarray(reward).reshape(-1)
        if values[lasts].any() and not values[firsts].any():  # then not even a table is taken at its word
            raise DataError(_WHICH_CONVENTION.format("A last row has a reward but no action"))
        return None
    if recognised or not (columns.keys.get("first") == "is_first" or "discount" in columns.others):
        return None
    zero = np.count_nonzero(np.asarray(columns.action).reshape(len(blank), -1), axis=1) == 0
    if (first := columns.flags("first")) is not None:  # a chunk can open or close inside an episode
        firsts = firsts[first[firsts]]
    if (done := columns.flags("done")) is not None:
        lasts = lasts[done[lasts]]
    by_chance = np.delete(zero, np.concatenate([firsts, lasts])).mean() if len(zero) > 2 * len(firsts) else 1
    for timing, padded, other in ((LED_TO, firsts, lasts), (LEAVES_ARRIVED, lasts, firsts)):
        convincing = zero[padded].all() and by_chance ** len(padded) < 0.01
        if convincing and other.size and not zero[other].all():
            return timing
    return None


def _endings(columns: Columns, stops: np.ndarray, complete: np.ndarray, format: str) -> list[bool | None]:
    """How each episode ended. `complete` is False where its last row's transition had to be left out."""
    last = stops - 1

    def at_end(role: str) -> np.ndarray | None:
        flags = columns.flags(role)
        if role == "terminated" and flags is None and "discount" in columns.others:
            flags = np.asarray(columns.others["discount"]).reshape(-1) == 0
        if role == "truncated" and flags is None and format == "d4rl":
            return np.zeros(len(last), bool)
        return None if flags is None else flags[last] | (flags[last - 1] & _blank(columns.action)[last])

    # Without its last transition, an episode that terminated neither shows that nor was merely cut off.
    ended = endings(columns, at_end, len(last))
    return [None if ending and not kept else ending for ending, kept in zip(ended, complete, strict=True)]


def endings(columns: Columns, at_end: Callable[[str], np.ndarray | None], count: int) -> list[bool | None]:
    """`Episode.terminated` for each episode, given each kind of flag at the episodes' ends."""
    terminated, truncated, done = map(at_end, ("terminated", "truncated", "done"))
    if truncated is None and plain(columns.keys.get("terminated")) in _MAY_MERGE:
        terminated, done = None, terminated
    if terminated is None and truncated is not None and done is not None:
        terminated = done & ~truncated
    if terminated is not None:
        return terminated.tolist()
    cut_off = ~done if done is not None else truncated if truncated is not None else np.zeros(count, bool)
    return [False if cut else None for cut in cut_off]


_MAY_MERGE = ("terminal", "terminals")  # with no column for time limits, people flag those here too


def _tags(columns: Columns, starts: np.ndarray) -> dict[str, Any]:
    tags: dict[str, Any] = {"name": [str(index) for index in range(len(starts))]}
    if "episode" in columns.others:
        tags["name"] = [_label(name) for name in np.asarray(columns.others["episode"]).reshape(-1)[starts]]
    if "seed" in columns.others:
        seeds = np.asarray(columns.others["seed"]).reshape(-1)[starts]
        # A seed that all episodes share is the run's, and would replay only the first of them.
        is_own = columns.keys["seed"] == "episode_seed" or len(np.unique(seeds)) == len(seeds)
        if is_own and np.isfinite(seeds).all() and (seeds % 1 == 0).all():
            tags["seed"] = [int(seed) for seed in seeds]
    return tags


def _label(name: Any) -> str:
    return str(int(name)) if isinstance(name, float | np.floating) and name.is_integer() else str(name)
