"""A report on disk: strict, versioned JSON, with the page and the table beside it."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from worldgauge.checks.results import Evidence, Finding, Meaning, Pulls, Series, Verdict
from worldgauge.errors import DataError, WorldgaugeError
from worldgauge.files import atomic_write, require_new, stored_file
from worldgauge.report.plain import read_estimate, read_exhibit, read_number, to_plain
from worldgauge.report.report import Report
from worldgauge.report.table import to_csv

FORMAT = 1
JSON, PAGE, TABLE = "report.json", "report.html", "measures.csv"
UNFINISHED = "unfinished"
"""The folder in which a run keeps its work until its report is saved."""


def to_json(report: Report) -> str:
    return json.dumps({"format": FORMAT, **to_plain(report)}, allow_nan=False, separators=(",", ":"))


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
        exhibits=read_exhibit(stored["exhibits"]),
    )


def _series(stored: dict[str, Any]) -> Series:
    numbers: dict[str, Any] = {
        name: tuple(map(read_number, stored[name])) for name in ("value", "low", "high")
    }
    numbers |= {name: tuple(stored[name]) for name in ("steps", "n")}
    if pulls := stored.get("pulls"):
        numbers["pulls"] = Pulls(
            pulls["packed"], *(tuple(map(read_number, pulls[name])) for name in ("errors", "units"))
        )
    return Series(**stored | numbers)


def _finding(stored: dict[str, Any]) -> Finding:
    evidence = tuple(Evidence(item["label"], read_estimate(item["estimate"])) for item in stored["evidence"])
    return replace(Finding(**stored), evidence=evidence)
