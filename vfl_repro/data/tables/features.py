"""From a table's cells to labels and numeric features."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from vfl_repro.data import limits
from vfl_repro.data.names import listing, loosely, number_classes, require_classes
from vfl_repro.data.shares import moments, standardise
from vfl_repro.data.tables import ids
from vfl_repro.data.tables.columns import ColumnReader, ParsedColumn
from vfl_repro.data.tables.grid import NO_HEADER, UNNAMED, Grid
from vfl_repro.data.types import Coding
from vfl_repro.errors import UserError


class TableFeatures(NamedTuple):
    """`ids` has a number for each row, of each column that says who the row is about."""

    columns: dict[str, ParsedColumn]
    ids: dict[str, np.ndarray]


def read_labels(reader: ColumnReader, label: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Class numbers and names. Rows without a label are taken out of the grid."""
    grid = reader.grid
    source = f"The column {label!r} of {grid.source}"
    if grid.cells.empty:
        raise UserError(f"{grid.source} has a header but no rows. Check that it is complete.")
    column = reader.read(label, as_categories=True)
    if grid.has_header and _is_a_value(label, column, grid):
        raise UserError(
            f"dataset.label={label} is a value in {grid.source}, not a column's name. "
            f"Give the name.{NO_HEADER}"
        )
    known = ~np.isnan(column.values)
    if not known.all():
        first = grid.cells.index[~known][0]
        reader.notes.append(
            f"Left out {(~known).sum():,} rows without a label, the first in {grid.unit} {first}."
        )
        grid.cells = grid.cells[known]
    if column.categories is None:
        return number_classes(column.values[known], source)
    require_classes(column.categories, known.sum(), source)
    labels = column.values[known].astype(np.int64)
    if len(lone := np.flatnonzero(np.bincount(labels) == 1)):
        names = listing([column.categories[place] for place in lone])
        reader.notes.append(
            f"These classes have one sample each and may be typing errors: {names}."
        )
    return labels, column.categories


def _is_a_value(label: str, column: ParsedColumn, grid: Grid) -> bool:
    """Whether a row of data was taken for the header. Pandas's own header 0, 1, 2 … is one."""
    if column.categories is not None:
        return loosely(label) in map(loosely, column.categories)
    named = [name for name in grid.cells.columns if not name.startswith(UNNAMED)]
    if named == [str(number) for number in range(len(named))]:
        return False
    if not re.fullmatch(r"[+-]?[0-9]+(\.0)?", label):
        return False
    return float(label) in column.values or any((grid.cells[n] == n).any() for n in named)


def read_features(
    reader: ColumnReader,
    names: Sequence[str],
    labels: np.ndarray,
    categorical: Collection[str] = (),
    asked: Collection[str] = (),
    unused: Collection[str] = (),
    rows: np.ndarray | slice = slice(None),
) -> TableFeatures:
    """The `names` that are features, in the `rows` that the labels belong to.

    One that the user `asked` for is never left out. An `unused` column can still be an ID.
    """
    grid = reader.grid
    found = TableFeatures({}, {})
    left_out: dict[str, list[str]] = {}
    for name in (*names, *sorted(unused)):
        cells = grid.cells[name].iloc[rows]
        wanted = name in asked or name in categorical
        if name not in categorical and ids.is_named_as_id(name, cells, labels):
            found.ids[name] = ids.number_ids(cells)
        if name in unused:
            continue
        if name in found.ids and not wanted:
            left_out.setdefault("an ID", []).append(name)
            continue
        are_codes = name in categorical or name in grid.categorical
        whole = reader.read(name, as_categories=are_codes)
        named_id = not wanted and ids.ID_NAME.search(ids.words(name))
        whole = _as_categories(whole) if are_codes or named_id else whole
        column = ParsedColumn(whole.values[rows], whole.categories)
        if name not in categorical and column.categories and ids.looks_like_id(column, labels):
            found.ids[name] = np.nan_to_num(column.values, nan=-1).astype(np.int64)
        if not wanted and (reason := _useless(name, whole, name in found.ids)):
            left_out.setdefault(reason, []).append(name)
            continue
        if len(column.categories or ()) > limits.MAX_CATEGORIES:
            raise UserError(
                f"The column {name!r} has {len(column.categories or ()):,} categories, past the "
                f"limit of {limits.MAX_CATEGORIES:,}. Group them, or leave the column out."
            )
        found.columns[name] = column
        if named_id:
            reader.notes.append(
                f"{name!r} is read as a category. If the rows of each value are about one person, "
                "keep them in one split with dataset.id."
            )
    reader.notes += [f"Left out as {why}: {listing(names)}." for why, names in left_out.items()]
    return found


def _useless(name: str, column: ParsedColumn, is_id: bool) -> str | None:
    if np.isnan(column.values).all():
        return "empty"
    if column.categories is None:
        return "an ID" if ids.counts_rows(name, column.values) else None
    if is_id:
        return "an ID or free text, with too many different values"
    too_many = len(column.categories) > limits.MAX_CATEGORIES
    return f"past the limit of {limits.MAX_CATEGORIES:,} categories" if too_many else None


def _as_categories(column: ParsedColumn) -> ParsedColumn:
    if column.categories is not None:
        return column
    distinct = np.unique(column.values[~np.isnan(column.values)])
    places = np.where(np.isnan(column.values), np.nan, np.searchsorted(distinct, column.values))
    return ParsedColumn(places, tuple(f"{value:.15g}" for value in distinct))


def encode(values: np.ndarray, is_category: bool, train: np.ndarray, scale: bool) -> np.ndarray:
    """One feature for a number. For categories, a 0 or 1 for each that the training rows have."""
    if not is_category:
        return standardise(values[:, None], train, scale)
    return (values[:, None] == _seen(values[train])).astype(np.float32)


def coding(column: ParsedColumn, train: np.ndarray, scale: bool) -> Coding:
    """What `encode` does to the column."""
    values = column.values
    if column.categories is not None:
        places = _seen(values[train])
        return Coding(tuple("" if np.isnan(n) else column.categories[int(n)] for n in places))
    whole = bool((np.nan_to_num(values) % 1 == 0).all())
    if not scale:
        return Coding(whole=whole)
    mean, spread = moments(values[train, None])
    return Coding((), float(mean[0]), float(spread[0]), whole)


def _seen(places: np.ndarray) -> np.ndarray:
    seen = np.unique(places)  # NaN equals nothing, so a missing cell is all zeros
    return seen[~np.isnan(seen)] if len(seen) > 1 else seen
