"""A number with its uncertainty."""

import math
from typing import NamedTuple


class Estimate(NamedTuple):
    """A value, its confidence interval (95% unless stated), and the count of independent units behind it.

    In a report the units are episodes. `low` and `high` are NaN where there is no interval, as with one episode.
    """

    value: float
    low: float
    high: float
    n: int

    def __str__(self) -> str:
        if math.isnan(self.low) and math.isnan(self.high):
            return f"{self.value:.4g}"
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"
