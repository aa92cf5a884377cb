"""A report on disk: strict, versioned JSON, with the page and the table beside it."""

import json
import math
import os
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from worldgauge.checks.results import Evidence, Finding, Meaning, Pulls, Series, Verdict
from worldgauge.errors import DataError, WorldgaugeError
from worldgauge.files import atomic_write, require_new, stored_file
from worldgauge.report.report import Report
from worldgauge.report.table import to_csv
from worldgauge.stats.estimate import Estimate

FORMAT = 1
JSON, PAGE, TABLE = "report.json", "report.html", "measures.csv"
UNFINISHED = "unfinished"
"""The folder in which a run keeps its work until its report is saved."""
_TEXT_IN_EXHIBITS = ("dimensions", "label", "labels")
"""The keys under which an exhibit may hold users' text, which is never read as a number."""


def to_json(report: Report) -> str:
    """Strict JSON has no NaN or infinity: they are stored as null, "Infinity" and "-Infinity"."""
    return json.dumps({"format": FORMAT, **_plain(report)}, allow_nan=False, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else json.dumps(value)
    if isinstance(value, Estimate | Meaning):
        return _plain(value._asdict())
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= {float, int} and math.isfinite(sum(value)):  # nearly all of a report
            return value
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return value


def require_free(folder: Path) -> None:
    """Refuse, before the work is done, a folder that cannot take a new report."""
    require_new(folder, (JSON, PAGE, TABLE, UNFINISHED))


def save_report(report: Report, folder: Path) -> Path:
    require_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        write_report(report, folder, overwrite=False)
    except FileExistsError:
        raise WorldgaugeError(
            f"Another run has just saved itself in {folder}. Choose another folder."
        ) from None
    return folder


def write_report(report: Report, folder: Path, overwrite: bool = True) -> None:
    """The JSON goes last, so a folder that has it is complete."""
    for name, text in {TABLE: to_csv(report.series), PAGE: report.to_html(), JSON: report.to_json()}.items():
        with atomic_write(folder / name, overwrite) as file:
            file.write(text.encode(errors="backslashreplace"))


def load_report(path: str | os.PathLike[str]) -> Report:
    """Open a saved report, given its folder or its report.json."""
    file = stored_file(path, JSON)
    try:
        stored = json.loads(file.read_bytes())
    except OSError as error:
        raise DataError(
            f"{file} cannot be read: {error.strerror}. Give the folder that a report was saved in."
        ) from None
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{file} is cut off or is not JSON ({error}). Copy it again, or run the evaluation again."
        ) from None
    version = stored.get("format") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise DataError(f"{file} is not a worldgauge report: it has no format number. Give a saved {JSON}.")
    if version > FORMAT:
        raise DataError(
            f"{file} has format {version}, and this worldgauge reads up to {FORMAT}. Upgrade worldgauge."
        )
    try:
        return _from_stored(stored)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DataError(
            f"{file} is damaged ({type(error).__name__}: {error}). Run the evaluation again."
        ) from None


def _from_stored(stored: dict[str, Any]) -> Report:
    return Report(
        **{name: stored[name] for name in ("name", "skipped", "notes", "settings", "data", "run")},
        findings=[_finding(finding) for finding in stored["findings"]],
        verdicts=[Verdict(**verdict) for verdict in stored["verdicts"]],
        series=[_series(series) for series in stored["series"]],
        meanings={name: Meaning(**meaning) for name, meaning in stored["meanings"].items()},
        exhibits=_exhibit(stored["exhibits"]),
    )


def _number(stored: float | str | None) -> float:
    return math.nan if stored is None else float(stored)


def _series(stored: dict[str, Any]) -> Series:
    numbers: dict[str, Any] = {name: tuple(map(_number, stored[name])) for name in ("value", "low", "high")}
    numbers |= {name: tuple(stored[name]) for name in ("steps", "n")}
    if pulls := stored.get("pulls"):
        numbers["pulls"] = Pulls(
            pulls["packed"], *(tuple(map(_number, pulls[name])) for name in ("errors", "units"))
        )
    return Series(**stored | numbers)


def _finding(stored: dict[str, Any]) -> Finding:
    evidence = tuple(Evidence(item["label"], _estimate(item["estimate"])) for item in stored["evidence"])
    return replace(Finding(**stored), evidence=evidence)


def _estimate(stored: dict[str, Any]) -> Estimate:
    return Estimate(_number(stored["value"]), _number(stored["low"]), _number(stored["high"]), stored["n"])


def _exhibit(stored: Any) -> Any:
    if isinstance(stored, dict):
        return {key: item if key in _TEXT_IN_EXHIBITS else _exhibit(item) for key, item in stored.items()}
    if isinstance(stored, list):
        return [_exhibit(item) for item in stored]
    return _number(stored) if stored in (None, "Infinity", "-Infinity") else stored
