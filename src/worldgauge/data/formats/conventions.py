"""Which time convention a file's rows follow, where its content shows that."""

import numpy as np

from worldgauge.data.formats.columns import Columns, blank_rows
from worldgauge.data.formats.rows import LEAVES, LEAVES_ARRIVED, LED_TO, TIMINGS, Timing
from worldgauge.errors import DataError

_WHICH_CONVENTION = (
    "{}, and more than one time convention fits. Say what a row holds: format='transitions' (the action "
    "taken at the observation, and its reward), format='dreamerv3' (that action, and the reward that "
    "arrived with the observation) or format='dreamerv3-torch' (the action and reward that led to the "
    "observation)."
)


def convention_of(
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
    blank = blank_rows(columns.action)
    reward = columns.others.get("reward")
    if blank[firsts].all() and not blank[lasts].any():
        return LED_TO
    if reward is not None and blank_rows(reward)[firsts].all() and not blank[firsts].any():
        return LEAVES_ARRIVED if blank[lasts].any() else None
    if blank[lasts].all():
        if reward is None or blank_rows(reward)[lasts].all():
            return LEAVES
        values = columns.values("reward")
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
