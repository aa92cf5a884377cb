"""Which measure predicts control? Offline measures against real return, over a set of checkpoints."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from rich.text import Text

from worldgauge.data.formats.recording import find
from worldgauge.errors import DataError, WorldgaugeError
from worldgauge.evaluation.arguments import whole_number
from worldgauge.report.report import MissingMeasure
from worldgauge.report.terminal import Screen
from worldgauge.report.wording import counted, listed
from worldgauge.stats.estimate import Estimate
from worldgauge.studies.correlating import association, views
from worldgauge.studies.correlating.checkpoints import Checkpoints
from worldgauge.studies.correlating.reports import from_reports
from worldgauge.studies.correlating.tables import from_tables, is_table
from worldgauge.studies.showing import Shown, as_json, save_new

FORMAT = 1
FEWEST_CHECKPOINTS = 4


def correlate(
    measures: Any,
    returns: Any = None,
    *,
    checkpoint: str | None = None,
    run: str | None = None,
    target: str | None = None,
    use: Sequence[str] | None = None,
    higher: Sequence[str] = (),
    means: Sequence[Sequence[str]] = (),
    smooth: int = 1,
) -> "Correlations":
    """How well each offline measure orders checkpoints by their real return, and what choosing by it costs.

    Args:
        measures: a table with a row for each checkpoint (a file, a DataFrame or a dict of columns), or the
            checkpoints' reports in the order of training, as for `wg.compare`.
        returns: a table with a row for each real episode or checkpoint; with reports, also a list with an entry
            for each. By default they are in `measures` too.
        checkpoint, run: the columns that name the checkpoint and, where there are several, its training run.
        target: the column of returns, or the reports' measure of them ("control/return").
        use: the measures to try. By default, all.
        higher: the measures that are better when higher. The rest are better when lower, unless they are ours.
        means: groups of measures whose mean is to be tried too, under the name "mean(a, b)".
        smooth: average the return over this odd number of neighbouring checkpoints.
    """
    if whole_number("smooth", smooth) % 2 == 0:
        raise WorldgaugeError(f"smooth is {smooth}. Give an odd number, so that the window has a centre.")
    if is_table(measures):
        found = from_tables(measures, returns, checkpoint, run, target)
    elif run or (checkpoint and not is_table(returns)):
        raise WorldgaugeError(
            "checkpoint= and run= name a table's columns. With these reports, leave them out."
        )
    else:
        found = from_reports(measures, returns, checkpoint, target)
    if len(found.labels) < FEWEST_CHECKPOINTS:
        raise DataError(
            f"A correlation needs {FEWEST_CHECKPOINTS} or more checkpoints with both measures and a return, and "
            f"there are {len(found.labels)}. {' '.join(found.notes)}".strip()
        )
    if not np.ptp(found.returns):
        raise DataError("Every checkpoint earns the same return, so there is nothing to predict.")
    held = found.measures
    tried = [find(name, held, "use") for name in _names(use)] or [n for n in held if n not in found.left_out]
    for group in means:
        parts = [find(name, held, "means") for name in _names(group)]
        tried.append(f"mean({', '.join(parts)})")
        with np.errstate(invalid="ignore"):
            held[tried[-1]] = np.mean([held[name] for name in parts], axis=0)
    found.better |= {find(name, held, "higher"): "higher" for name in _names(higher)}
    found.left_out = {} if use else found.left_out
    return Correlations(found, list(dict.fromkeys(tried)), smooth)


def _names(given: Sequence[str] | None) -> Sequence[str]:
    return [given] if isinstance(given, str) else given or ()


class Predictor(NamedTuple):
    """One measure as a guide to return."""

    measure: str
    correlation: Estimate
    """Spearman's ρ with the return, smoothed if that was asked for. `n` counts checkpoints."""
    unsmoothed: float
    better: str | float
    """"lower", "higher", or the value to be near. Then the correlation is that of the distance from it."""
    picks: str
    """The checkpoint that it likes best."""
    regret: Estimate

    @property
    def standing(self) -> str:
        """predicts: a better value is shown to go with more return. misleads: with less."""
        if not (self.correlation.low > 0 or self.correlation.high < 0):
            return "undecided"
        return "predicts" if (self.correlation.value > 0) == (self.better == "higher") else "misleads"


class Correlations(Shown):
    """Each measure's rank correlation with return, and the regret of choosing a checkpoint by it."""

    def __init__(self, found: Checkpoints, tried: list[str], smooth: int) -> None:
        self._found, self.smooth, self.left_out, self.notes = found, smooth, found.left_out, found.notes
        self._returns, sizes = association.smoothed(found.returns, found.runs, smooth)
        self._values = {}
        for name in tried:
            better = found.better.get(name, "lower")
            values = (
                found.measures[name] if isinstance(better, str) else np.abs(found.measures[name] - better)
            )
            known = ~np.isnan(values)
            if known.sum() < FEWEST_CHECKPOINTS:
                self.left_out[name] = f"Fewer than {FEWEST_CHECKPOINTS} checkpoints have it."
            elif len(np.unique(values[known])) == 1:
                self.left_out[name] = "It is the same for every checkpoint."
            elif not np.ptp(self._returns[known]):
                self.left_out[name] = "The checkpoints that have it all earn the same."
            else:
                self._values[name] = values
                if not known.all():
                    self.notes.append(f"{name} is missing for {counted(int((~known).sum()), 'checkpoint')}.")
        if not self._values:
            raise DataError(
                f"No measure can be tried. Left out: {listed(list(self.left_out), 12) or 'none'}."
            )

        # A checkpoint with one episode is taken to be as noisy as the others' episodes are.
        spread, alone = found.noise * found.episodes, np.isnan(found.noise)
        self._noise = found.noise if alone.all() else np.where(alone, np.nanmean(spread), found.noise)
        self._smooth_noise = association.smoothed(self._noise, found.runs, smooth)[0] / sizes
        self.noise = np.nan if alone.all() else 1 - association.reliability(found.returns, self._noise)
        """The share of the variance between the checkpoints' mean returns that is the episodes' luck."""
        predictors = map(self._predictor, self._values)
        self.predictors = sorted(
            predictors, key=lambda each: (-np.nan_to_num(abs(each.correlation.value)), each.measure)
        )
        """The strongest correlation first."""
        strongest = self._values[self.predictors[0].measure]
        known = ~np.isnan(strongest)
        worth = association.independent_count(strongest[known], self._returns[known], found.runs[known])
        if worth < known.sum() / 2:
            self.notes.append(
                f"Neighbours are alike: for {self.predictors[0].measure}, these checkpoints are worth about "
                f"{worth:.0f} independent ones. More training runs would narrow the intervals."
            )
        last = np.diff(found.runs, append=-1) != 0
        self.references = {"the last": self._regret(last), "at random": self._regret(np.ones_like(last))}
        """The regret of choosing with no measure."""

    def correlation(self, name: str) -> Estimate:
        """Spearman's ρ with the return. The intervals of all the measures hold together with 95% confidence."""
        return self._named(name).correlation

    def regret(self, name: str) -> Estimate:
        """The best checkpoint's mean return, less that of the one which this measure picks."""
        return self._named(name).regret

    def table(self) -> pd.DataFrame:
        """A row for each measure."""
        rows = [
            (
                each.measure,
                each.standing,
                *each.correlation,
                each.unsmoothed,
                each.better,
                each.picks,
                *each.regret[:3],
            )
            for each in self.predictors
        ]
        names = (
            "measure standing correlation low high n unsmoothed better picks regret regret_low regret_high"
        )
        return pd.DataFrame(rows, columns=names.split())

    def save(self, folder: str | Path) -> Path:
        """Write correlations.html and correlations.json into a folder that holds neither."""
        return save_new(folder, {"correlations.html": self.to_html(), "correlations.json": self.to_json()})

    def to_json(self) -> str:
        rows = [each._asdict() | {"standing": each.standing} for each in self.predictors]
        rest = {name: getattr(self, name) for name in ("smooth", "noise", "references", "left_out", "notes")}
        return as_json(FORMAT, {"predictors": rows, **rest})

    def to_html(self) -> str:
        return views.page(self)

    def _lines(self, screen: Screen) -> Iterator[Text]:
        return views.lines(self, screen)

    def _named(self, name: str) -> Predictor:
        if name in self.left_out:
            raise MissingMeasure(f"{name} is left out. {self.left_out[name]}")
        if name not in self._values:
            raise MissingMeasure(
                f"There is no measure {name!r} here. There are {listed(list(self._values), 20)}."
            )
        return next(each for each in self.predictors if each.measure == name)

    def _predictor(self, name: str) -> Predictor:
        found, values, better = self._found, self._values[name], self._found.better.get(name, "lower")
        known, tried = ~np.isnan(values), len(self._values)
        correlation, unsmoothed = (
            association.rank_correlation(
                values[known], returns[known], noise[known], found.runs[known], tried
            )
            for returns, noise in ((self._returns, self._smooth_noise), (found.returns, self._noise))
        )
        chosen = values == (np.nanmax if better == "higher" else np.nanmin)(values)
        picks = listed([found.labels[at] for at in np.flatnonzero(chosen)], 1)
        return Predictor(name, correlation, unsmoothed.value, better, picks, self._regret(chosen))

    def _regret(self, chosen: np.ndarray) -> Estimate:
        return association.regret(chosen, self._found.returns, self._noise, self._found.episodes)
