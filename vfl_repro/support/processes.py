"""Runs independent jobs side by side, each in a forked copy of this process.

A job may close over anything, such as a user's model, since only its result travels, as JSON.
"""

import gc
import json
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from vfl_repro.errors import UserError
from vfl_repro.support import reads
from vfl_repro.support.probes import seeded_globals
from vfl_repro.support.progress import WORKER, OutOfTimeError
from vfl_repro.support.runtime import seeded, threads
from vfl_repro.support.tuning import keep_freed_memory

# It returns what `json.dumps` takes.
Job = Callable[[], Any]
# A worker's `result` or `error`, with its `reads`. It is empty if the worker gave neither.
Reply = dict[str, Any]

PASSED_BACK = {kind.__name__: kind for kind in (UserError, OutOfTimeError)}

log = logging.getLogger(__name__)


def usable_cores() -> int:
    """Of this job: `threads`, a parallel sweep and a container's quota each lower it."""
    return min(torch.get_num_threads(), cpu_count())


def can_fork() -> bool:
    """Only Linux forks safely, and with a card in sight autograd has threads that a copy lacks."""
    return sys.platform == "linux" and not torch.accelerator.device_count()


def is_worker() -> bool:
    """Of ours or of a user's pool. It may start no process of its own."""
    return multiprocessing.current_process().daemon


@contextmanager
def alike() -> Iterator[None]:
    """Meanwhile, this process computes just as any worker does."""
    with threads(1), threadpool_limits(1), seeded(0), seeded_globals(0):
        yield


def side_by_side(jobs: Sequence[Job], workers: int) -> Generator[Any, None, None]:
    """The jobs' results in the jobs' order, each as soon as it is ready.

    Each job gets one thread and the same global generators, so that its result does not depend on
    the number of `workers`. With one worker, or within a job, they run in this process. A job's
    error is raised in its turn. That, or closing the iterator, stops the other jobs.
    """
    if workers == 1 or len(jobs) == 1 or is_worker():
        yield from (json.loads(json.dumps(_run_alike(job))) for job in jobs)
        return
    crew = _Crew(jobs, workers)
    try:
        for number, job in enumerate(jobs):
            reply = crew.reply_to(number)
            reads.add(reply.get("reads", ()))
            if "error" in reply:
                raise PASSED_BACK[reply["error"]](reply["message"])
            # Done again here, a job that failed otherwise raises its own error, with its traceback.
            yield reply["result"] if reply else json.loads(json.dumps(_run_alike(job)))
    finally:
        crew.stop()


def _run_alike(job: Job) -> Any:
    with alike():
        return job()


class _Crew:
    """Keeps `size` workers busy. Each does one job, so that none sees what another left behind."""

    def __init__(self, jobs: Sequence[Job], size: int) -> None:
        self.size = size
        self._waiting = list(enumerate(jobs))
        self._running: dict[Any, tuple[int, multiprocessing.process.BaseProcess]] = {}
        self._replies: dict[int, Reply] = {}

    def reply_to(self, number: int) -> Reply:
        self._start_more()
        while number not in self._replies:
            for pipe in wait(list(self._running)):
                self._collect(pipe)
            self._start_more()
        return self._replies.pop(number)

    def _start_more(self) -> None:
        context = multiprocessing.get_context("fork")
        while self._waiting and len(self._running) < self.size:
            number, job = self._waiting.pop(0)
            ours, theirs = context.Pipe(duplex=False)
            worker = context.Process(target=_work, args=(job, theirs), name=WORKER, daemon=True)
            with theirs:
                try:
                    worker.start()
                except OSError:  # no memory or process is left for it
                    self._replies[number] = {}
                    ours.close()
                    continue
            self._running[ours] = number, worker

    def _collect(self, pipe: Any) -> None:
        number, _ = self._running[pipe]
        try:
            self._replies[number] = json.loads(pipe.recv_bytes())
        except (EOFError, OSError):
            self._replies[number] = {}
            self.size = max(1, self.size // 2)
            log.warning(
                "A worker process was killed, perhaps for lack of memory. Its work is done again, "
                "with fewer workers. To avoid this, lower `workers`."
            )
        self._dismiss(pipe)

    def _dismiss(self, pipe: Any) -> None:
        _, worker = self._running.pop(pipe)
        worker.kill()  # the cache's files are written atomically, and its locks end with a process
        worker.join()
        pipe.close()

    def stop(self) -> None:
        for pipe in list(self._running):
            self._dismiss(pipe)


def _work(job: Job, pipe: Connection) -> None:
    """All that a worker does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which stops us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.freeze()  # a collection would touch, and so copy, every page that is shared with the parent
    keep_freed_memory()
    torch.set_num_threads(1)  # for good, since the parent's pool of threads was not copied
    reply: Reply = {}
    try:
        message = json.dumps({"result": _run_alike(job), "reads": reads.names()})
    except Exception as error:
        if type(error) in PASSED_BACK.values():
            reply = {"error": type(error).__name__, "message": str(error), "reads": reads.names()}
        message = json.dumps(reply)
    sys.stdout.flush()
    pipe.send_bytes(message.encode())


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
