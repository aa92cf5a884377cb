"""Checking what the user asked for, before any work is done."""

import os
from typing import Any

from worldgauge.checks.study import Options
from worldgauge.data.episodes import Episode, Episodes
from worldgauge.errors import DataError
from worldgauge.numbers import number, whole_number

MOST_PARTICLES = 100_000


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
