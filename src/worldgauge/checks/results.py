"""What a check gives back. A report is these records, stored."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from worldgauge.stats.estimate import Estimate

MODEL = "model"
"""The subject of a measure, unless it is a baseline."""


@dataclass(frozen=True)
class Series:
    """One measure of one subject on one slice of the data, along the steps.

    `split`, `task` and `dimension` are None for all of them together. A measure with no step has the one step None.
    """

    name: str
    subject: str
    split: str | None
    task: str | None
    dimension: str | None
    steps: tuple[int | None, ...]
    value: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    n: tuple[int, ...]
    note: str = ""
    """What to know before quoting it, such as that it is only a bound."""
    condition: str | None = None
    """The setting that it was measured under, such as a shift or a search budget. None for the plain one."""

    def estimate(self, index: int) -> Estimate:
        return Estimate(self.value[index], self.low[index], self.high[index], self.n[index])


class Meaning(NamedTuple):
    """A measure in plain words."""

    answers: str
    cannot: str
    check: str = ""
    """The check that gave it. A report fills this in."""


@dataclass(frozen=True)
class Evidence:
    """A number that a finding rests on."""

    label: str
    estimate: Estimate


@dataclass(frozen=True)
class Finding:
    """A claim that the model fails in some way."""

    code: str
    check: str
    message: str
    evidence: tuple[Evidence, ...]
    caveat: str
    """What it does not show."""
    advice: str
    """What to try next."""
    step: int | None = None
    dimension: str | None = None
    split: str | None = None
    task: str | None = None


Status = Literal["found", "clear", "undecided", "withheld"]


@dataclass(frozen=True)
class Verdict:
    """How the search for one finding code ended.

    found: there is a finding. clear: the fault is shown to be smaller than its margin. undecided: too little
    evidence either way. withheld: this data cannot settle it, however much there is.
    """

    code: str
    check: str
    status: Status
    reason: str = ""
    episodes_needed: int | None = None


@dataclass
class Outcome:
    """Everything that one check has to say."""

    series: list[Series] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Facts that a reader should know, and that are no claim of a fault."""
    exhibits: dict[str, Any] = field(default_factory=dict)
    """Plain lists and dicts for figures that the table of measures cannot hold."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What the check ran with, as plain values, for the report's settings."""
