"""Progress bars while an evaluation runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[str, int, int], None]
"""Takes a label, the work done under it, and the work in all."""


@contextmanager
def progress_bars(shown: bool | None) -> Iterator[Progress]:
    """Bars on standard error that vanish at the end. With None, only where that is a terminal."""
    if not (sys.stderr.isatty() if shown is None else shown):
        yield lambda label, done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def advance(label: str, done: int, total: int) -> None:
            if label not in tasks:
                tasks[label] = bars.add_task(label)
            bars.update(tasks[label], completed=done, total=total)

        yield advance
