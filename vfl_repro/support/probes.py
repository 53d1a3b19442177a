"""Stored results are checked, not only identified: a probe redoes a small part of the work.

No inspection of a user's code sees all that it depends on. So what a probe finds is part of the key
of whatever that code helped to compute.
"""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from vfl_repro.support import cache
from vfl_repro.support.progress import OutOfTimeError

# It returns anything that `cache.digest` takes.
Probe = Callable[[], object]

log = logging.getLogger(__name__)
_warned: set[Path] = set()


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators, from which a user's code may draw."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def observed(probe: Probe) -> str | None:
    """A hash of what the probe finds. None if it fails, which the work itself will then report."""
    try:
        with seeded_globals(0):
            return cache.digest(probe())
    except OutOfTimeError:
        raise
    except Exception as error:
        log.info("Not cached, because a probe failed: %r", error)
        return None


def checked(key: str | None, probe: Probe) -> str | None:
    """`key`, for the code as it behaves now. What it stored while it differed is not found."""
    found = key and observed(probe)
    if not key or not found:
        return None
    path = cache.entry("probes", key)
    stored = cache.load_arrays(path)
    if stored is None or found not in stored:
        cache.save_arrays(path, {found: np.zeros(1)})
        if stored is not None and cache.home() not in _warned:
            _warned.add(cache.home())
            log.warning(
                "Your code is unchanged, but computes something else than in the last run. The "
                "results that were stored then are not used."
            )
    return cache.digest(key, found)
