"""Replacing several files of a folder as one, whenever the writer fails or is killed.

The new files are written to a hidden folder. Renaming that folder is the moment at which they
count. They are then moved into place one by one, and until that is done readers look in both.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
STAGING = ".staging"
INCOMING = ".incoming"
SUFFIX = ".new"  # keeps a search for finished runs out of those two folders


@contextmanager
def replacing(
    folder: Path, marker: str, obsolete: Collection[str] = ()
) -> Iterator[Callable[[str], Path]]:
    """Yield a function from a file's name to the path at which to write it.

    The file `marker` is absent while the others are moved, so its presence means a whole set.
    """
    staging = folder / STAGING
    _move_into_place(folder, marker)  # what a killed writer left
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield lambda name: staging / (name + SUFFIX)
        os.replace(staging, folder / INCOMING)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _move_into_place(folder, marker, obsolete)


def _move_into_place(folder: Path, marker: str, obsolete: Collection[str] = ()) -> None:
    incoming = folder / INCOMING
    if (incoming / (marker + SUFFIX)).exists():
        for name in (marker, *obsolete):
            (folder / name).unlink(missing_ok=True)
        for path in sorted(incoming.iterdir(), key=lambda path: path.stem == marker):
            os.replace(path, folder / path.stem)
    shutil.rmtree(incoming, ignore_errors=True)


def current(folder: Path, name: str) -> Path:
    """Where the newest whole set has this file."""
    waiting = folder / INCOMING / (name + SUFFIX)
    return waiting if waiting.exists() else folder / name


def read_unmixed(folder: Path, marker: str, read: Callable[[], T]) -> T:
    """Call `read`, again if a writer replaced the files meanwhile."""

    def version() -> tuple[int, int]:
        status = current(folder, marker).stat()
        return status.st_ino, status.st_mtime_ns

    while True:
        before = version()
        try:
            found = read()
            if version() == before:
                return found
        except FileNotFoundError:
            if version() == before:
                raise
