import contextlib
import multiprocessing
import os
import random
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from vfl_repro.errors import UserError
from vfl_repro.support import cache, reads
from vfl_repro.support.processes import can_fork, side_by_side
from vfl_repro.support.progress import OutOfTimeError

pytestmark = pytest.mark.skipif(not can_fork(), reason="this machine cannot fork safely")
FOR_EVER = partial(time.sleep, 600)


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


def fail(error):
    raise error


def test_jobs_run_at_once_and_results_keep_their_order(tmp_path):
    def first():
        wait_until((tmp_path / "third").exists)
        return "first"

    jobs = [first, lambda: "x" * 10**6, (tmp_path / "third").touch]
    assert list(side_by_side(jobs, 2)) == ["first", "x" * 10**6, None]


def test_results_do_not_depend_on_the_number_of_workers():
    def draws():
        drawn = random.random(), np.random.rand(), torch.rand(()).item()  # noqa: NPY002
        return drawn, torch.get_num_threads()

    assert list(side_by_side([draws] * 3, 1)) == list(side_by_side([draws] * 3, 3))


@pytest.mark.parametrize("error", [UserError("a mistake"), OutOfTimeError(), KeyError("a bug")])
def test_an_error_is_raised_in_its_turn_and_stops_the_rest(error):
    results = side_by_side([lambda: 1, partial(fail, error), FOR_EVER], 3)
    assert next(results) == 1
    with pytest.raises(type(error)) as raised:
        next(results)
    assert str(raised.value) == str(error)
    assert not multiprocessing.active_children()


def test_the_work_of_a_killed_worker_is_done_again(empty_home, caplog):
    parent = os.getpid()

    def build():
        if os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)  # while it holds the entry's lock
        return {"value": np.array(7)}

    jobs = [lambda: cache.cached_arrays("test", "key", build)["value"].item(), lambda: 8]
    assert list(side_by_side(jobs, 2)) == [7, 8]
    assert "lower `workers`" in caplog.text


def test_jobs_within_a_job_stay_in_its_process():
    def outer():
        return [os.getpid(), *side_by_side([os.getpid] * 2, 2)]

    first, second = side_by_side([outer] * 2, 2)
    assert len(set(first)) == len(set(second)) == 1
    assert len({first[0], second[0], os.getpid()}) == 3


def test_what_a_users_code_reads_in_a_worker_is_known():
    with reads.watching(set()):
        list(side_by_side([lambda: os.environ.get("A_SWITCH")] * 2, 2))
        assert reads.VARIABLE + "A_SWITCH" in reads.names()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_parent(tmp_path, ending):
    def job():
        (tmp_path / str(os.getpid())).touch()
        FOR_EVER()

    def parent():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            list(side_by_side([job] * 2, 2))
        sys.exit()

    def has_ended(worker):
        try:
            return "zombie" in Path(f"/proc/{worker.name}/status").read_text()
        except OSError:
            return True

    process = multiprocessing.get_context("fork").Process(target=parent)
    process.start()
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    os.kill(process.pid, ending)
    process.join()
    wait_until(lambda: all(map(has_ended, tmp_path.iterdir())))
