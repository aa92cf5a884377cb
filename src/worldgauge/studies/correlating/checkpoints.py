"""A set of checkpoints with their offline measures and real returns, from tables or from reports."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from worldgauge.checks.results import MODEL
from worldgauge.data.access import natural_order, reading, some
from worldgauge.data.formats.delimited import TextTable
from worldgauge.data.formats.recording import find, plain
from worldgauge.data.formats.tables import ArrowTable, Table
from worldgauge.data.stored import container_of
from worldgauge.errors import DataError, WorldgaugeError
from worldgauge.report.report import Report
from worldgauge.report.selecting import few_steps
from worldgauge.report.wording import counted, listed
from worldgauge.studies.matching import Obstacles, require_alike
from worldgauge.studies.rules import RULES
from worldgauge.studies.sides import Run, runs_of

CHECKPOINT_NAMES = (
    "checkpoint",
    "ckpt",
    "epoch",
    "global_step",
    "step",
    "iteration",
    "update",
    "model",
    "name",
)
RETURN_NAMES = (
    "return",
    "returns",
    "episode_return",
    "mean_return",
    "control/return",
    "total_reward",
    "score",
)


@dataclass
class Checkpoints:
    """In the order of training, run after run."""

    labels: list[str]
    runs: np.ndarray
    """A number for each checkpoint's training run."""
    measures: dict[str, np.ndarray]
    returns: np.ndarray
    """Each one's mean."""
    noise: np.ndarray
    """The squared standard error of that mean. NaN where there is only one number."""
    episodes: np.ndarray
    better: dict[str, str | float] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class _Frame:
    """A DataFrame or a dict of columns, as a `Table`."""

    is_closed = True

    def __init__(self, given: Any) -> None:
        frame = pd.DataFrame(given)
        self._frame = frame.reset_index(drop=not any(frame.index.names)).rename(columns=str)
        self.columns = list(self._frame.columns)

    def numbers(self, name: str) -> np.ndarray:
        try:
            return self._frame[name].to_numpy(float, na_value=np.nan)
        except (ValueError, TypeError) as error:
            raise DataError(f"{name!r} does not hold numbers only ({error}). Repair the column.") from None

    def labels(self, name: str) -> np.ndarray:
        return self._frame[name].to_numpy(str)


def is_table(given: Any) -> bool:
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        return path.is_file() or (bool(path.suffix) and not path.exists() and "*" not in str(path))
    return isinstance(given, pd.DataFrame | Mapping)


def _open(given: Any, role: str, wanted: Iterable[str | None]) -> tuple[str, Table]:
    name = str(Path(given).expanduser()) if isinstance(given, str | os.PathLike) else role
    with reading(name):
        table: Table
        if not isinstance(given, str | os.PathLike):
            table = _Frame(given)
        elif (kind := container_of(Path(name))) == "other":
            table = TextTable(Path(name), list(filter(None, wanted)))
        elif kind in ("parquet", "arrow"):
            table = ArrowTable(Path(name))
        else:
            raise DataError("It is not a table. Give CSV, Parquet or Arrow.")
        if twice := [column for column in table.columns if column and table.columns.count(column) > 1]:
            raise DataError(f"It has two columns called {twice[0]!r}. Rename one of them.")
    return name, table


def _column(tables: Sequence[tuple[str, Table]], role: str, named: str | None, usual: Sequence[str]) -> str:
    """The name that was given, or else the first usual one that all the tables have."""
    held = [{plain(column) for column in table.columns} for _, table in tables]
    if name := named or next((name for name in usual if all(name in each for each in held)), None):
        return name
    has = " ".join(f"{name} has {some(table.columns)}." for name, table in tables)
    raise DataError(f"No column has a usual name for the {role}. Name it with {role}=. {has}")


def _keys(table: Table, named: str, role: str) -> list[str]:
    """As text, in which 5, 5.0 and 005 are one checkpoint."""
    name = find(named, table.columns, role)
    try:
        numbers = table.numbers(name).astype(float)
    except DataError:
        try:
            return [str(label) for label in table.labels(name)]
        except DataError as error:
            raise DataError(str(error).replace("episode", role)) from None
    if not np.isfinite(numbers).all():
        raise DataError(f"A row has no {name!r}. Give every row its {role}, or remove the row.")
    return [f"{number:.15g}" for number in numbers]


def _index(table: Table, checkpoint: str, run: str | None) -> pd.MultiIndex:
    labels = _keys(table, checkpoint, "checkpoint")
    return pd.MultiIndex.from_arrays([_keys(table, run, "run") if run else [""] * len(labels), labels])


def _measures(table: Table, skipped: Iterable[str | None], left_out: dict[str, str]) -> dict[str, np.ndarray]:
    columns, used = {}, {plain(name) for name in skipped if name}
    for name in table.columns:
        if not name or name.startswith("Unnamed: ") or plain(name) in used:  # pandas writes its index so
            continue
        try:
            columns[name] = table.numbers(name).astype(float)
        except DataError:
            if _holds_numbers(table, name):
                raise
            left_out[name] = "It holds text."
    return {name: values for name, values in columns.items() if values.ndim == 1}


def _holds_numbers(table: Table, name: str) -> bool:
    """A column of numbers with a slip in it is to be repaired, and not passed over."""
    with suppress(DataError):
        return bool(pd.Series(table.labels(name)).str.fullmatch(r"[-+−\d.,eE ]+").mean() > 0.5)
    return False


def _returns_in(named: tuple[str, Table], checkpoint: str, run: str | None, target: str) -> pd.Series:
    name, table = named
    with reading(name):
        earned = table.numbers(find(target, table.columns, "target")).astype(float)
        if np.isinf(earned).any():
            raise DataError(f"{target!r} holds an infinity. Repair the cell or remove the row.")
        return pd.Series(earned, _index(table, checkpoint, run))


def from_tables(
    measures: Any, returns: Any, checkpoint: str | None, run: str | None, target: str | None
) -> Checkpoints:
    keys = [checkpoint, run] if checkpoint else [*CHECKPOINT_NAMES, run]
    targets = [target] if target else RETURN_NAMES
    first = _open(measures, "measures", [*keys, *targets] if returns is None else keys)
    if returns is not None and not is_table(returns):
        raise WorldgaugeError("returns is not a table. Give a file, a DataFrame or a dict of columns.")
    second = first if returns is None else _open(returns, "returns", [*keys, *targets])
    checkpoint = _column(
        [first] if second is first else [first, second], "checkpoint", checkpoint, CHECKPOINT_NAMES
    )
    target = _column([second], "target", target, RETURN_NAMES)
    left_out: dict[str, str] = {}
    earned = _returns_in(second, checkpoint, run, target)
    played = earned.dropna().groupby(level=[0, 1])
    with reading(first[0]):
        columns = _measures(first[1], (checkpoint, run, target), left_out)
        logged = pd.DataFrame(columns, _index(first[1], checkpoint, run)).groupby(level=[0, 1])
        varying = [name for name, most in logged.nunique().max().items() if most > 1]
        # One table may have a row for each episode, and then columns that describe the episode.
        if varying and (second is not first or len(varying) == len(columns)):
            raise DataError(
                f"A {checkpoint} has several values of {varying[0]!r}. Keep one row for each, or name the column "
                "that tells training runs apart with run=."
            )
    left_out |= dict.fromkeys(varying, "It varies within a checkpoint.")
    frame, earnings = logged.first().drop(columns=varying), played.agg(["mean", "var", "count"])
    shared = sorted(
        frame.index.intersection(earnings.index), key=lambda key: (natural_order(key[0]), _order(key[1]))
    )
    notes = [
        f"{counted(len(alone), 'checkpoint')} with no {what} left out: {listed([_label(key) for key in alone], 8)}."
        for what, ours, theirs in (("return", frame, earnings), ("measures", earnings, frame))
        if len(alone := ours.index.difference(theirs.index))
    ]
    if blank := int(earned.isna().sum()):
        notes.append(f"{counted(blank, 'row')} with an empty or NaN {target} left out.")
    frame, earnings = frame.loc[shared], earnings.loc[shared]
    return Checkpoints(
        [_label(key) for key in shared],
        pd.factorize(np.array([key[0] for key in shared], str))[0],
        {name: frame[name].to_numpy() for name in frame},
        earnings["mean"].to_numpy(),
        (earnings["var"] / earnings["count"]).to_numpy(),
        earnings["count"].to_numpy(),
        {name: RULES[name].better for name in frame if name in RULES},
        left_out,
        notes,
    )


def _label(key: tuple[str, str]) -> str:
    return " / ".join(filter(None, key))


def _order(label: str) -> tuple[float, list[str | int]]:
    try:
        return float(label), []
    except ValueError:
        return np.inf, natural_order(label)


def from_reports(given: Any, returns: Any, checkpoint: str | None, target: str | None) -> Checkpoints:
    """The measures of the model on all the data, at their first and last steps."""
    runs, notes = runs_of(given, "measures"), []
    if is_table(returns):
        matched = _matched(runs, returns, checkpoint, target)
        if alone := [run.report.name for run, each in zip(runs, matched, strict=True) if each is None]:
            notes.append(f"{counted(len(alone), 'checkpoint')} with no return left out: {listed(alone, 8)}.")
        runs = [run for run, each in zip(runs, matched, strict=True) if each is not None]
        returns, target = [each for each in matched if each is not None], None
    reports, target = [run.report for run in runs], target or "control/return"
    for run in runs:
        require_alike(reports[0], run.report, (runs[0].label, run.label))
    if returns is None:
        means, noise, episodes = np.array(
            [_earned(run.report, run.label, reports[0], target) for run in runs]
        ).T
    else:
        means, noise, episodes = _given_returns(returns, len(runs))
    labels = [report.name for report in reports]
    labels = labels if len(set(labels)) == len(labels) else [run.label for run in runs]
    found = Checkpoints(labels, np.zeros(len(runs), int), {}, means, noise, episodes, notes=notes)
    for position, report in enumerate(reports):
        for series in report.series:
            whole = series.split is series.task is series.dimension is series.condition is None
            if (
                series.subject != MODEL
                or not whole
                or series.name.startswith("control/")
                or series.name == target
            ):
                continue
            for step in few_steps(series.steps, 2):
                name = series.name if len(series.steps) == 1 else f"{series.name}@{step}"
                values = found.measures.setdefault(name, np.full(len(runs), np.nan))
                values[position] = series.value[series.steps.index(step)]
                if series.name in RULES:
                    found.better[name] = RULES[series.name].better
                else:
                    found.left_out[name] = "It has no better side. Name it in use= to try it."
    return found


def _matched(
    runs: list[Run], returns: Any, checkpoint: str | None, target: str | None
) -> list[np.ndarray | None]:
    """Each report's returns in a table, by its name, or else by the last number in its name."""
    named = _open(
        returns,
        "returns",
        [*([checkpoint] if checkpoint else CHECKPOINT_NAMES), *([target] if target else RETURN_NAMES)],
    )
    columns = (
        _column([named], "checkpoint", checkpoint, CHECKPOINT_NAMES),
        None,
        _column([named], "target", target, RETURN_NAMES),
    )
    earned = {
        label: each.to_numpy() for label, each in _returns_in(named, *columns).dropna().groupby(level=1)
    }
    names = [run.report.name for run in runs]
    numbers = [str(int(found[-1])) if (found := re.findall(r"\d+", name)) else name for name in names]
    for labels in (names, numbers):
        if len(set(labels)) == len(labels) and earned.keys() & set(labels):
            return [earned.get(label) for label in labels]
    raise DataError(
        f"The reports are called {listed(names, 4)}, and the checkpoints in {named[0]} are {listed(list(earned), 4)}. "
        "Give each report its own name=, which is its checkpoint's or ends in that number."
    )


def _earned(report: Report, label: str, first: Report, target: str) -> tuple[float, float, int]:
    with reading(label):
        if all(series.name != target for series in report.series):
            raise DataError(
                f"It has no {target}. Evaluate with the control check, or give a table of returns too."
            )
        estimate, series = report.measure(target), report.curve(target)
        if reason := Obstacles(first, report).to(series):
            raise DataError(
                f"Its {target} does not compare with the first run's. {reason} Give all one planner."
            )
        if not np.isfinite(estimate.value):
            raise DataError(f"Its {target} is {estimate.value}. Leave this checkpoint out.")
    return estimate.value, series.pulls.errors[0] ** 2 if series.pulls else np.nan, estimate.n


def _given_returns(returns: Any, count: int) -> np.ndarray:
    try:
        each = [np.asarray(item, float).ravel() for item in returns]
    except (ValueError, TypeError):
        each = []
    if len(each) != count or not all(len(item) and np.isfinite(item).all() for item in each):
        raise WorldgaugeError(
            f"With {counted(count, 'report')}, returns is a list as long: for each, a finite return or a list of them."
        )
    return np.array([(x.mean(), x.var(ddof=1) / len(x) if len(x) > 1 else np.nan, len(x)) for x in each]).T
