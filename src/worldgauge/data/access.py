"""What every reader needs: errors that name the file, optional libraries, and a limit on memory."""

import importlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from worldgauge.errors import DataError, WorldgaugeError


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn whatever goes wrong in the block into a `DataError` that starts with the file's name."""
    try:
        yield
    except WorldgaugeError as error:
        if str(error).startswith(str(path)):
            raise
        raise DataError(f"{path}: {error}") from error.__cause__
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"{error.filename or path}: {error.strerror or error}. Check the path.") from error
    except Exception as error:  # each library fails in its own way on damaged input
        raise DataError(
            f"{path}: It is cut off or damaged ({type(error).__name__}: {error}). Copy or write it again."
        ) from error


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise DataError(f"Reading {purpose} needs {package}. Install it: pip install {package}") from error


def refuse_past_memory(size: int, what: str) -> None:
    """Refuse `size` bytes where this machine could not hold them, before any are taken."""
    if size < 1 << 28:
        return
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 1 << 40
    if size > memory:
        raise DataError(
            f"{what} would take {size / 1e9:,.1f} GB, and this machine has {memory / 1e9:,.1f} GB. "
            "Load fewer episodes with select=, or fewer fields with obs=."
        )


def natural_order(name: object) -> list[str | int]:
    """A sort key under which demo_2 comes before demo_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def listing(folder: Path) -> list[Path]:
    """A folder's entries in natural order, without the hidden ones that operating systems leave."""
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return sorted(entries, key=lambda entry: natural_order(entry.name))


def some(names: Iterable[object], limit: int = 20) -> str:
    """The first few of `names`, for a message."""
    every = [str(name)[:60] for name in names]
    more = f" and {len(every) - limit} more" if len(every) > limit else ""
    return ", ".join(map(repr, every[:limit])) + more if every else "nothing"
