"""One model in one world, and what a right report says of it."""

from collections.abc import Callable
from typing import NamedTuple

import worldgauge as wg


class Case(NamedTuple):
    name: str
    run: Callable[[int], wg.Report]
    """Evaluates it with a seed."""
    expected: str | None
    """The finding code that must be raised. None for an exact model, which must get no finding at all."""

    def is_right(self, report: wg.Report) -> bool:
        codes = {finding.code for finding in report.findings}
        return self.expected in codes if self.expected else not codes
