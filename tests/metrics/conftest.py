import pytest

from tests.metrics.paths import Path
from worldgauge.metrics import driver


@pytest.fixture
def large(monkeypatch):
    """Treat every call as a large one, cut into many small blocks."""
    monkeypatch.setattr(driver, "LARGE", 0)
    monkeypatch.setattr(driver, "BLOCK_BYTES", 512)


@pytest.fixture(
    params=[(way, dtype) for way in ("small", "large", "autograd") for dtype in ("float32", "float64")],
    ids="-".join,
)
def path(request):
    """Each way that a score is computed, in each precision."""
    way, dtype = request.param
    if way == "large":
        request.getfixturevalue("large")
    return Path(way, dtype)
