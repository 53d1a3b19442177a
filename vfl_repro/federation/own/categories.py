"""Finds the columns of a table that together stand for one category, however they were scaled.

A *flag* is a column with two values, and it is set where it has the higher one. Flags that are
taken for one category can no longer be set together, so exclusion by chance must not count.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

# So many rows would have two flags set if these were independent. None has, with a chance of e⁻⁷.
CLASHES = 7


class OneHot(NamedTuple):
    """The places of a category's flags. If it is `complete`, every row has one of them set."""

    places: list[int]
    complete: bool


def one_hot_groups(flags: Mapping[int, np.ndarray], rows: int) -> list[OneHot]:
    """The categories among neighbouring flags, in the order of the columns.

    `flags` has, by each one's place, the numbers of the rows in which it is set. A constant column
    may be among them with no row, since it may be a value that these rows happen to lack.
    """
    left = dict(flags)
    groups = []
    # Complete ones first, so that a rare flag next to one cannot take its first column.
    for start in flags:
        run = list(_exclusive_from(start, left, rows))
        if sum(len(left[place]) for place in run) == rows:
            groups.append(OneHot(run, complete=True))
            for place in run:
                del left[place]
    # A missing cell, or a first value that was dropped, sets no flag.
    for start in [place for place in left if len(left[place]) >= CLASHES]:
        run = _beyond_chance(list(_exclusive_from(start, left, rows)), left, rows)
        if len(run) > 1 and run[0] == start:
            groups.append(OneHot(run, complete=False))
            for place in run:
                del left[place]
    return sorted(groups)


def _exclusive_from(start: int, flags: Mapping[int, np.ndarray], rows: int) -> Iterator[int]:
    """The places from `start` on, for as long as no row has two set, and some row has none."""
    if not len(flags.get(start, ())):
        return
    covered = np.zeros(rows, bool)
    count = 0
    place = start
    while count < rows and place in flags and not covered[flags[place]].any():
        covered[flags[place]] = True
        count += len(flags[place])
        yield place
        place += 1


def _beyond_chance(run: list[int], flags: Mapping[int, np.ndarray], rows: int) -> list[int]:
    """Those flags of an exclusive run that would clash with the rest if they were independent."""
    covered = sum(len(flags[place]) for place in run)
    clashes = {place: len(flags[place]) * (covered - len(flags[place])) / rows for place in run}
    return [place for place in run if clashes[place] >= CLASHES]
