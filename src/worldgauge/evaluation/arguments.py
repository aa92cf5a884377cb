"""Checking what the user asked for, before any work is done."""

import math
import os
from numbers import Real
from typing import Any

import numpy as np

from worldgauge.checks.study import Options
from worldgauge.data.episodes import Episode, Episodes
from worldgauge.errors import DataError, WorldgaugeError

MOST_PARTICLES = 100_000


def whole_number(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        span = f"{least} or more" if most == math.inf else f"from {least} to {most:,}"
        raise WorldgaugeError(f"{name} is {value!r}. Give a whole number, {span}.")
    return int(value)


def number(name: str, value: Any, *, zero: bool = False, most: float = math.inf) -> float:
    """A finite number above zero, or also zero."""
    if not isinstance(value, Real) or not (
        math.isfinite(value) and 0 <= float(value) <= most and (value or zero)
    ):
        span = ("0 or more" if zero else "above 0") + ("" if most == math.inf else f" and at most {most:g}")
        raise WorldgaugeError(f"{name} is {value!r}. Give a number that is {span}.")
    return float(value)


def checked_options(
    seed: Any, tolerance: Any, beta: Any, free_bits: Any, discount: Any, data_range: Any
) -> Options:
    return Options(
        seed=whole_number("seed", seed, least=0),
        tolerance=number("tolerance", tolerance),
        beta=number("beta", beta, zero=True),
        free_bits=number("free_bits", free_bits, zero=True),
        discount=None if discount is None else number("discount", discount, most=1),
        data_range=None if data_range is None else number("data_range", data_range),
    )


def as_episodes(name: str, data: Any) -> Episodes:
    """From Episodes, a list of Episode, or a file."""
    if isinstance(data, Episodes):
        return data
    if isinstance(data, str | os.PathLike):
        from worldgauge.data.loading import load_episodes

        return load_episodes(data)
    if isinstance(data, Episode | list | tuple):
        return Episodes([data] if isinstance(data, Episode) else data)
    raise DataError(
        f"{name} is a {type(data).__name__}. Give wg.Episodes, or the path of a file of episodes."
    )
