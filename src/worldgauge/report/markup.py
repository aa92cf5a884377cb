"""What all our pages share: the templates, and showing a page inside a notebook.

A page's template extends base.html, and imports its tables and figures from macros.html.
"""

import html
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

import worldgauge
from worldgauge.report import wording
from worldgauge.report.figures import Chart
from worldgauge.report.figures.style import styled
from worldgauge.report.figures.svg import to_svg


def render(template: str, **context: Any) -> str:
    with styled():
        return _environment().get_template(template).render(**context)


def framed(page: str, title: str) -> str:
    """A page in a frame, which keeps its style and the notebook's apart."""
    # Without this base, a link to a section would load the notebook's own address into the frame.
    page = page.replace("<head>", '<head><base href="about:srcdoc">', 1)
    size = "width:100%;height:760px;resize:vertical;border:1px solid #d9dde3;background:#fff"
    label, source = html.escape(wording.printable(title)), html.escape(page)
    # Inside a div, because IPython warns of output that starts with an iframe.
    return f'<div><iframe title="{label}" sandbox style="{size}" srcdoc="{source}"></iframe></div>'


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("worldgauge.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else wording.printable(value),
    )
    environment.filters |= {"svg": _svg, "parts": wording.value_and_interval, "counted": wording.counted}
    environment.globals["version"] = worldgauge.__version__
    return environment


def _svg(chart: Chart) -> Markup:
    return Markup(to_svg(chart.figure, chart.name))
