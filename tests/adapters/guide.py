"""The guide quotes the files in examples/recipes. `python -m tests.adapters.guide` copies them in."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/bring-your-own-model.md"
QUOTE = re.compile(
    r"(<!-- (examples/recipes/\w+\.py) -->\n```python\n).*?(?=^```$)", re.DOTALL | re.MULTILINE
)


def refreshed(page):
    return QUOTE.sub(lambda quote: quote[1] + (ROOT / quote[2]).read_text("utf-8"), page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text("utf-8")), "utf-8")
