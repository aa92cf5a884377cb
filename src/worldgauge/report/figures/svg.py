"""A figure as an element of a page."""

import html
import io
import re
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from worldgauge.report.figures import style

_PAGE_WIDE = re.compile(r"<style.*?</style>|(?<=<g) id=\"[^\"]*\"", re.DOTALL)
"""A style sheet and the groups' names, which would reach the whole page. In text, a < is escaped."""
_POINTS = 72
_GAP = 3.5
"""Points between a tick and its label."""


def to_svg(figure: Figure, name: str) -> str:
    """Call it inside `style.styled`. Text stays text, and the figure is used up.

    `name` keeps its clip paths apart from those of the page's other figures.
    """
    matplotlib.rcParams["svg.hashsalt"] = name
    figure.set_dpi(_POINTS)
    figure.patch.set_visible(False)
    ticks = ""
    for axes in figure.axes:
        if axes.axison:
            ticks += _ticks(axes, "x") + _ticks(axes, "y")
            figure.texts += [axes.xaxis.label, axes.yaxis.label]
            for part in (axes.xaxis, axes.yaxis, axes.patch):
                part.set_visible(False)
    written = io.StringIO()
    with warnings.catch_warnings():
        # The browser draws the text, in fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        FigureCanvasSVG(figure).print_svg(
            written, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    text = written.getvalue()
    drawn = re.sub(r"\s*\n\s*", " ", _PAGE_WIDE.sub("", text[text.index("<svg") :]))
    return drawn.replace(">", f">{ticks}", 1)


def _ticks(axes: Axes, along: str) -> str:
    """The ticks, labels and grid of one axis. matplotlib's five artists for each tick would be half a page's time."""
    axis, tall = getattr(axes, f"{along}axis"), axes.figure.bbox.height
    values = np.asarray(axis.get_majorticklocs(), float)
    labels = axis.get_major_formatter().format_ticks(values)
    first, last = axis.get_transform().transform(axis.get_view_interval())
    shares = (axis.get_transform().transform(values) - first) / (last - first)
    box, rules, marks, texts = axes.bbox, "", "", ""
    for share, label in zip(shares, labels, strict=True):
        if not -1e-10 <= share <= 1 + 1e-10:
            continue
        if along == "x":
            x, y = box.x0 + share * box.width, tall - box.y0
            rules += f"M{x:.2f} {y:.2f}v{-box.height:.2f}"
            marks += f"M{x:.2f} {y:.2f}v{style.TICK}"
            y += style.TICK + _GAP + 0.76 * style.FONT
        else:
            x, y = box.x0, tall - box.y0 - share * box.height
            rules += f"M{x:.2f} {y:.2f}h{box.width:.2f}"
            x, y = x - _GAP, y + 0.38 * style.FONT
        texts += f'<text x="{x:.2f}" y="{y:.2f}">{html.escape(label)}</text>'
    grid = rules if axis.get_tick_params()["gridOn"] else ""
    return (
        f'<path d="{grid}" stroke="{style.RULE}" stroke-width="{style.THIN}"/>'
        f'<path d="{marks}" stroke="{style.QUIET}" stroke-width="0.8"/>'
        f'<g font-size="{style.FONT}" fill="{style.QUIET}" text-anchor="{"middle" if along == "x" else "end"}">{texts}</g>'
    )
