"""Checking the settings of a planner when it is made."""

import math
from numbers import Integral, Real
from typing import Any

from worldgauge.errors import WorldgaugeError


def require_counts(record: Any, *names: str, least: int = 1, most: int = 10**6) -> None:
    for name in names:
        value = getattr(record, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
            raise WorldgaugeError(
                f"{type(record).__name__}'s {name} is {value!r}. "
                f"Give a whole number from {least} to {most:,}."
            )


def require_numbers(record: Any, *names: str, zero: bool = True, most: float = math.inf) -> None:
    for name in names:
        value = getattr(record, name)
        if not (isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= most) or not (
            value or zero
        ):
            span = ("0 or more" if zero else "above 0") + (
                f" and at most {most:g}" if most < math.inf else ""
            )
            raise WorldgaugeError(f"{type(record).__name__}'s {name} is {value!r}. Give a number {span}.")
