import re
from pathlib import Path

import pytest

import worldgauge as wg

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("module", "page"), [(wg.metrics, "metrics.md"), (wg.stats, "statistics.md")])
def test_every_export_is_documented(module, page):
    text = (DOCS / page).read_text()
    for name in module.__all__:
        assert getattr(module, name).__doc__
        assert re.search(rf"\b{name}\b", text), name


@pytest.mark.parametrize("page", ["metrics.md", "distributions.md", "statistics.md"])
def test_the_examples_run(page):
    pytest.importorskip("torch")
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
