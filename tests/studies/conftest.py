import sys

import pytest

from worldgauge.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run `worldgauge` in an empty folder, for its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["worldgauge", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run
