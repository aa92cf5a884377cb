"""Writing a file so that a crash leaves the old content or the new, never half."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block has finished without an error.

    Without `overwrite`, a file that is there by then stays, and FileExistsError is raised.
    """
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            path.touch(exist_ok=False)  # of several writers, only one can create it
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
