"""Finished work, kept in a run's folder until its report is saved."""

import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from worldgauge.errors import DataError, WorldgaugeError
from worldgauge.report.report import Report
from worldgauge.report.storage import JSON, PAGE, TABLE, UNFINISHED, require_free, write_report
from worldgauge.running import packing
from worldgauge.running.identity import Identity
from worldgauge.running.locks import holding

_IDENTITY = "identity"


class Journal:
    """Remembers nothing. It stands in where a run has no folder."""

    def recall(self, name: str) -> Any:
        """What was noted under this name by an earlier try at the same run, or None."""
        return None

    def note(self, name: str, content: Any) -> None:
        pass


class FolderJournal(Journal):
    def __init__(self, folder: Path) -> None:
        self.folder, self._work = folder, folder / UNFINISHED
        self.finished = False

    def recall(self, name: str) -> Any:
        file = self._work / f"{name}.npz"
        try:
            return packing.read(file) if file.exists() else None
        except (ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
            raise DataError(
                f"{file} is damaged ({error}). Remove {self._work} to start the run again."
            ) from None

    def note(self, name: str, content: Any) -> None:
        with self._writing():
            packing.write(self._work / f"{name}.npz", content)

    def earlier_batch(self) -> int | None:
        """What the work that is here was done with."""
        earlier = self.recall(_IDENTITY) if self.holds_work() else None
        return earlier and earlier["batch"]

    def begin(self, identity: Identity) -> None:
        """Carry on from the work that is here, if it is this run's."""
        if not self.holds_work():
            self.note(_IDENTITY, vars(identity))
            return
        earlier = self.recall(_IDENTITY)
        if difference := identity.difference(Identity(**earlier)) if earlier else "its record is missing":
            raise WorldgaugeError(
                f"{self.folder} holds part of another run: {difference}. Choose another folder, call again as "
                f"before to finish that run, or remove {self._work} to give it up."
            )

    def holds_work(self) -> bool:
        return any(file.stem != _IDENTITY for file in self._work.glob("*.npz"))

    def finish(self, report: Report) -> None:
        with self._writing():
            write_report(report, self.folder)
        self.finished = not report.run["failed"]  # the same call then tries only the failed checks again

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"{self.folder} cannot be written: {error.strerror}. The finished work is kept. Make room, and the "
                "same call carries on.",
            ) from error


def _is_ours(file: Path) -> bool:
    return (
        file.name == "lock" or file.suffix in (".npz", ".tmp") or file.name.startswith((".nfs", ".DS_Store"))
    )


@contextmanager
def open_journal(folder: Path) -> Iterator[FolderJournal]:
    """Hold the folder against other runs."""
    work = folder / UNFINISHED
    if not work.is_dir() or not all(map(_is_ours, work.iterdir())):  # it is removed at the end
        require_free(folder)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    held = ExitStack()
    held.enter_context(holding(folder, f"{UNFINISHED}/lock"))
    journal = FolderJournal(folder)
    try:
        if (folder / JSON).exists() and not journal.holds_work():  # another run finished just now
            require_free(folder)
        for name in (JSON, PAGE, TABLE):  # what a kill left half written
            for draft in folder.glob(f".{name}.*.tmp"):
                draft.unlink()
        yield journal
    finally:
        held.close()
        if journal.finished or not journal.holds_work():
            for file in work.glob("*.npz"):  # the identity goes last, since the rest is of no use without it
                if file.stem != _IDENTITY:
                    file.unlink()
            shutil.rmtree(work, ignore_errors=True)
            for path in made:
                if not any(path.iterdir()):
                    path.rmdir()
