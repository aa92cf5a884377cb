"""The best, the median and the worst rollout against the truth."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure

from worldgauge.report.figures import Chart, drawing, style
from worldgauge.report.figures.scales import finite
from worldgauge.report.wording import number, shortened

LANE = 0.6
"""Inches for each dimension."""
_DRAWN = 0.7
"""The share of a lane that its curves take. Its name takes the rest."""


def charts(examples: list[dict[str, Any]]) -> Iterator[Chart]:
    for example in examples:
        if example["dimensions"]:
            band = " The band is two predicted deviations each way." * bool(finite(example["std"]).any())
            figure = _lanes(example, [each["truth"] for each in examples])
            yield Chart(f"horizon/{example['rank']}", *_words(example, band), figure, "third")
    for example in examples:
        if frames := example["frames"]:
            strips = {key: [frame[key] for frame in frames] for key in ("truth", "prediction", "difference")}
            columns = [f"step {frame['step']}" if frame["step"] else "last seen" for frame in frames]
            figure = drawing.film_strip(strips, columns)
            yield Chart(f"horizon/{example['rank']}_frames", *_words(example), figure, "full")


def _words(example: dict[str, Any], more: str = "") -> tuple[str, str]:
    error = f"normalised RMSE {number(example['nrmse'])}" if np.isfinite(example["nrmse"]) else "not finite"
    place = f"Episode {example['episode']}, from time {example['start']}"
    return f"{example['rank'].capitalize()} rollout", f"{place}: {error}.{more}"


def _lanes(example: dict[str, Any], truths: list[Any]) -> Figure:
    """A lane for each dimension, all on one pair of axes: a pair for each would take eight times as long."""
    names, x = example["dimensions"], np.array(example["steps"], dtype=float)
    lane = LANE if len(names) > 3 else 1.5 * LANE
    axes = style.panel("Steps ahead", span="third", height=0.76 + lane * len(names), left=0.52)
    axes.set(xlim=(0, x[-1]), ylim=(-0.08, len(names)), yticks=[])
    axes.spines["left"].set_visible(False)
    style.tick_plainly(axes.xaxis, whole=True)
    lines: dict[str, list[np.ndarray]] = {"truth": [], "model": []}
    bands, rules, across = [], [], axes.get_yaxis_transform()
    for index, name in enumerate(names):
        truth, mean, std = (np.array(example[key][index], dtype=float) for key in ("truth", "mean", "std"))
        low, high = _limits(truth, mean, std, np.concatenate([each[index] for each in truths]))
        floor = len(names) - 1 - index
        with np.errstate(all="ignore"):
            raw = (np.array([truth, mean, mean - 2 * std, mean + 2 * std]) - low) / (high - low)
        y, lost = floor + _DRAWN * raw.clip(0, 1), ~((raw[1] >= 0) & (raw[1] <= 1))
        if lost.any():
            # The curve is drawn up to where it leaves its lane, and not along the lane's edge.
            y[1, lost & np.roll(lost, 1)] = np.nan
            at = lost.argmax()
            marker = "x" if not np.isfinite(mean[at]) else "^" if raw[1, at] > 1 else "v"
            axes.plot(
                x[at], np.nan_to_num(y[1, at], nan=floor + _DRAWN), marker, color=style.RED, clip_on=False
            )
        lines["truth"].append(np.column_stack([x, y[0]]))
        lines["model"].append(np.column_stack([x, y[1]]))
        if finite(std).any():
            edges = np.column_stack([x, y[2], y[3]])[np.isfinite(y[2:]).all(0)]
            bands.append(np.vstack([edges[:, :2], edges[::-1, ::2]]))
        axes.text(0, floor + _DRAWN + 0.05, shortened(name, 34), transform=across, size=8)
        for level, value, align in ((floor, low, "baseline"), (floor + _DRAWN, high, "top")):
            rules.append([(0, level), (x[-1], level)])
            label = style.tick_label(value)
            axes.text(-0.02, level, label, transform=across, ha="right", va=align, size=7, color=style.QUIET)
    axes.add_collection(LineCollection(rules, colors=style.RULE, linewidths=0.7, zorder=0))
    axes.add_collection(PolyCollection(bands, facecolors=style.BLUE, alpha=0.16, linewidths=0))
    for subject, look in (
        ("truth", {"color": style.INK, "linewidth": 1}),
        ("model", {"color": style.RAMP[1], "linewidth": 1.6, "linestyle": (0, (3, 1))}),
    ):
        joined = np.vstack([np.vstack([line, [np.nan, np.nan]]) for line in lines[subject]])
        axes.plot(*joined.T, label=subject, **look)
    return style.finish(axes)


def _limits(
    truth: np.ndarray, mean: np.ndarray, std: np.ndarray, all_truths: np.ndarray
) -> tuple[float, float]:
    """Round limits that hold the truth of all the examples, and the forecast while it stays near."""
    seen = finite(np.append(all_truths, truth))
    low, high = seen.min(), seen.max()
    span = (high - low) or abs(high) or 1
    mean, std = np.nan_to_num(mean, nan=low).clip(-1e100, 1e100), np.nan_to_num(std).clip(0, 1e100)
    low = max(min(low, (mean - 2 * std).min()), low - span)
    high = min(max(high, (mean + 2 * std).max()), high + span)
    unit = 10 ** np.floor(np.log10(max(high - low, span) / 2))
    low, high = np.floor(low / unit) * unit, np.ceil(high / unit) * unit
    return (low, high) if high > low else (low - unit, high + unit)
