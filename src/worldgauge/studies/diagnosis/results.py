"""The records that a diagnosis is made of."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from worldgauge.stats.estimate import Estimate

COMPONENTS = ("dynamics", "reward", "termination", "value", "memory", "coverage", "uncertainty", "planner")

Unit = Literal["episode return", "plan return", "squared error", "normalised error", "CRPS"]
Status = Literal["cause", "ruled out", "undecided", "untestable"]


@dataclass(frozen=True)
class Intervention:
    """One thing changed, and how much of a loss that won back. Estimates are paired, over episodes."""

    component: str
    change: str
    unit: Unit
    lost: Estimate
    """The error before the change, or the return that was lost against the simulator. NaN where that is not known."""
    won: Estimate
    share: Estimate | None
    """`won` over `lost`. None where no loss is shown."""
    margin: float
    """The least gain that matters."""
    label: str = ""
    """A few words for a chart, where the gain is a return over the model as it is."""


@dataclass(frozen=True)
class Explanation:
    """How one component's part in the failure was judged."""

    component: str
    status: Status
    message: str
    evidence: tuple[Intervention, ...] = ()
    change: str = ""
    """For a cause: the smallest change to try."""
    costs_return: bool = False
    """Whether a cause is shown to cost return, and not only to make errors."""


class Tie(NamedTuple):
    """Two explanations that the evidence does not separate."""

    first: str
    second: str
    reason: str


def percent(share: Estimate) -> str:
    value, low, high = (round(100 * each) if math.isfinite(each) else each for each in share[:3])
    return f"{value}% [{low}, {high}]"
