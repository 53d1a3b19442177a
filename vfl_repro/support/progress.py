"""Progress of long work: a bar on a terminal, a plain line now and then elsewhere."""

import math
import multiprocessing
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

SECONDS_BETWEEN_LINES = 10.0
WORKER = "vfl-repro worker"  # the name of a process that shows no progress

_deadline = ContextVar("deadline", default=math.inf)


class OutOfTimeError(Exception):
    """The moment given to `until` has passed."""


@contextmanager
def until(moment: float) -> Iterator[None]:
    """Stop any work that reports its progress once `time.monotonic()` has passed `moment`."""
    token = _deadline.set(moment)
    try:
        check_time()
        yield
    finally:
        _deadline.reset(token)


def check_time() -> None:
    if time.monotonic() > _deadline.get():
        raise OutOfTimeError


class Advance(Protocol):
    def __call__(self, steps: int = 1, /) -> None: ...


@contextmanager
def progress(description: str, total: int) -> Iterator[Advance]:
    """Yield a function to call with the number of steps just done."""
    if multiprocessing.current_process().name == WORKER:  # several would draw over one another
        yield lambda steps=1: check_time()
        return
    if not sys.stderr.isatty():
        yield _Lines(description, total)
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(escape(description), total=total)

        def advance(steps: int = 1, /) -> None:
            check_time()
            bar.advance(task, steps)

        yield advance


class _Lines:
    """Progress for a log file."""

    def __init__(self, description: str, total: int) -> None:
        self.description = description
        self.total = total
        self.done = 0
        self.started = self.printed = time.monotonic()

    def __call__(self, steps: int = 1, /) -> None:
        check_time()
        self.done += steps
        now = time.monotonic()
        if now - self.printed >= SECONDS_BETWEEN_LINES:
            self.printed = now
            line = f"{self.description}: {self.done:,}/{self.total:,} ({now - self.started:.0f} s)"
            print(line, file=sys.stderr, flush=True)
