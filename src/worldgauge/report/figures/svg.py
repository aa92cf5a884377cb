"""A figure as an element of a page."""

import io
import re
import warnings

from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from worldgauge.report.figures.style import styled

_PAGE_WIDE = re.compile(r"<style.*?</style>|(?<=<g) id=\"[^\"]*\"", re.DOTALL)
"""A style sheet and the groups' names, which would reach the whole page. In text, a < is escaped."""


def to_svg(figure: Figure, name: str) -> str:
    """Text stays text. `name` keeps its clip paths apart from those of the page's other figures."""
    written = io.StringIO()
    with styled(**{"svg.hashsalt": name}), warnings.catch_warnings():
        # The browser draws the text, in fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        FigureCanvasSVG(figure).print_svg(
            written, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    text = written.getvalue()
    return re.sub(r"\s*\n\s*", " ", _PAGE_WIDE.sub("", text[text.index("<svg") :]))
