import sys

import pytest

from worldgauge.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in a folder of its own, and gives the exit code, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["worldgauge", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run
