import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    """The folder of third-party models and data, which the project does not ship."""
    folder = os.environ.get("WORLDGAUGE_TEST_DATA")
    if not folder:
        pytest.skip("WORLDGAUGE_TEST_DATA is unset, so the third-party models and data are not at hand")
    return Path(folder)
