"""What one command costs in a process of its own. Linux only."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# Peak memory is read from the count that starts anew with the program. That of `getrusage` includes the parent's.
COMMAND = """
import atexit
atexit.register(lambda: print(next(l for l in open("/proc/self/status") if l.startswith("VmHWM")).split()[1]))
from worldgauge.cli import main
main()
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    inside: float | None
    """The seconds in the model and the simulator, where they come from subjects.py."""


def run_command(*arguments):
    with tempfile.TemporaryDirectory() as scratch:
        inside = Path(scratch) / "seconds"
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", COMMAND, *map(str, arguments)],
            env=os.environ | {"SECONDS_FILE": str(inside)},
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - started
        if done.returncode:
            raise SystemExit(f"{arguments} failed: {done.stderr}")
        peak = int(done.stdout.split()[-1]) * 1024 / 1e6
        return Cost(seconds, peak, float(inside.read_text()) if inside.exists() else None)
