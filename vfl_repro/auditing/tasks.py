"""Does an audit's tasks in their order, while workers go ahead on those that come later.

A worker does a task on its own copy of the audit, and hands back only the steps that it kept. The
audit then does the same task and finds those steps done. So what it holds follows from the order
of the tasks alone, whatever the number of workers and whichever of them ends first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from vfl_repro.auditing.steps import Steps
from vfl_repro.support import cache, processes
from vfl_repro.support.progress import OutOfTimeError

Work = Callable[[], None]


@dataclass(frozen=True)
class Task:
    """A piece of an audit, which may be done twice without harm.

    Args:
        description: What is announced.
        work: All that takes time in it goes through `Steps.kept`.
        jobs: For the workers. Together they take the steps of `work`, which is the default.
        is_needed: Whether anything is left to do, once the tasks before it are done.
    """

    description: str
    work: Work
    jobs: Sequence[Work] = ()
    is_needed: Callable[[], bool] = lambda: True


def work_through(tasks: Sequence[Task], steps: Steps) -> Iterator[Task]:
    """Each task, once it is done. Raises `OutOfTimeError` at the first that cannot be."""
    with cache.within(steps.subfolder), steps.alike():
        if steps.workers and steps.workers > 1 and not processes.is_worker():
            yield from _with_workers(tasks, steps, steps.workers)
            return
        for task in tasks:
            if task.is_needed():
                steps.announce(task.description)
                task.work()
            yield task


def _with_workers(tasks: Sequence[Task], steps: Steps, workers: int) -> Iterator[Task]:
    jobs = [partial(steps.ahead, job) for task in tasks for job in task.jobs or [task.work]]
    out_of_time = False
    with closing(processes.side_by_side(jobs, workers)) as results:
        for task in tasks:
            if task.is_needed() and not out_of_time:
                steps.announce(task.description)
            for _ in task.jobs or [task.work]:
                steps.take_over(next(results))
            if out_of_time:  # what the workers finished further on still counts
                with suppress(OutOfTimeError):
                    task.work()
                continue
            try:
                task.work()
            except OutOfTimeError:
                out_of_time = True
            else:
                yield task
    if out_of_time:
        raise OutOfTimeError


def in_turn(tasks: Sequence[Task]) -> None:
    """A job for a task that rests on others. It waits for any step that a worker has begun."""
    for task in tasks:
        task.work()
