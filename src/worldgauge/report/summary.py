"""What the page and the terminal both say first: how much was judged, and the headline numbers."""

from collections import Counter
from typing import NamedTuple

from worldgauge.checks.results import MODEL, Verdict
from worldgauge.report.report import Report
from worldgauge.report.selecting import at_step, best_baseline, by
from worldgauge.report.wording import counted, listed, subject_name
from worldgauge.stats.estimate import Estimate

CLEAR_IN_PART = "clear in part"
STANDINGS = ("found", "undecided", "withheld", CLEAR_IN_PART, "clear")

QUESTIONS = {
    "prediction": "Is it better than doing something trivial?",
    "calibration": "Does 90% mean 90%?",
    "latent": "Does the state hold the world, and can the prior follow it?",
    "actions": "Change only the action: does the future change as it should?",
    "horizon": "For how many steps can it be trusted?",
    "utility": "Are reward, termination, value and policy right when unrolled?",
    "shift": "In unfamiliar conditions, does it fail, and does it know?",
    "control": "Does planning with it earn real return?",
}


class _Key(NamedTuple):
    names: tuple[str, ...]
    """The first of these that the report holds is shown."""
    ends: tuple[int, ...] = (0,)
    """Positions among its steps."""
    higher_is_better: bool = False


_HEADLINES = (
    _Key(("obs/nrmse", "latent/nrmse"), (0, -1)),
    _Key(("horizon/trusted",), higher_is_better=True),
    _Key(("control/return",), higher_is_better=True),
    _Key(("obs/coverage90",), (0, -1)),
    _Key(("reward/mse",), (0, -1)),
    _Key(("obs/psnr",), (0, -1), higher_is_better=True),
    _Key(("obs/mse",)),
    _Key(("obs/nll",)),
    _Key(("latent/kl",)),
    _Key(("latent/probe_obs",)),
)


class Headline(NamedTuple):
    name: str
    step: int | None
    condition: str | None
    model: Estimate
    note: str
    baseline: str = ""
    beside: Estimate | None = None


def headlines(report: Report) -> list[Headline]:
    """The numbers to read first, the most telling on top. Each check that measured anything has one."""
    held = {series.name for series in report.series}
    rows: list[Headline] = []
    for key in _HEADLINES:
        name = next((name for name in key.names if name in held), "")
        subjects = by(report, name, "subject")
        if model := subjects.get(MODEL):
            for step in dict.fromkeys(model.steps[end] for end in key.ends):
                estimate = model.estimate(model.steps.index(step))
                subject, beside = best_baseline(subjects.values(), step, key.higher_is_better) or ("", None)
                rows.append(Headline(name, step, None, estimate, model.note, subject_name(subject), beside))
    shown = {check_of(report, row.name) for row in rows}
    for series in report.series:
        check = check_of(report, series.name)
        is_whole = series.subject == MODEL and series.split is series.task is series.dimension is None
        if check not in shown and is_whole and (first := at_step(series, series.steps[0])):
            shown.add(check)
            rows.append(Headline(series.name, series.steps[0], series.condition, first, series.note))
    return rows


def check_of(report: Report, name: str) -> str:
    """The check that a measure is shown under."""
    meaning = report.meanings.get(name)
    return (meaning and meaning.check) or "other"


def standing(verdict: Verdict) -> str:
    """Its status, except that a clear verdict with a reason covers only part of what was asked."""
    return CLEAR_IN_PART if verdict.status == "clear" and verdict.reason else verdict.status


def standings(report: Report) -> dict[str, int]:
    counts = Counter(map(standing, report.verdicts))
    return {name: counts[name] for name in STANDINGS if counts[name]}


def conclusion(report: Report) -> tuple[str, str]:
    """A heading, and a sentence on how much was judged, so that an absence of findings is not read as a pass."""
    counts, total = standings(report), len(report.verdicts)
    settled = total - counts.get("undecided", 0) - counts.get("withheld", 0)
    skipped = f" {counted(len(report.skipped), 'check')} could not run." if report.skipped else ""
    if not settled and not report.findings:
        looked = f"None of the {counted(total, 'fault')} looked for was settled." if total else ""
        return "Nothing could be judged", f"This is not a pass. {looked}{skipped}".replace("  ", " ").strip()
    tally = ", ".join(f"{count} {name}" for name, count in counts.items())
    detail = f"Of {counted(total, 'fault')} looked for: {tally}.{skipped}"
    if report.findings:
        return counted(len(report.findings), "finding"), detail
    if settled <= total / 2:
        return "No findings, but little could be judged", f"This is not a pass. {detail}"
    if counts.get("clear", 0) < total or report.skipped:
        return "No findings in what could be judged", detail
    return "No findings", detail


def scope(report: Report) -> list[str]:
    """What the model was evaluated on, in a few phrases."""
    data, settings = report.data, report.settings
    source = str(data.get("source") or settings.get("env") or "")
    phrases = [source.replace("\\", "/").rstrip("/").rpartition("/")[2] if source.startswith("/") else source]
    phrases += [counted(data[key], key[:-1]) for key in ("episodes", "rollouts") if data.get(key)]
    if settings.get("horizon"):
        phrases.append(f"horizon {settings['horizon']}")
    if (settings.get("particles") or 1) > 1:
        phrases.append(counted(settings["particles"], "particle"))
    return [phrase for phrase in phrases if phrase]


def leak(report: Report, most: int) -> str:
    """A sentence on the episodes that were also in the training data, or ""."""
    if not (leaked := report.data.get("leaked")):
        return ""
    were = "was" if len(leaked) == 1 else "were"
    return f"{counted(len(leaked), 'episode')} also in the training data {were} left out: {listed(leaked, most)}."
