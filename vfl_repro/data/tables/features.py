"""From a column's values to features: fitting a schema on training rows, and applying it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from vfl_repro.data import limits
from vfl_repro.data.names import listing, match_column
from vfl_repro.data.readers.frames import read_frame
from vfl_repro.data.readers.table import read_table
from vfl_repro.data.shares import LARGEST_SCORE, moments
from vfl_repro.data.tables.columns import ColumnReader, ParsedColumn
from vfl_repro.data.tables.grid import Grid
from vfl_repro.data.tables.join import align
from vfl_repro.data.tables.schema import Applied, ColumnSchema, Drift, DriftKind, Schema
from vfl_repro.errors import UserError, did_you_mean

TableSource: TypeAlias = "pd.DataFrame | str | Path"

FAR = 0.5  # of the training range's width: a value so far beyond either end is counted
NEARLY_ALL = 0.9  # of a column's numbers: if so many are out of range, any distance counts
FEWEST_OUTSIDE = 5  # fewer numbers may all be out of range by chance


def fit(column: ParsedColumn, train: np.ndarray, scale: bool) -> ColumnSchema:
    """The column's schema with its categories or its scaling. A fitted one stays as it is."""
    if column.schema.is_fitted:
        return column.schema
    schema = replace(column.schema, has_gaps=bool(np.isnan(column.values).any()))
    trained = column.values[train]
    known = trained[~np.isnan(trained)]
    if schema.type == "category":
        seen = tuple(column.categories[int(place)] for place in np.unique(known))
        return replace(schema, categories=seen or ("",))  # every column has a feature
    means, spreads = moments(trained[:, None])
    mean = float(means[0])
    spread = float(spreads[0]) if len(known) else 0.0
    return replace(
        schema,
        categories=None,
        mean=mean if scale else 0.0,
        spread=spread if scale else 1.0,
        fill=mean,
        low=float(known.min()) if len(known) else None,
        high=float(known.max()) if len(known) else None,
        whole=bool((np.nan_to_num(column.values) % 1 == 0).all()),
    )


def encode(column: ParsedColumn, schema: ColumnSchema) -> np.ndarray:
    """(rows, features): one for a number, or a 0 or 1 for each of the fitted categories."""
    if schema.type == "category":
        places = _fitted_places(column, schema)
        return (places[:, None] == np.arange(schema.coding.width)).astype(np.float32)
    mean = schema.coding.mean
    fill = mean if schema.fill is None else schema.fill
    values = np.where(np.isnan(column.values), fill, column.values)
    if schema.spread == 0:
        values = np.zeros_like(values)
    elif schema.is_scaled:
        values = ((values - mean) / schema.coding.spread).clip(-LARGEST_SCORE, LARGEST_SCORE)
    return values[:, None].astype(np.float32)


def find_drift(columns: Iterable[ParsedColumn]) -> tuple[Drift, ...]:
    """What is unlike the training rows, in those columns that were fitted on another file."""
    found = []
    for column in columns:
        schema = column.schema
        if not schema.is_fitted:
            continue
        missing = np.isnan(column.values)
        unlike: dict[DriftKind, np.ndarray] = {}
        if schema.type == "category":
            unlike["new category"] = (_fitted_places(column, schema) < 0) & ~missing
        else:
            unlike["far outside"] = _far_outside(column.values, schema)
        if not schema.has_gaps:
            unlike["missing"] = missing
        for kind, cells in unlike.items():
            if count := int(cells.sum()):
                found.append(
                    Drift(str(schema.party), schema.name, kind, count=count, rows=len(cells))
                )
    return tuple(found)


def _far_outside(values: np.ndarray, schema: ColumnSchema) -> np.ndarray:
    if schema.low is None or schema.high is None:
        return np.zeros(len(values), bool)
    rounding = 1e-6 * abs(schema.high)
    beyond = np.maximum(schema.low - values, values - schema.high) - rounding
    outside = beyond > 0
    # Shrunk numbers stay near the range, but all leave it. Later dates do so rightly.
    enough = max(FEWEST_OUTSIDE, NEARLY_ALL * np.count_nonzero(~np.isnan(values)))
    if schema.type == "number" and outside.sum() >= enough:
        return outside
    return beyond > FAR * (schema.high - schema.low)


def require_size(columns: Sequence[ParsedColumn]) -> None:
    """Refuse columns whose features would not fit into memory."""
    width = 0
    for column in columns:
        is_fitted = column.schema.is_fitted
        count = column.schema.coding.width if is_fitted else len(column.categories)
        if count > limits.MAX_CATEGORIES:
            raise UserError(
                f"The column {column.schema.name!r} has {count:,} categories, past the limit of "
                f"{limits.MAX_CATEGORIES:,}. Group them, or leave the column out."
            )
        width += max(count, 1)
    fix = "Use a sample of the data, or leave out the columns with the most categories."
    limits.require_values(
        len(columns[0].values) * width, "The table, with a feature for each category,", fix
    )


def adopt_names(grid: Grid, columns: Sequence[ColumnSchema], needed: Iterable[str]) -> None:
    """Spell the grid's columns as the schema does, and refuse it if a `needed` one is missing."""
    names = [column.name for column in columns]
    spare = [name for name in grid.cells.columns if name not in names]
    renamed = {}
    for name in names:
        if name not in grid.cells and (found := match_column(name, spare)):
            renamed[found] = name
            spare.remove(found)
    grid.rename(renamed)
    if absent := [name for name in needed if name not in grid.cells]:
        raise UserError(
            f"{grid.source} has no column {listing(absent)}, which the schema needs."
            f"{did_you_mean(absent[0], spare)} Its columns are {listing(list(grid.cells), 30)}."
        )


def schema_reader(grid: Grid, schema: Schema) -> ColumnReader:
    """A reader that takes missing cells and decimal marks as the schema's own file had them."""
    marks = frozenset(column.decimal for column in schema.columns if column.decimal)
    return ColumnReader(grid, missing=schema.missing, trained_marks=marks)


def apply_schema(
    schema: Schema,
    tables: "TableSource | Mapping[str, TableSource]",
    parties: Sequence[str] | None,
    *,
    encoding: str | None,
    sheet: str | None,
) -> Applied:
    """See `Schema.apply`."""
    held = _wanted_columns(schema, parties)

    def open_table(table: TableSource, owners: Sequence[str], title: str) -> ColumnReader:
        needed = [column.name for party in owners for column in held[party]]
        if isinstance(table, pd.DataFrame):
            grid = read_frame(table, title, has_header=schema.header)
        elif isinstance(table, str | Path):
            marker = needed[0] if schema.header else None
            grid = read_table(Path(table).expanduser(), marker, encoding, sheet)
        else:
            raise UserError(f"{title} is a {type(table).__name__}. Give a pandas frame or a path.")
        if grid.empty_rows:
            raise UserError(
                f"{grid.source}, {grid.unit} {grid.empty_rows[0]} is empty, so the answers below "
                "it would not line up with their rows. Delete it, or fill it in."
            )
        own = [column for column in schema.columns if column.party in (None, *owners)]
        adopt_names(grid, own, needed)
        return schema_reader(grid, schema)

    if isinstance(tables, Mapping):
        if absent := [party for party in held if party not in tables]:
            raise UserError(
                f"There is no table for {listing(absent)}. Give one for each of "
                f"{listing(list(held), 30)}."
            )
        readers = {
            party: open_table(tables[party], [party], f"The table of {party!r}") for party in held
        }
        align(readers, _id_names(schema, readers))
    else:
        require_own_names([column for columns in held.values() for column in columns])
        readers = dict.fromkeys(held, open_table(tables, list(held), "The table"))

    features = {}
    drift: tuple[Drift, ...] = ()
    for party, columns in held.items():
        parsed = [readers[party].read(column) for column in columns]
        require_size(parsed)
        features[party] = np.hstack([encode(column, column.schema) for column in parsed])
        drift += find_drift(parsed)
    return Applied(features, drift)


def require_own_names(features: Sequence[ColumnSchema]) -> None:
    """One table cannot stand for parties that have a column's name in common."""
    owners: dict[str, str | None] = {}
    for column in features:
        if owners.setdefault(column.name, column.party) != column.party:
            raise UserError(
                f"In the schema, {owners[column.name]!r} and {column.party!r} each have a column "
                f"{column.name!r}. Give each party its own table."
            )


def _id_names(schema: Schema, readers: Mapping[str, ColumnReader]) -> dict[str, str]:
    """Each party's name for the column that says which row is which. Empty if there is none."""
    if keys := {column.party: column.name for column in schema.columns if column.joins}:
        return {party: keys[party] for party in readers if party in keys}
    # The schema is of a single table, which may have several IDs.
    names = [column.name for column in schema.columns if column.role == "id"]
    names.sort(key=lambda name: -sum(name in reader.grid.cells for reader in readers.values()))
    return dict.fromkeys(readers, names[0]) if names else {}


def _wanted_columns(schema: Schema, parties: Sequence[str] | None) -> dict[str, list[ColumnSchema]]:
    held = schema.parties
    if unknown := [party for party in parties or () if party not in held]:
        raise UserError(f"The schema has no client {unknown[0]!r}, only {listing(list(held), 30)}.")
    if unfitted := [column.name for column in schema.features if not column.is_fitted]:
        raise UserError(
            f"The schema has no scaling or categories for {listing(unfitted)}. Train with it as "
            "dataset.schema, and use the schema of that run."
        )
    return {party: columns for party, columns in held.items() if not parties or party in parties}


def _fitted_places(column: ParsedColumn, schema: ColumnSchema) -> np.ndarray:
    """Each row's place among the schema's categories, or -1."""
    places = {name: place for place, name in enumerate(schema.categories or ())}
    place_of = np.array([*(places.get(name, -1) for name in column.categories), -1])
    return place_of[np.nan_to_num(column.values, nan=-1).astype(np.int64)]
