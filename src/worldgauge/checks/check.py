"""The shape of a check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from worldgauge.checks.gathering import Gathered, Tallier
from worldgauge.checks.judging import Code
from worldgauge.checks.results import Meaning, Outcome
from worldgauge.checks.study import Study


@dataclass(frozen=True)
class Check:
    name: str
    codes: Sequence[Code]
    meanings: dict[str, Meaning]
    lacks: Callable[[Study], str | None]
    """What the model or the data would need for it to run, or None where it can."""
    talliers: Callable[[Study], Sequence[type[Tallier]]]
    """What it wants from the shared pass over the rollouts."""
    conclude: Callable[[Study, Gathered], Outcome]
    validate: Callable[[Study], None] = lambda study: None
    """Raises for a mistake in its settings, before any long work is done."""
