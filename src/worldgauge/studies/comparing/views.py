"""A comparison in the terminal and on a page."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from rich.text import Text

from worldgauge.report import summary, tables
from worldgauge.report.figures import Chart
from worldgauge.report.terminal import Screen
from worldgauge.report.wording import by_reason, counted, listed, number, shortened, shown, slice_name
from worldgauge.studies.comparing.changes import STANDINGS, Change, Pair
from worldgauge.studies.showing import columns, opening, remarks

if TYPE_CHECKING:
    from worldgauge.studies.comparing.comparison import Comparison

MOST_CHARTS = 6
_DRAWN = ("obs/nrmse", "latent/nrmse", "obs/coverage90", "reward/mse", "obs/psnr", "value/mse", "obs/nll")


def conclusion(comparison: "Comparison") -> tuple[str, str]:
    counts = Counter(change.standing for change in comparison._headlines)
    tally = ", ".join(f"{counts[standing]} {standing}" for standing in STANDINGS if counts[standing])
    detail = f"Measures of b against a: {tally}." if tally else ""
    if codes := dict.fromkeys(each.finding.code for each in comparison.findings if each.regression):
        detail += f" Found in b, where a was sound: {', '.join(codes)}."
    if comparison.regressions:
        return counted(len(comparison.regressions), "regression"), detail
    if comparison.unjudged:
        return "Too little could be judged", f"This is not a pass. {comparison.unjudged} {detail}".strip()
    return "No regression shown" if counts["undecided"] else "No regression", detail


def scope(comparison: "Comparison") -> list[str]:
    tasks = comparison._tasks
    # The particles follow from the model, so they may differ between the sides.
    alone = [phrase for phrase in summary.scope(tasks[0].a[0]) if not phrase.endswith("particles")]
    phrases = alone if len(tasks) == 1 else [counted(len(tasks), "task")]
    sizes = {f"{counted(len(task.a), 'seed')} against {len(task.b)}" for task in tasks}
    return [*phrases, *sorted(sizes)] if _has_seeds(comparison) else phrases


def leaning(comparison: "Comparison") -> str:
    """Why a measure is undecided although its interval lies well away from zero."""
    if not (names := [change.measure for change in comparison._headlines if change.leans]):
        return ""
    return (
        f"The 95% interval lies past the margin for {listed(names, 4)}, but a standing needs a bound that holds for "
        f"all the measures and steps together. Add {'seeds' if _has_seeds(comparison) else 'episodes'}, or name one "
        "measure beforehand in an experiment."
    )


def basis(comparison: "Comparison") -> str:
    if not _has_seeds(comparison):
        return (
            "Intervals are over episodes. They compare these two trained models, and not the methods: another "
            "training seed may differ by more."
        )
    own = any(task.own_episodes for task in comparison._tasks)
    return "Intervals are over training seeds" + (
        ", paired by their episodes." if own else ", on these episodes."
    )


def _has_seeds(comparison: "Comparison") -> bool:
    return any(len(task.a) + len(task.b) > 2 for task in comparison._tasks)


def place(change: Change) -> str:
    tags = (("split ", change.split), ("task ", change.task), ("", change.condition))
    return ", ".join(kind + tag for kind, tag in tags if tag is not None)


def lines(comparison: "Comparison", screen: Screen) -> Iterator[Text]:
    a, b = (shortened(name, 40) for name in comparison.names)
    yield from opening(screen, f"a: {a}  b: {b}", scope(comparison), conclusion(comparison))
    rows = [
        (
            *(change.standing, change.measure, "" if change.step is None else str(change.step)),
            *(number(change.a.value), number(change.b.value), shown(change.difference)),
            shortened(place(change), 30),
        )
        for change in comparison._headlines
        if change.standing != "same"
    ]
    yield from columns(screen, ("", "measure", "step", "a", "b", "b - a [95% interval]", ""), rows)
    entries: list[tuple[str, str]] = [
        (
            each.standing,
            f"{each.finding.code}{f' in {each.task}' if each.task else ''} (a: {each.a}; b: {each.b})",
        )
        for each in sorted(comparison.findings, key=lambda each: each.standing)
    ]
    if same := [change.measure for change in comparison._headlines if change.standing == "same"]:
        entries.append(("same", listed(same, 40)))
    entries += [
        ("left out", f"{names}: {reason}") for names, reason in by_reason(comparison.left_out.items())
    ]
    yield from remarks(
        screen, [*entries, *(("note", note) for note in (leaning(comparison), basis(comparison)) if note)]
    )


def page(comparison: "Comparison") -> str:
    from worldgauge.report.markup import render
    from worldgauge.report.page import FAULTS

    by_name: dict[str, list[Pair]] = {}
    for pair in comparison._pairs:
        by_name.setdefault(pair.labels.name, []).append(pair)
    meanings = {name: meaning for task in comparison._tasks for name, meaning in task.b[0].meanings.items()}
    unit = "seed" if _has_seeds(comparison) else "episode"
    return render(
        "comparison.html",
        comparison=comparison,
        conclusion=conclusion(comparison),
        scope=scope(comparison),
        basis=f"{basis(comparison)} {leaning(comparison)}".strip(),
        headlines=[(change, place(change), number(change.margin, 2)) for change in comparison._headlines],
        faults=FAULTS,
        charts=_charts(comparison),
        measures=[(name, meanings.get(name), *_tables(pairs, unit)) for name, pairs in by_name.items()],
        left_out=by_reason(comparison.left_out.items()),
    )


def _tables(pairs: list[Pair], unit: str) -> tuple[tables.Table, tables.Table | None]:
    """Over all dimensions, and by dimension."""

    def table(chosen: list[Pair]) -> tables.Table:
        made = tables.table_of(
            [pair.difference for pair in chosen],
            lambda series: " · ".join(filter(None, (series.condition, slice_name(series)))) or "b − a",
        )
        named = [column._replace(detail=column.detail.replace("episode", unit)) for column in made.columns]
        notes = [row.note for row in made.rows]
        rows = [
            row._replace(note="" if row.note in notes[:at] else row.note) for at, row in enumerate(made.rows)
        ]
        return tables.Table(named, rows)

    whole = [pair for pair in pairs if pair.labels.dimension is None]
    parts = [pair for pair in pairs if pair.labels.dimension is not None]
    return table(whole or parts), table(parts) if whole and parts else None


def _charts(comparison: "Comparison") -> list[Chart]:
    """Both sides' curves beside their difference: for what changed, and then for the usual measures."""
    from worldgauge.report.figures import drawing, style
    from worldgauge.report.figures.scales import Scale, finite
    from worldgauge.studies.plotting import steady

    curves = {
        (labels.name, labels.split, labels.task, labels.condition): pair
        for pair in comparison._pairs
        if (labels := pair.labels).dimension is None and len(labels.steps) > 1
    }
    tasks = [None] if len(comparison._tasks) == 1 else [task.name for task in comparison._tasks]
    usual = [(name, None, task, None) for name in _DRAWN for task in tasks]
    worse = [
        (c.measure, c.split, c.task, c.condition) for c in comparison._headlines if c.standing == "worse"
    ]
    wanted = [key for key in dict.fromkeys([*usual[: len(tasks)], *worse[:2], *usual]) if key in curves]
    charts = []
    with style.styled():
        for position, key in enumerate(wanted[:MOST_CHARTS]):
            pair, title = curves[key], " · ".join(filter(None, key))
            names = [f"{side}: {name}" for side, name in zip("ab", comparison.names, strict=True)]
            values, lows, highs = np.hstack([(side.value, side.low, side.high) for side in pair.sides])
            both = drawing.curves(
                dict(zip(names, pair.sides, strict=True)), key[0], scale=steady(values, [lows, highs])
            )
            ends = finite([0, *pair.difference.value, *pair.difference.low, *pair.difference.high])
            room = np.ptp(ends) / 20 or 1
            scale = Scale(ends.min() - room, ends.max() + room)
            difference = drawing.curves({"b − a": pair.difference}, "Difference", marks=[0], scale=scale)
            charts += [
                Chart(f"curves/{position}", title, "", both),
                Chart(f"difference/{position}", f"{title}: b − a", "", difference),
            ]
    return charts
