"""One row's room as a finite problem: a few variables, and the leaves that each option leads to.

Thresholds cut a column into cells, and the trees treat all values of a cell alike. So one value
from each cell stands for all that a party can send (Kantchelian et al. 2016).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vfl_repro.evasion.exact.room import NO_SPLIT, Room, paths
from vfl_repro.models.trees.ensemble import NUMERIC, Ensemble

MOST_FITS = 2**26  # leaves times options. Beyond that, options are left out


class Variable(NamedTuple):
    """A column, a category's flags, or all answers within one tree.

    `fits` is (leaves, options): whether the option lets a row end at the leaf. `leaves` are
    places in `Choices.leaves`, and hold a tree's all or none. The clean row takes option `start`.
    """

    leaves: np.ndarray
    fits: np.ndarray
    start: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Choices:
    """An option for every variable leads to one leaf in each tree.

    Args:
        leaves: The nodes at which the row can end, in order.
        trees: The tree of each.
        variables: What can be chosen.
        settings: For each variable, its columns and their (options, columns) values. Empty where
            splits are answered.
        complete: Whether the options stand for all that can be sent.
    """

    leaves: np.ndarray
    trees: np.ndarray
    variables: list[Variable]
    settings: list[tuple[np.ndarray, np.ndarray]]
    complete: bool = True

    def leaves_at(self, point: np.ndarray) -> np.ndarray:
        """Which of the leaves a point ends at. It has an option for each variable."""
        taken = np.ones(len(self.leaves), bool)
        for variable, option in zip(self.variables, point.tolist(), strict=True):
            taken[variable.leaves] &= variable.fits[:, option]
        return taken

    def row_at(self, point: np.ndarray, clean: np.ndarray) -> np.ndarray:
        row = clean.copy()
        for (columns, values), option in zip(self.settings, point.tolist(), strict=False):
            row[columns] = values[option]
        return row


def of_answers(ensemble: Ensemble, leaves: np.ndarray) -> Choices:
    """Where splits are answered freely, each tree's leaf is chosen by itself."""
    distinct = np.column_stack([ensemble.tree[leaves], ensemble.value[leaves]])
    leaves = leaves[np.sort(np.unique(distinct, axis=0, return_index=True)[1])]
    trees = ensemble.tree[leaves]
    by_tree = np.split(np.arange(len(leaves)), np.flatnonzero(np.diff(trees)) + 1)
    variables = [Variable(own, np.eye(len(own), dtype=bool), 0) for own in by_tree if len(own) > 1]
    return Choices(leaves=leaves, trees=trees, variables=variables, settings=[])


def of_edits(ensemble: Ensemble, leaves: np.ndarray, room: Room) -> Choices:
    """For a room of one row, and at least all the leaves that it can reach."""
    above, lefts = paths(ensemble, leaves)
    moves = room.missing | ~np.isnan(room.low[0])
    is_open = (above != NO_SPLIT) & moves[ensemble.column[above]]
    splits, places = np.unique(above[is_open], return_inverse=True)
    settings = _settings(ensemble, splits, room)
    complete = len(leaves) * sum(len(values) for _, values in settings) <= MOST_FITS
    if not complete:
        most = max(2, MOST_FITS // len(leaves) // len(settings))
        settings = [(columns, _thinned(values, most)) for columns, values in settings]
    ends = np.cumsum([0, *(len(values) for _, values in settings)])

    # For each side of each split, the options that do not rule it out. The last row is for none.
    sides = np.ones((2 * len(splits) + 1, ends[-1]), bool)
    for number, (columns, values) in enumerate(settings):
        own, place = np.nonzero(ensemble.column[splits, None] == columns)
        left = ensemble.goes_left(splits[own, None], values.T[place])
        sides[2 * own, ends[number] : ends[number + 1]] = ~left
        sides[2 * own + 1, ends[number] : ends[number + 1]] = left
    steps = np.full(above.shape, -1)
    steps[is_open] = 2 * places + lefts[is_open]
    packed = np.bitwise_and.reduce(np.packbits(sides, axis=1)[steps], axis=0)
    fits = np.unpackbits(packed, axis=1, count=ends[-1]).view(bool)

    everywhere = np.arange(len(leaves))
    variables = [
        Variable(everywhere, fits[:, ends[number] : ends[number + 1]], _start(setting, room))
        for number, setting in enumerate(settings)
    ]
    return Choices(
        leaves=leaves,
        trees=ensemble.tree[leaves],
        variables=variables,
        settings=settings,
        complete=complete,
    )


def _settings(
    ensemble: Ensemble, splits: np.ndarray, room: Room
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Of the columns that these splits read."""
    read = ensemble.column[splits]
    left = set(read.tolist())
    settings = []
    for columns, patterns in room.groups:
        if not left.isdisjoint(columns.tolist()):
            left -= set(columns.tolist())
            own = room.clean[:, columns]
            settings.append((columns, np.vstack([own, patterns[(patterns != own).any(1)]])))
    for column in sorted(left):
        values = _values(ensemble, splits[read == column], room, column)
        settings.append((np.array([column]), values[:, None]))
    return settings


def _values(ensemble: Ensemble, splits: np.ndarray, room: Room, column: int) -> np.ndarray:
    """One that may be sent from each cell of a column, in order, and NaN last if it may be."""
    own = room.clean[0, column]
    is_numeric = ensemble.category_set[splits] == NUMERIC
    cuts = ensemble.threshold[splits[is_numeric]]
    if not is_numeric.all():
        codes = np.arange(ensemble.sets.shape[1] + 1, dtype=np.float32)
        cuts = np.append(cuts, np.nextafter(codes, -np.inf))
    low = room.low[0, column]
    high = room.high[0, column]
    cuts = np.unique(cuts[(low <= cuts) & (cuts < high)])
    firsts = np.append(low, np.nextafter(cuts, np.inf))
    lasts = np.append(cuts, high)
    is_below = lasts < own
    levels = room.levels.get(column)
    if levels is not None:
        first = np.searchsorted(levels, firsts)
        last = np.searchsorted(levels, lasts, side="right") - 1
        values = levels.take(np.where(is_below, last, first), mode="clip")
    else:
        # Well inside its cell, so that the value still does its work once it is written down.
        near = np.where(is_below, lasts, firsts).astype(np.float64)
        step = np.minimum((lasts.astype(np.float64) - firsts) / 2, np.maximum(np.abs(near), 1))
        values = (near + np.where(is_below, -step, step)).astype(np.float32)
        if not is_numeric.all():
            values = np.where(np.floor(values) >= firsts, np.floor(values), values)
    is_new = (firsts <= values) & (values <= lasts) & ~((firsts <= own) & (own <= lasts))
    extra = np.array([own, np.nan if room.missing[column] else own], np.float32)
    return np.unique(np.append(values[is_new], extra))


def _thinned(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.unique(np.linspace(0, len(values) - 1, most).round().astype(int))]


def _start(setting: tuple[np.ndarray, np.ndarray], room: Room) -> int:
    columns, values = setting
    own = room.clean[0, columns]
    return int(((values == own) | (np.isnan(values) & np.isnan(own))).all(1).argmax())
