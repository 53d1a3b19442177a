"""An audit's work, step by step: within a time budget, and kept so that a stopped one resumes."""

import json
import math
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from vfl_repro.errors import UserError
from vfl_repro.records.record import package_versions, plain
from vfl_repro.support import cache, processes
from vfl_repro.support.identity import code_identity
from vfl_repro.support.progress import OutOfTimeError, until

OUT_OF_TIME = "The time budget ran out."
# The steps that workers took, by their keys. Each has its `json`, or the text of a `refusal`.
Done = dict[str, dict[str, str]]


class _CannotHandBack(Exception):
    """A worker has come to a step without a key, which the audit must take itself."""


class Steps:
    """Keeps each finished step of an audit, and its time.

    Args:
        minutes: The budget.
        started: From when that counts, as a reading of `time.monotonic`.
        subfolder: Of the cache, for an audit whose work must not outlast its verdict.

    Attributes:
        behaviour: What a probe of the user's model found, or None if the probe failed.
        workers: How many jobs run side by side. None where the process must not be copied: jobs
            then run one by one, on all of torch's threads.
    """

    def __init__(
        self, minutes: float | None, started: float | None = None, subfolder: str = ""
    ) -> None:
        self.started = time.monotonic() if started is None else started
        self.deadline = math.inf if minutes is None else self.started + 60 * minutes
        self.subfolder = subfolder
        self.behaviour: str | None = ""
        self.resumable = True
        self.workers: int | None = None
        self.log: list[str] = []
        self._done: Done = {}
        self._is_ahead = False
        # Another release of a library may round differently, and a resumed audit must not.
        self._versions = package_versions(), code_identity([f"{__package__}.run"])

    def announce(self, task: str) -> None:
        self.log.append(task)
        self.say(task)

    def say(self, text: str) -> None:
        """On one line, after the time so far."""
        minutes, seconds = divmod(round(time.monotonic() - self.started), 60)
        line = "".join(letter if letter.isprintable() else " " for letter in text)
        print(f"[{minutes}:{seconds:02}] {line}", file=sys.stderr, flush=True)

    def key(self, identity: str | None, *parts: object) -> str | None:
        if identity is None or self.behaviour is None:
            self.resumable = False
            return None
        return cache.digest(identity, self.behaviour, self._versions, *parts)

    def kept(self, key: str | None, work: Callable[[], Any]) -> Any:
        """What `work` returns, as JSON has it. Work that the deadline stops leaves nothing."""
        if key in self._done:
            step = self._done[key]
        elif not self._is_ahead:
            return json.loads(self._stored(key, work))
        elif key is None:
            raise _CannotHandBack
        else:
            try:
                step = {"json": self._stored(key, work)}
            except UserError as error:  # which the audit would take as long again to find
                step = {"refusal": str(error)}
            self._done[key] = step
        if "refusal" in step:
            raise UserError(step["refusal"])
        return json.loads(step["json"])

    def _stored(self, key: str | None, work: Callable[[], Any]) -> str:
        def build() -> cache.Arrays:
            with until(self.deadline), self.alike():
                return {"json": np.frombuffer(json.dumps(plain(work())).encode(), np.uint8)}

        with cache.within(self.subfolder):
            return cache.cached_arrays("audits", key, build)["json"].tobytes().decode()

    def alike(self) -> AbstractContextManager[None]:
        """Meanwhile, no result depends on whether this process or a worker computes it."""
        return processes.alike() if self.workers else nullcontext()

    def ahead(self, work: Callable[[], None]) -> Done:
        """In a worker: the steps that `work` takes, as far as they can be handed back."""
        if not processes.is_worker():  # the audit is about to do that work anyway
            return {}
        known = set(self._done)
        self._is_ahead = True
        with suppress(OutOfTimeError, _CannotHandBack):
            work()
        return {key: step for key, step in self._done.items() if key not in known}

    def take_over(self, done: Done) -> None:
        self._done |= done

    def side_by_side(self, jobs: Sequence[Callable[[], Any]]) -> Iterator[Any]:
        """What each job returns, as JSON has it: in the jobs' order, each as soon as it is ready.

        A job may run in a copy of this process, so only its result and what it writes to the cache
        are sure to last. Its error is raised in its turn, and stops the other jobs.
        """
        wrapped = [partial(self._as_job, job) for job in jobs]
        if self.workers is None:
            replies = (json.loads(json.dumps(job())) for job in wrapped)
        else:
            replies = processes.side_by_side(wrapped, self.workers)
        with closing(replies):
            for reply in replies:
                self.resumable &= reply["resumable"]
                yield reply["result"]

    def _as_job(self, work: Callable[[], Any]) -> dict[str, Any]:
        with until(self.deadline), cache.within(self.subfolder):
            return {"result": plain(work()), "resumable": self.resumable}

    def forget(self) -> None:
        """Delete all that was kept in the `subfolder`, if there is one, and keep no more."""
        if self.subfolder:
            shutil.rmtree(cache.home() / self.subfolder, ignore_errors=True)
            self.behaviour = None
            self.resumable = False
