"""Did it get better or worse? Two sides of reports, measure by measure."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.text import Text

from worldgauge.checks.results import Finding, Series
from worldgauge.report.report import MissingMeasure, Report
from worldgauge.report.table import to_csv
from worldgauge.report.terminal import Screen
from worldgauge.report.wording import listed
from worldgauge.stats.estimate import Estimate
from worldgauge.studies.comparing import views
from worldgauge.studies.comparing.changes import Change, judge_findings, judge_measures, over_tasks, pairs_of
from worldgauge.studies.showing import Shown, as_json, save_new
from worldgauge.studies.sides import Runs, Task, runs_of, tasks_of

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
PAGE = "comparison.html"


def compare(a: Runs, b: Runs, *, names: tuple[str, str] | None = None) -> "Comparison":
    """What changed from `a` to `b`, which were evaluated on the same episodes with the same settings.

    Args:
        a, b: a report or its folder. For several training seeds and tasks: a list of them, a folder of folders,
            a pattern such as "runs/old-*", or a dict of those by task.
        names: what to call the two sides. By default, what their reports call the models.
    """
    tasks = tasks_of(runs_of(a, "a"), runs_of(b, "b"))
    return Comparison(tasks, names or (tasks[0].a[0].name, tasks[0].b[0].name))


class Comparison(Shown):
    """Differences b − a, the changes that matter, and the findings gained and lost. There is no overall score."""

    def __init__(self, tasks: list[Task], names: tuple[str, str]) -> None:
        self.names, self._tasks = names, tasks
        reasons: dict[str, str] = {}
        pairs = [pair for task in tasks for pair in pairs_of(task, len(tasks) > 1, reasons)]
        self._pairs = [*over_tasks(pairs, tasks), *pairs]
        compared = {pair.labels.name for pair in pairs if pair.labels.dimension is None}
        self.left_out = {name: reason for name, reason in reasons.items() if name not in compared}
        """Each measure that could not be compared, and why."""
        self.changes = judge_measures(pairs)
        """How each measure with a better side stands, on each slice."""
        self.findings = [change for task in tasks for change in judge_findings(task, len(tasks) > 1)]
        """How each finding of either side stands."""

    def measure(self, name: str, step: int | None = None, **place: Any) -> Estimate:
        """b − a, with its 95% interval. `n` counts episodes, or seeds where a side has several.

        `place` is `dimension`, `split`, `task` or `condition`, as for `Report.measure`.
        """
        self.curve(name, **place)
        return self._differences.measure(name, step, **place)

    def curve(self, name: str, **place: Any) -> Series:
        """b − a at all its steps."""
        try:
            return self._differences.curve(name, **place)
        except MissingMeasure:
            if name in self.left_out:
                raise MissingMeasure(
                    f"{name} is left out of this comparison. {self.left_out[name]}"
                ) from None
            raise

    def table(self) -> "pd.DataFrame":
        """Every difference, in the columns of `Report.table`."""
        return self._differences.table()

    @property
    def gained(self) -> list[Finding]:
        """The findings that b has and a has not."""
        return [change.finding for change in self.findings if change.standing == "gained"]

    @property
    def lost(self) -> list[Finding]:
        """The findings of a whose code is clear in b."""
        return [change.finding for change in self.findings if change.standing == "lost"]

    @property
    def regressions(self) -> list[str]:
        """The measures that are shown to be worse, and the finding codes that were clear and are now found."""
        worse = [change.measure for change in self.changes if change.standing == "worse"]
        return list(
            dict.fromkeys([*worse, *(each.finding.code for each in self.findings if each.regression)])
        )

    @property
    def unjudged(self) -> str:
        """Why an absence of regressions means nothing here, or ""."""
        failed = {check for task in self._tasks for run in (*task.a, *task.b) for check in run.run["failed"]}
        if failed:
            return f"These checks raised in one of the runs: {', '.join(sorted(failed))}."
        if not self.changes:
            return "The runs share no measure with a better side and enough episodes."
        if all(change.standing == "undecided" for change in self.changes):
            return "There are too few episodes or seeds to settle any measure."
        if leaning := list(
            dict.fromkeys(change.measure for change in self.changes if change.leans == "worse")
        ):
            return f"These look worse, with too few episodes or seeds to be sure: {listed(leaning, 6)}."
        return ""

    def save(self, folder: str | Path) -> Path:
        """Write comparison.html, differences.csv and comparison.json into a folder that holds none of them."""
        table = to_csv(self._differences.series)
        return save_new(
            folder, {PAGE: self.to_html(), "differences.csv": table, "comparison.json": self.to_json()}
        )

    def to_json(self) -> str:
        return as_json(
            FORMAT,
            {
                "names": self.names,
                "regressions": self.regressions,
                "unjudged": self.unjudged,
                "changes": [change._asdict() for change in self.changes],
                "findings": [change._asdict() for change in self.findings],
                "left_out": self.left_out,
                "series": self._differences.series,
            },
        )

    def to_html(self) -> str:
        return views.page(self)

    def _lines(self, screen: Screen) -> Iterator[Text]:
        return views.lines(self, screen)

    @cached_property
    def _differences(self) -> Report:
        """As a report, for its look-up."""
        return replace(self._tasks[0].b[0], series=[pair.difference for pair in self._pairs], skipped={})

    @cached_property
    def _headlines(self) -> list[Change]:
        """Each measure's most telling change in each direction."""
        first: dict[tuple[str, bool], Change] = {}
        worse = {change.measure for change in self.changes if change.standing == "worse"}
        for change in self.changes:
            first.setdefault(
                (change.measure, change.standing == "better" and change.measure in worse), change
            )
        return list(first.values())
