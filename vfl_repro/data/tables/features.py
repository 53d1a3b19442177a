"""From a table's cells to labels and numeric features."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from vfl_repro.data import limits
from vfl_repro.data.labels import number_classes, require_classes
from vfl_repro.data.names import listing, loosely
from vfl_repro.data.scaling import standardise
from vfl_repro.data.tables.columns import Column, ColumnReader
from vfl_repro.data.tables.grid import UNNAMED
from vfl_repro.errors import UserError

ROW_NAME = re.compile(
    rf"id|uuid|guid|idx|rowid|row (no|num|number)|unnamed: 0|index level 0|{UNNAMED} 1"
)
ID_NAME = re.compile(r"(^| )(id|uuid|guid|(user|customer|client|patient|record|item)id)( |$)")
MAYBE_ID_NAME = re.compile(r"(^| )(no|nr|num|number|key|code)$|^index$")
SHORTEST_COUNT = 20


def read_labels(reader: ColumnReader, label: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Class numbers and names. Rows without a label are taken out of the grid."""
    grid = reader.grid
    source = f"The column {label!r} of {grid.source}"
    if grid.cells.empty:
        raise UserError(f"{grid.source} has a header but no rows. Check that it is complete.")
    column = reader.read(label, as_categories=True)
    if _is_a_value(label, column, list(grid.cells.columns)):
        raise UserError(
            f"dataset.label={label} is a value in {grid.source}, not a column's name. "
            "Give the name, and add a header row if the file has none."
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


def _is_a_value(label: str, column: Column, names: Sequence[str]) -> bool:
    """Whether a row of data was taken for the header. Pandas's own header 0, 1, 2 … is one."""
    if column.categories is not None:
        return loosely(label) in map(loosely, column.categories)
    named = [name for name in names if not name.startswith(UNNAMED)]
    if named == [str(number) for number in range(len(named))]:
        return False
    return bool(re.fullmatch(r"[+-]?[0-9]+(\.0)?", label)) and float(label) in column.values


def read_features(
    reader: ColumnReader, names: Sequence[str], asked: Collection[str], categorical: Collection[str]
) -> dict[str, Column]:
    """The columns that are features. One that the user `asked` for is never left out."""
    features = {}
    left_out: dict[str, list[str]] = {}
    for name in names:
        wanted = name in asked or name in categorical
        reason = None if wanted else _named_as_id(reader, name)
        if reason is None:
            column = reader.read(name, as_categories=name in categorical)
            if name in categorical or (not wanted and ID_NAME.search(_words(name))):
                column = _as_categories(column)
            reason = None if wanted else _useless(name, column)
        if reason:
            left_out.setdefault(reason, []).append(name)
        elif len(column.categories or ()) > limits.MAX_CATEGORIES:
            raise UserError(
                f"The column {name!r} has {len(column.categories or ()):,} categories, past the "
                f"limit of {limits.MAX_CATEGORIES}. Group them, or leave the column out."
            )
        else:
            features[name] = column
    reader.notes += [f"Left out as {why}: {listing(names)}." for why, names in left_out.items()]
    return features


def _words(name: str) -> str:
    return loosely(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def _named_as_id(reader: ColumnReader, name: str) -> str | None:
    """Decided before the cells are parsed, since an ID may mix numbers and text."""
    cells, words = reader.grid.cells[name], _words(name)
    if ROW_NAME.fullmatch(words) and not words.startswith(UNNAMED):
        return "an ID"
    if ID_NAME.search(words) or ROW_NAME.fullmatch(words):
        return "an ID" if cells.nunique() > len(cells) / 2 else None
    return None


def _useless(name: str, column: Column) -> str | None:
    values = column.values[~np.isnan(column.values)]
    if not len(values):
        return "empty"
    if column.categories is not None:
        too_many = len(column.categories) > min(limits.MAX_CATEGORIES, max(10, len(values) // 2))
        return "an ID or free text, with too many different values" if too_many else None
    if len(values) >= SHORTEST_COUNT and not (values % 1).any():
        steps = np.diff(np.sort(values))
        if (steps == 1).all() or (steps.all() and MAYBE_ID_NAME.search(_words(name))):
            return "an ID"
    return None


def _as_categories(column: Column) -> Column:
    if column.categories is not None:
        return column
    distinct = np.unique(column.values[~np.isnan(column.values)])
    places = np.where(np.isnan(column.values), np.nan, np.searchsorted(distinct, column.values))
    return Column(places, tuple(f"{value:.15g}" for value in distinct))


def encode(values: np.ndarray, is_category: bool, train: np.ndarray, scale: bool) -> np.ndarray:
    """One feature for a number. For categories, a 0 or 1 for each that the training rows have."""
    if not is_category:
        return standardise(values[:, None], train, scale)
    seen = np.unique(values[train])  # NaN equals nothing, so a missing cell is all zeros
    seen = seen[~np.isnan(seen)] if len(seen) > 1 else seen
    return (values[:, None] == seen).astype(np.float32)
