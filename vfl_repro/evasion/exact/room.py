"""What corrupted parties may send to trees, and which leaves they can reach with that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vfl_repro.models.trees.ensemble import LEAF, NUMERIC, Ensemble

LARGEST = np.finfo(np.float32).max
NO_SPLIT = -1


@dataclass(frozen=True, kw_only=True, eq=False)
class Room:
    """All that may be sent for some rows. A value may always stay as it is.

    Args:
        clean: (rows, width) float32, with NaN for a missing value.
        low, high: (rows, width) float32: the ends of the numbers that may be sent. NaN where none
            may, as in an honest party's columns.
        missing: For each column, whether a missing value may be sent.
        answered: For each column, whether its splits may be answered freely. If any may, no
            value is edited.
        levels: The sorted values of each column that takes no others.
        groups: Columns that change together, with the rows of values that they can take.
    """

    clean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    missing: np.ndarray
    answered: np.ndarray
    levels: Mapping[int, np.ndarray] = field(default_factory=dict)
    groups: Sequence[tuple[np.ndarray, np.ndarray]] = ()

    @classmethod
    def closed(cls, clean: np.ndarray) -> "Room":
        """One that allows nothing. Its arrays are there to be filled in."""
        return cls(
            clean=clean,
            low=np.full_like(clean, np.nan),
            high=np.full_like(clean, np.nan),
            missing=np.zeros(clean.shape[1], bool),
            answered=np.zeros(clean.shape[1], bool),
        )

    def of(self, rows: slice) -> "Room":
        return replace(self, clean=self.clean[rows], low=self.low[rows], high=self.high[rows])


class Reached(NamedTuple):
    """Leaves, by row and then by tree. `starts` is (rows, trees): where each one's begin."""

    leaves: np.ndarray
    starts: np.ndarray

    def of(self, row: int) -> np.ndarray:
        end = self.starts[row + 1, 0] if row + 1 < len(self.starts) else None
        return self.leaves[self.starts[row, 0] : end]


def reach(ensemble: Ensemble, room: Room) -> Reached:
    """The leaves at which each row can end, if every split may get a value of its own."""
    count = len(room.clean)
    size = len(ensemble.column)
    rows = np.repeat(np.arange(count), len(ensemble.roots))
    nodes = np.tile(ensemble.roots, count)
    ended = []
    while len(nodes):
        is_leaf = ensemble.column[nodes] == LEAF
        ended.append(rows[is_leaf] * size + nodes[is_leaf])
        rows = rows[~is_leaf]
        nodes = nodes[~is_leaf]
        left, right = _open_sides(ensemble, room, rows, nodes)
        rows = np.concatenate([rows[left], rows[right]])
        nodes = np.concatenate([ensemble.left[nodes[left]], ensemble.right[nodes[right]]])
    keys = np.sort(np.concatenate(ended))
    starts = np.searchsorted(keys, np.arange(count)[:, None] * size + ensemble.roots)
    return Reached(keys % size, starts)


def _open_sides(
    ensemble: Ensemble, room: Room, rows: np.ndarray, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each row can go left at its node, and whether right."""
    columns = ensemble.column[nodes]
    cells = rows * ensemble.width + columns
    left = ensemble.goes_left(nodes, room.clean.take(cells))
    if room.answered.any():
        return left | room.answered[columns], ~left | room.answered[columns]
    low = room.low.take(cells)
    threshold = ensemble.threshold[nodes]
    either = (ensemble.category_set[nodes] != NUMERIC) & ~np.isnan(low)
    missing = room.missing[columns]
    missing_left = ensemble.missing_left[nodes]
    return (
        left | either | (missing & missing_left) | (low <= threshold),
        ~left | either | (missing & ~missing_left) | (room.high.take(cells) > threshold),
    )


def paths(ensemble: Ensemble, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The splits above each leaf, and whether it lies to their left. Both are (depth, leaves).

    A shorter path is filled up with `NO_SPLIT`.
    """
    parents = _parents(ensemble)
    nodes = [leaves, parents[leaves]]
    while (above := parents[nodes[-1]]).max() != NO_SPLIT:
        nodes.append(above)
    splits = np.array(nodes[1:])
    return splits, ensemble.left[splits] == nodes[:-1]


@lru_cache(maxsize=1)
def _parents(ensemble: Ensemble) -> np.ndarray:
    """With one more entry at the end, so that `NO_SPLIT` is its own parent."""
    parents = np.full(len(ensemble.column) + 1, NO_SPLIT)
    splits = np.flatnonzero(ensemble.column != LEAF)
    parents[ensemble.left[splits]] = splits
    parents[ensemble.right[splits]] = splits
    return parents


def rows_reaching(
    ensemble: Ensemble, leaves: np.ndarray, filler: np.ndarray, missing: bool
) -> np.ndarray:
    """For each leaf, the row `filler` changed so that it ends there, if any row can.

    With `missing`, a value is left out where no number takes the path.
    """
    splits, lefts = (array.T for array in paths(ensemble, leaves))
    is_split = splits != NO_SPLIT
    columns = ensemble.column[splits]
    thresholds = np.nan_to_num(ensemble.threshold[splits])
    codes = range(ensemble.sets.shape[1] + 1 if len(ensemble.sets) else 0)
    shared = np.array([*codes, *[np.nan] * missing], np.float32)
    candidates = np.hstack(
        [np.tile(shared, (len(leaves), 1)), thresholds, np.nextafter(thresholds, LARGEST)]
    )
    sides = ensemble.goes_left(splits[:, :, None], candidates[:, None])
    astray = (sides != lefts[:, :, None]) & is_split[:, :, None]
    same_column = columns[:, :, None] == columns[:, None]
    misses = same_column.astype(np.float32) @ astray + 0.5 * np.isnan(candidates[:, None])
    values = np.take_along_axis(candidates, misses.argmin(2), axis=1)
    rows = np.tile(filler, (len(leaves), 1))
    rows[np.nonzero(is_split)[0], columns[is_split]] = values[is_split]
    return rows
