"""The files and environment variables that a user's code reads, for parts that have no probe."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any

from vfl_repro.support.cache import digest
from vfl_repro.support.identity import Unidentifiable, content_of, is_ours, library_version

FILE = "the file "
VARIABLE = "the environment variable "
# What libraries read about themselves and the machine.
NOT_INPUTS = (sys.prefix + os.sep, sys.base_prefix + "/lib/", "/proc/", "/sys/", "/dev/")

_reads: ContextVar[set[str] | None] = ContextVar("reads", default=None)


@contextmanager
def watching(reads: set[str]) -> Iterator[None]:
    """Meanwhile, add to `reads` the name of each thing that a user's code reads."""
    _watch_files()
    variables: Any = type(os.environ)  # Python has no audit event for reading one
    look_up = variables.__getitem__

    def noted(environment: Any, name: str) -> str:
        if isinstance(name, str) and _is_users(sys._getframe(1), _is_standard):
            reads.add(VARIABLE + name)
        return look_up(environment, name)

    token = _reads.set(reads)
    variables.__getitem__ = noted
    try:
        yield
    finally:
        variables.__getitem__ = look_up
        _reads.reset(token)


def names() -> list[str]:
    """Of the things that were read."""
    return sorted(_reads.get() or ())


def add(read: Iterable[str]) -> None:
    """Note the `names` that another process found."""
    if (reads := _reads.get()) is not None:
        reads.update(read)


def so_far() -> dict[str, str | None]:
    """A hash of each thing that was read, or None for a file that cannot be hashed."""
    return _hashes(names())


def changed(stored: Mapping[str, str | None]) -> list[str]:
    """Those of an earlier `so_far` that may now be different."""
    return [name for name, now in _hashes(stored).items() if now is None or now != stored[name]]


def _hashes(names: Iterable[str]) -> dict[str, str | None]:
    hashes: dict[str, str | None] = {}
    for name in sorted(names):
        if name.startswith(VARIABLE):
            hashes[name] = digest(os.environ.get(name.removeprefix(VARIABLE)))
            continue
        try:
            hashes[name] = digest(content_of(name.removeprefix(FILE)))
        except Unidentifiable:
            hashes[name] = None
    return hashes


@cache  # a hook cannot be removed, so there is only ever one
def _watch_files() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir") or (reads := _reads.get()) is None:
            return
        only_writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)
        if only_writes or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        path = os.fsdecode(arguments[0])
        if not path.startswith(NOT_INPUTS) and _is_users(sys._getframe(1), library_version):
            reads.add(FILE + path)

    sys.addaudithook(on_event)


def _is_standard(package: str) -> bool:
    return package in sys.stdlib_module_names


def _is_users(frame: FrameType | None, passes_on: Callable[[str], object]) -> bool:
    """Whether a user's code asks, directly or through packages that only pass the request on."""
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if is_ours(package) or "importlib" in package:
            return False
        if not passes_on(package):
            return library_version(package) is None
        frame = frame.f_back
    return False
