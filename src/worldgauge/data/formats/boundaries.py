"""Where the episodes start in a file with one row for each step."""

import numpy as np

from worldgauge.data.formats.columns import Columns, blank_rows, label
from worldgauge.errors import DataError

_BLOCK = 1 << 22  # elements compared at a time


def find_starts(columns: Columns, opens: np.ndarray | None, notes: list[str]) -> tuple[Columns, np.ndarray]:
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
    else:
        new[1:] |= _closing_rows(columns)
    if (steps := _counter(columns)) is not None:
        jumps = (np.diff(steps) != 1) & ~new[1:]
        if jumps.any():
            name = columns.keys["step"]
            notes.append(f"{name!r} jumps at {jumps.sum()} rows, so a new episode starts at each.")
        new[1:] |= jumps
    return columns, np.flatnonzero(new)


def _closing_rows(columns: Columns) -> np.ndarray:
    """For each row but the last, whether a flag or a missing action shows that an episode ends there."""
    blank = blank_rows(columns.action)
    numbered = "episode" in columns.others
    closes = np.zeros(len(blank) - 1, bool)
    for role in ("terminated", "truncated", "done"):
        if (flags := columns.flags(role)) is not None:
            # Where a row with no action closes the episode, the flag may stand one row above it.
            ends = flags[:-1] & ~(blank[1:] & blank[-1])
            # Inside a numbered episode, a flag that stays up marks success and not a reset.
            closes |= ends & ~flags[1:] if numbered else ends
    if not numbered and blank[0] != blank[-1]:
        closes |= blank[:-1] if blank[-1] else blank[1:]
    return closes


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
        closed = blank_rows(columns.action)[runs - 1].all()
        if closed or _counter(columns) is not None or "first" in columns.others:
            return columns  # another episode under an old number, as where two logs were joined
        if columns.next_obs is None and len(runs) < len(ids) / 2:
            again = runs[
                np.setdiff1d(np.arange(len(runs)), np.unique(episode[runs], return_index=True)[1])[0]
            ]
            raise DataError(
                f"Episode {label(ids[again])!r} comes back at row {again} after other episodes. It may go "
                f"on there or start anew: give each episode its own {columns.keys['episode']!r} and keep "
                "its rows together, or add a column called 'step'."
            )
    if (np.diff(order) == 1).all():
        return columns
    return columns.mapped(lambda array: np.asarray(array)[order])


def split_where_the_chain_breaks(columns: Columns, starts: np.ndarray, notes: list[str]) -> np.ndarray:
    breaks = np.setdiff1d(np.flatnonzero(~_follows(columns)) + 1, starts)
    if breaks.size and "episode" in columns.others:
        start = starts[np.searchsorted(starts, breaks[0]) - 1]
        name = label(np.asarray(columns.others["episode"]).reshape(-1)[start])
        raise DataError(
            f"Episode {name!r}: the next observation of step {breaks[0] - start - 1} is not the observation "
            f"of step {breaks[0] - start}. Rows are missing or out of order; write each episode whole."
        )
    if breaks.size:
        notes.append(f"{len(breaks)} rows do not follow on from the row above, so each opens an episode.")
    return np.union1d(starts, breaks)


def _follows(columns: Columns) -> np.ndarray:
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


def holds_resets(columns: Columns, stops: np.ndarray) -> bool:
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
