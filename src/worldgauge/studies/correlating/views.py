"""The correlations of measures with return, in the terminal and on a page."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from rich.text import Text

from worldgauge.report.figures import Chart
from worldgauge.report.terminal import Screen
from worldgauge.report.wording import by_reason, counted, listed, shortened, shown
from worldgauge.studies.showing import columns, opening, remarks

if TYPE_CHECKING:
    from worldgauge.studies.correlating.correlation import Correlations, Predictor

MOST_LINES, MOST_SCATTERS = 25, 6


def conclusion(result: "Correlations") -> tuple[str, str]:
    total = counted(len(result.predictors), "measure")
    predicting, misleading = (
        [each.measure for each in result.predictors if each.standing == word]
        for word in ("predicts", "misleads")
    )
    detail = f"Of {total} tried, a better value goes with more return in {listed(predicting, 6)}."
    if not predicting:
        detail = f"Of {total} tried, none has an interval wholly on its good side of zero. Some may still predict it."
    if misleading:
        detail += f" A better value goes with less return in {listed(misleading, 6)}: is higher better there?"
    if not predicting:
        return "No measure is shown to predict return", detail
    return f"{counted(len(predicting), 'measure')} predict{'s' * (len(predicting) == 1)} return", detail


def scope(result: "Correlations") -> list[str]:
    found = result._found
    phrases = [counted(len(found.labels), "checkpoint")]
    phrases += [counted(int(found.runs.max()) + 1, "training run")] * bool(found.runs.any())
    phrases += [counted(int(found.episodes.sum()), "episode")] * bool(found.episodes.max() > 1)
    return phrases + [f"return smoothed over {result.smooth} checkpoints"] * (result.smooth > 1)


def notes(result: "Correlations") -> list[str]:
    noise = (
        "There is one return for each checkpoint, so their noise is unknown. The intervals are for the returns as "
        "given, and regret has none. Give a row for each episode to allow for it."
        if np.isnan(result.noise)
        else f"Episode noise is {result.noise:.0%} of the variance between the checkpoints' mean returns."
    )
    return [noise, *result.notes]


def choice(each: "Predictor") -> str:
    return {"lower": "lowest", "higher": "highest"}.get(str(each.better), f"nearest {each.better}")


def lines(result: "Correlations", screen: Screen) -> Iterator[Text]:
    yield from opening(screen, "Which measure predicts control?", scope(result), conclusion(result))
    rows = [
        [
            shortened(each.measure, 30),
            "{:+.3f} [{:+.2f}, {:+.2f}]".format(*each.correlation[:3]),
            *[f"{each.unsmoothed:+.3f}"] * (result.smooth > 1),
            f"{shortened(each.picks, 20)} ({choice(each)})",
            shown(each.regret),
        ]
        for each in result.predictors[:MOST_LINES]
    ]
    heads = ["measure", "Spearman [interval]", *["raw"] * (result.smooth > 1), "picks", "regret"]
    rows += [[*[""] * (len(heads) - 2), name, shown(regret)] for name, regret in result.references.items()]
    yield from columns(screen, heads, rows)
    entries = [("note", note) for note in notes(result)]
    if (more := len(result.predictors) - MOST_LINES) > 0:
        entries.append(("note", f"The page has {counted(more, 'weaker measure')}."))
    entries += [("left out", f"{names}: {reason}") for names, reason in by_reason(result.left_out.items())]
    yield from remarks(screen, entries)


def page(result: "Correlations") -> str:
    from worldgauge.report.markup import render

    return render(
        "correlations.html",
        result=result,
        conclusion=conclusion(result),
        scope=scope(result),
        notes=notes(result),
        rows=[(each, choice(each)) for each in result.predictors],
        charts=_charts(result),
        left_out=by_reason(result.left_out.items()),
    )


def _charts(result: "Correlations") -> list[Chart]:
    from worldgauge.report.figures import drawing, style
    from worldgauge.report.figures.scales import Scale

    found, strongest = result._found, result.predictors[: drawing.MOST_ROWS]
    with style.styled():
        correlations = drawing.rows(
            [each.measure for each in strongest],
            {"model": [each.correlation for each in strongest]},
            "Spearman's ρ with return",
            marks=[0],
            scale=Scale(-1, 1),
        )
        axes = style.panel("Checkpoint, in order", "Return", height=float(correlations.get_size_inches()[1]))
        at = np.arange(1, len(found.returns) + 1)
        axes.vlines(
            at, *(found.returns + sign * np.sqrt(result._noise) for sign in (-1, 1)), color=style.RULE
        )
        axes.plot(at, found.returns, "o", color=style.QUIET, markersize=2.5, label="mean")
        if result.smooth > 1:
            axes.plot(at, result._returns, color=style.BLUE, label="smoothed")
        style.tick_plainly(axes.xaxis, whole=True)
        charts = [
            Chart("correlations", "Rank correlation with return", "The strongest first.", correlations),
            Chart(
                "returns",
                "Real return",
                "Bars are one standard error, where it is known.",
                style.finish(axes),
            ),
        ]
        for position, each in enumerate(result.predictors[:MOST_SCATTERS]):
            axes = style.panel(shortened(each.measure, 36), "Return", span="third", height=2.4)
            values = np.where(np.isinf(values := result._values[each.measure]), np.nan, values)
            axes.scatter(values, result._returns, s=9, c=at, cmap="Blues", vmin=-len(at) / 2)
            axes.xaxis.get_major_locator().set_params(nbins=4)  # type: ignore[call-arg]
            caption = f"ρ = {each.correlation.value:.2f}. Later checkpoints are darker."
            charts.append(Chart(f"scatter/{position}", each.measure, caption, style.finish(axes), "third"))
    return charts
