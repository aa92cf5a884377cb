"""Arrays with two leading axes: which of them is time, and which of their steps are padding."""

from typing import Any

import numpy as np

from worldgauge.data.formats.columns import Columns
from worldgauge.data.stored import LazyArray
from worldgauge.errors import DataError

_MOST_COMPARED = (256, 16, 512)
"""Along the two leading axes, and within an observation."""


def _ending_flags(columns: Columns) -> np.ndarray:
    """Where any flag ends an episode, in the shape of the two leading axes."""
    rows, steps = columns.action.shape[:2]
    return columns.ended(rows * steps).reshape(rows, steps)


def goes_on_after_endings(columns: Columns) -> bool:
    """Whether an ending in [envs, steps] is followed by another episode, and not by padding."""
    ended, obs = _ending_flags(columns), next(iter(columns.obs.values()))
    rows, steps = np.nonzero(ended[:, :-2] & ~ended[:, 1:-1])
    return bool(rows.size) and all(
        (np.abs(np.diff(obs[row, step + 2 : step + 4].astype(float), axis=0)) > 0).any()
        for row, step in zip(rows[:8].tolist(), steps[:8].tolist(), strict=True)
    )


def time_comes_first(columns: Columns) -> bool:
    """For as many observations as actions: [steps, envs], as opposed to [episodes, steps]."""
    if columns.action.shape[1] == 1:
        return True
    if columns.next_obs is not None:
        key = next(iter(columns.obs))
        before, after = columns.obs[key], columns.next_obs[key]
        along_second = np.mean(after[:, :-1] == before[:, 1:])
        return len(before) > 1 and bool(np.mean(after[:-1] == before[1:]) > along_second)
    if (first := columns.flags("first")) is not None:
        first = first.reshape(columns.action.shape[:2])
        if first[0].all() or first[:, 0].all():
            return not first[:, 0].all()
    ended = _ending_flags(columns)
    if ended[:, -1].all() or not _flows_along_first_axis(next(iter(columns.obs.values()))):
        return False
    if ended.any():
        return True
    # So does a sweep over starting states.
    raise DataError(
        f"Its arrays begin with the axes {ended.shape}, and the observations change smoothly along the first. "
        "If that is time, swap the two axes. If it counts episodes, add an array called 'lengths'."
    )


def _flows_along_first_axis(obs: np.ndarray) -> bool:
    """Whether neighbours on axis 0 are closer than any two rows, and closer than neighbours on axis 1."""
    rows, columns, elements = _MOST_COMPARED
    sample = obs[:rows, :columns]
    sample = sample.reshape(*sample.shape[:2], -1)
    sample = np.nan_to_num(sample[..., :: -(-sample.shape[2] // elements)].astype(float))
    spread = sample.var((0, 1))
    if len(sample) < 8 or not spread.any():
        return False
    sample = sample[..., spread > 0] / np.sqrt(spread[spread > 0])
    first, second = (np.mean(np.diff(sample, axis=axis) ** 2) for axis in (0, 1))
    return bool(first < sample.var(0).mean() and first < 0.75 * second)


def lengths_before_padding(columns: Columns) -> np.ndarray:
    """For [episodes, T] actions: the steps up to the first ending, or up to the last action that is not NaN."""
    ended = _ending_flags(columns)
    ended[:, -1] = True
    if columns.action.dtype.kind == "f":
        given = ~np.isnan(columns.action[...]).reshape(*ended.shape, -1).all(axis=2)
        last_obs = next(iter(columns.obs.values()))
        for row in np.flatnonzero(~given[:, -1] & given[:, 0]).tolist():
            ended[row, np.flatnonzero(given[row])[-1]] |= np.isnan(last_obs[row, -1]).all()
    return ended.argmax(axis=1) + 1


def refuse_bad_lengths(lengths: np.ndarray, count: int, steps: int) -> None:
    if len(lengths) != count or lengths.min() < 0 or lengths.max() > steps:
        raise DataError(f"Its lengths do not fit {count} episodes of up to {steps} actions. Repair them.")


def unpadded(array: Any, lengths: np.ndarray, steps: int) -> Any:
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
