"""The column that holds each row's class."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from vfl_repro.data.names import listing, loosely, require_classes, require_few_fractions
from vfl_repro.data.tables import categories
from vfl_repro.data.tables.columns import ColumnReader, ParsedColumn
from vfl_repro.data.tables.grid import NO_HEADER, TEXT, UNNAMED, Grid, matching
from vfl_repro.data.tables.schema import ColumnSchema
from vfl_repro.errors import UserError

LARGE_CLASS = 0.2  # of the rows: so many without a label are worth a question


def settle_label(reader: ColumnReader, name: str, is_categorical: bool) -> ColumnSchema:
    """The label that `dataset.label` names. Its classes are exact text if it `is_categorical`."""
    label = ColumnSchema(name, role="label", type="category", reason="in dataset.label")
    if not reader.grid.is_exact:
        _require_clear_marks(reader, label, is_categorical)
    if is_categorical:
        return replace(label, any_case=False)
    if not reader.grid.is_exact:
        _require_one_spelling(reader, label)
    reader.note_spellings(label)
    return label


def drop_unlabelled(reader: ColumnReader, label: ColumnSchema) -> None:
    """Take the rows without a label out of the grid."""
    grid = reader.grid
    if grid.cells.empty:
        raise UserError(f"{grid.source} has a header but no rows. Check that it is complete.")
    parsed = reader.read_whole(label)
    if grid.has_header and not label.categories and _is_a_value(parsed, grid):
        raise UserError(
            f"dataset.label={label.name} is a value in {grid.source}, not a column's name. "
            f"Give the name.{NO_HEADER}"
        )
    unlabelled = np.isnan(parsed.values)
    if unlabelled.any():
        first = grid.cells.index[unlabelled][0]
        grid.notes.append(
            f"Left out {unlabelled.sum():,} rows without a label, the first in {grid.unit} {first}."
        )
        grid.cells = grid.cells[~unlabelled]


def read_labels(
    reader: ColumnReader, label: ColumnSchema, source: str | None = None
) -> tuple[ColumnSchema, np.ndarray]:
    """The label with its classes, and each row's class number. `source` names it in messages."""
    source = source or f"The column {label.name!r} of {reader.grid.source}"
    parsed = reader.read(label)
    found, labels, sizes = np.unique(parsed.values, return_inverse=True, return_counts=True)
    names = [parsed.categories[int(place)] for place in found]
    if label.categories:
        if unknown := [name for name in names if name not in label.categories]:
            raise UserError(
                f"{source} has the class {listing(unknown)}, and the schema only "
                f"{listing(label.categories)}. Correct or remove those rows, or train again."
            )
        require_classes(names[:2], len(labels), source)
        numbers = np.array([label.categories.index(name) for name in names], dtype=np.int64)
        return parsed.schema, numbers[labels]
    values = categories.as_numbers(names)
    if values is not None:
        require_few_fractions(values, source)
    require_classes(names, len(labels), source)
    if lone := [name for name, size in zip(names, sizes, strict=True) if size == 1]:
        reader.grid.notes.append(
            f"These classes have one sample each and may be typing errors: {listing(lone)}."
        )
    return replace(parsed.schema, categories=tuple(names)), labels.astype(np.int64)


def _require_clear_marks(reader: ColumnReader, label: ColumnSchema, is_categorical: bool) -> None:
    """NA may be North America or sodium, and R writes it for a missing cell."""
    if reader.missing is not None:
        return
    cells = reader.grid.text(label.name)
    counts = reader.counts(label)
    others = [name for name in counts if name not in categories.CODES_BESIDE]
    are_answers = matching(pd.Series(others, dtype=TEXT), categories.TRUTH).all()
    if are_answers or categories.as_numbers(others) is not None:
        return
    for mark in categories.CODES_BESIDE:
        has_mark = cells == mark
        # Beside codes the reader keeps it, which is right if the user calls the label categorical.
        is_in_doubt = not is_categorical if mark in counts else has_mark.mean() >= LARGE_CLASS
        if is_in_doubt:
            raise UserError(
                f"{reader.grid.where(has_mark.idxmax(), label.name)}: beside "
                f"{listing(others, 3)}, {mark!r} could be a class or a missing label. Set "
                f"'dataset.missing=[]' if it is a class, and 'dataset.missing=[{mark}]' if not."
            )


def _require_one_spelling(reader: ColumnReader, label: ColumnSchema) -> None:
    """0, 1, 0.0 and 1.0 are four codes, or two classes from files that were joined."""
    counts = reader.counts(label)
    if not all(re.fullmatch(r"-?\d+(\.0)?", name) for name in counts):
        return
    twins = [name for name in counts if f"{name}.0" in counts]
    for name in twins:
        rare, common = sorted([counts[name], counts[f"{name}.0"]])
        if len(twins) > 1 or rare <= categories.SLIP_SHARE * common:
            raise UserError(
                f"The label {label.name!r} of {reader.grid.source} has both {name} and {name}.0. "
                "If they are one class, spell them alike. If they are two, name the label in "
                "dataset.categorical."
            )


def _is_a_value(label: ParsedColumn, grid: Grid) -> bool:
    """Whether a row of data was taken for the header. Pandas's own header 0, 1, 2 … is one."""
    name = label.schema.name
    values = categories.as_numbers(label.categories)
    if values is None:
        return not grid.is_exact and loosely(name) in map(loosely, label.categories)
    named = [column for column in grid.cells.columns if not column.startswith(UNNAMED)]
    if grid.is_exact or named == [str(number) for number in range(len(named))]:
        return False
    if not re.fullmatch(r"[+-]?[0-9]+(\.0)?", name):
        return False
    return float(name) in values or any((grid.cells[column] == column).any() for column in named)
