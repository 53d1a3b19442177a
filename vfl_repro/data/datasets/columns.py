"""What the datasets of tables share: their settings, and the way from a schema to the splits.

Pandas is imported only once a table is loaded, so that checking the settings is quick.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import SkipValidation

from vfl_repro.data.datasets.base import Task, as_path, existing
from vfl_repro.data.names import listing, match_column, require_name, require_names
from vfl_repro.data.readers.text import require_encoding
from vfl_repro.data.splits import SplitRows, gather, split_rows
from vfl_repro.data.tables.schema import ColumnSchema, DecimalMark, Schema, Year
from vfl_repro.data.types import Cells, Client, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.support.cache import digest

if TYPE_CHECKING:
    from vfl_repro.data.tables.columns import ColumnReader, ParsedColumn
    from vfl_repro.data.tables.grid import Grid
    from vfl_repro.data.tables.settle import Stated

# A YAML file's path, a schema, or its plain data. Checked by `require_schema`.
SchemaSetting = SkipValidation[str | Path | Mapping[str, Any] | Schema | None]
# Checked by `require_names`, since Hydra reads a column called 2024 as a number.
Name = SkipValidation[str | None]
Names = SkipValidation[Sequence[str]]


class Contents(NamedTuple):
    """What a dataset has read, once its schema is settled.

    Args:
        schema: With the label's classes. Its features need not be fitted.
        readers: The reader of each party's file. A single table's is under every party and None.
        labels: Each row's class number.
        notes: What was left out or assumed.
    """

    schema: Schema
    readers: Mapping[str | None, "ColumnReader"]
    labels: np.ndarray
    notes: Sequence[str]


@dataclass(kw_only=True)
class ColumnTask(Task):
    """A dataset whose clients hold columns."""

    name: ClassVar[str]
    keeps_cells = False  # the command sets it for a model that reads them

    def share_columns(self, contents: Contents, scale: bool = True) -> VerticalData:
        """Split the rows, fit what the schema lacks on the training rows, and apply it."""
        from vfl_repro.data.tables.features import encode, find_drift, fit, require_size

        kept, sampled = self.subsample(contents.labels)
        labels = contents.labels[kept]
        columns = [column.take(kept) for column in _read_features(contents)]
        require_size(columns)
        ids, declared = _read_ids(contents, kept)
        # One NaN and one zero, so that nothing depends on how a file stores them.
        values = np.stack([np.nan_to_num(column.values + 0.0, nan=np.inf) for column in columns])
        checksum = digest([digest(column) for column in values], labels)
        groups = self.find_groups(values.T, ids, declared)
        del values
        rows = split_rows(labels, self.split_seed, groups=groups.numbers)

        fitted = {}
        parts: dict[str | None, list[np.ndarray]] = {}
        for column in columns:
            settled = fit(column, rows.train, scale)
            fitted[settled.party, settled.name] = settled
            parts.setdefault(settled.party, []).append(encode(column, settled))
        every = [fitted.get((entry.party, entry.name), entry) for entry in contents.schema.columns]
        schema = replace(contents.schema, columns=tuple(every))
        shares = [np.hstack(parts.pop(party)) for party in schema.parties]
        train, validation, test = gather(shares, labels, rows)

        drift = find_drift(columns)
        notes = [*contents.notes, *sampled]
        gaps = [column.schema.name for column in columns if np.isnan(column.values).any()]
        if gaps and not self.keeps_cells:
            notes.append(
                f"Missing cells in {listing(gaps)} were given the training mean, or no category."
            )
        return VerticalData(
            name=self.name,
            train=train,
            validation=validation,
            test=test,
            clients=tuple(_client(party, held) for party, held in schema.parties.items()),
            class_names=schema.class_names,
            checksum=checksum,
            notes=(*notes, *map(str, drift), *groups.notes),
            largest_group=groups.largest,
            schema=schema,
            drift=drift,
            cells=_cells(columns, labels, rows) if self.keeps_cells else None,
        )


@dataclass(kw_only=True)
class OwnColumns(ColumnTask):
    """The settings that say what the columns of a user's tables are."""

    label: Name = None
    drop: Names = ()
    categorical: Names = ()
    scale: bool = True
    decimal: DecimalMark | None = None
    encoding: Name = None
    sheet: Name = None
    numeric: Names = ()
    dates: SkipValidation[Mapping[str, str] | None] = None
    latest_year: Year | None = None
    missing: SkipValidation[Sequence[str] | None] = None
    schema: SchemaSetting = None

    groups_repeats = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.schema = require_schema(self.schema)
        if self.label is not None:
            self.label = require_name("dataset.label", self.label)
        elif self.schema is None:
            raise UserError("Name the column that holds each row's class: dataset.label=COLUMN.")
        self.drop = require_names("dataset.drop", self.drop)
        self.categorical = require_names("dataset.categorical", self.categorical)
        self.numeric = require_names("dataset.numeric", self.numeric)
        if self.dates is not None:
            self.dates = _require_formats(self.dates)
        if self.missing is not None:
            self.missing = require_names("dataset.missing", self.missing)
        if self.encoding is not None:
            self.encoding = require_encoding(self.encoding)
        if self.sheet is not None:
            self.sheet = require_name("dataset.sheet", self.sheet)

    def stated(self, find: Callable[[str, str], Collection[str]]) -> "Stated":
        """The settings for one file. `find(setting, name)` gives the columns that a name means."""
        from vfl_repro.data.tables.settle import Stated

        def columns(setting: str, names: Sequence[str]) -> set[str]:
            return {column for name in names for column in find(f"dataset.{setting}", name)}

        categorical = columns("categorical", self.categorical)
        numeric = columns("numeric", self.numeric)
        dates = {
            column: form
            for name, form in (self.dates or {}).items()
            for column in find("dataset.dates", name)
        }
        if both := categorical & (numeric | set(dates)):
            raise UserError(
                f"{listing(sorted(both))} is in dataset.categorical, and in dataset.numeric or "
                "dataset.dates. Take it out of one of them."
            )
        return Stated(
            unused=dict.fromkeys(columns("drop", self.drop), "in dataset.drop"),
            categorical=categorical,
            numeric=numeric,
            dates=dates,
            latest_year=self.latest_year,
        )

    def reader(self, grid: "Grid", schema: Schema | None) -> "ColumnReader":
        from vfl_repro.data.tables.columns import ColumnReader
        from vfl_repro.data.tables.features import schema_reader

        if schema is not None:
            return replace(schema_reader(grid, schema), decimal=self.decimal)
        return ColumnReader(grid, self.decimal, self.missing_marks)

    @property
    def missing_marks(self) -> tuple[str, ...] | None:
        return None if self.missing is None else tuple(self.missing)

    def given_schema(self) -> Schema | None:
        """`dataset.schema`, which the other settings may repeat but not contradict."""
        schema = load_schema(self.schema)
        if schema is None:
            return None
        for column in schema.features:
            is_category = column.type == "category"
            contradictions = {
                "label": _is_named(column, [self.label] if self.label else []),
                "drop": _is_named(column, self.drop),
                "categorical": _is_named(column, self.categorical) and not is_category,
                "numeric": _is_named(column, self.numeric) and is_category,
                "dates": _is_named(column, list(self.dates or ())) and column.type != "date",
                "scale": not self.scale and column.is_scaled,
            }
            for setting, contradicts in contradictions.items():
                if contradicts:
                    raise UserError(
                        f"dataset.{setting} contradicts what the schema says of the feature "
                        f"{column.name!r}. Leave the setting out, or edit the schema."
                    )
        label = replace(schema.label, type="category")
        if self.label is not None and not _is_named(label, [self.label]):
            label = replace(label, name=self.label)  # this file's name for it
        columns = tuple(map(self._with_date_settings, with_label(schema, label).columns))
        missing = schema.missing if self.missing is None else self.missing_marks
        return replace(schema, columns=columns, missing=missing)

    def _with_date_settings(self, column: ColumnSchema) -> ColumnSchema:
        """A later file may write its dates in another way."""
        if column.type != "date":
            return column
        for name, form in (self.dates or {}).items():
            if _is_named(column, [name]):
                column = replace(column, date_format=form)
        return replace(column, latest_year=self.latest_year or column.latest_year)


def require_schema(setting: SchemaSetting) -> SchemaSetting:
    """The setting, with plain data checked at once. A file is read only by `load_schema`."""
    if isinstance(setting, Mapping):
        return Schema.from_data(setting)
    if not isinstance(setting, Schema):
        as_path("dataset.schema", setting)
    return setting


def load_schema(setting: SchemaSetting) -> Schema | None:
    checked = require_schema(setting)
    if checked is None or isinstance(checked, Schema):
        return checked
    return Schema.read(existing("dataset.schema", checked))


def with_label(schema: Schema, label: ColumnSchema) -> Schema:
    columns = (label if column.role == "label" else column for column in schema.columns)
    return replace(schema, columns=tuple(columns))


def note_unknown(grid: "Grid", columns: Sequence[ColumnSchema]) -> None:
    known = {column.name for column in columns}
    if unknown := [name for name in grid.cells if name not in known]:
        grid.notes.append(f"Left out, as the schema does not have them: {listing(unknown)}.")


def _is_named(column: ColumnSchema, names: Sequence[str]) -> bool:
    spellings = [column.name, f"{column.party}.{column.name}"]
    numbers = [f"column {name}" for name in names if name.isdecimal()]
    return any(match_column(name, spellings) for name in (*names, *numbers))


def _require_formats(dates: object) -> dict[str, str]:
    if not isinstance(dates, Mapping) or not all("%" in str(form) for form in dates.values()):
        raise UserError(
            f"dataset.dates={dates} is not valid. Give each column's format: "
            "'dataset.dates={born:\"%d/%m/%Y\"}'."
        )
    return {str(name): str(form) for name, form in dates.items()}


def _read_features(contents: Contents) -> list["ParsedColumn"]:
    """In the order of the clients."""
    from vfl_repro.data.tables.settle import settle_type

    columns = []
    for party, held in contents.schema.parties.items():
        reader = contents.readers[party]
        for column in held:
            if column.type == "text":  # the user has made a feature of it, and left its type open
                column = settle_type(reader, column)
            columns.append(reader.read(column))
    return columns


def _read_ids(
    contents: Contents, kept: np.ndarray | slice
) -> tuple[dict[str, np.ndarray], str | None]:
    """Each ID's number for each row, and the name of the one that the user declared."""
    from vfl_repro.data.tables.ids import number_ids

    ids = {}
    declared = None
    for column in contents.schema.columns:
        reader = contents.readers.get(column.party)
        is_id = column.role in ("id", "group") or (column.role == "feature" and column.groups)
        if is_id and reader is not None and column.name in reader.grid.cells:
            name = column.name if None in contents.readers else f"{column.party}.{column.name}"
            ids[name] = number_ids(reader.grid.text(column.name).iloc[reader.rows])[kept]
            if column.key and not column.joins:
                declared = name
    return ids, declared


def _cells(columns: Sequence["ParsedColumn"], labels: np.ndarray, rows: SplitRows) -> Cells:
    values: dict[str, dict[str, np.ndarray]] = {}
    categories: dict[str, dict[str, tuple[str, ...]]] = {}
    for column in columns:
        party = column.schema.party or ""
        values.setdefault(party, {})[column.schema.name] = column.values
        named = categories.setdefault(party, {})
        if column.schema.type == "category":
            named[column.schema.name] = column.categories
    return Cells(values, categories, labels, rows)


def _client(party: str, columns: Sequence[ColumnSchema]) -> Client:
    return Client(
        name=party,
        holds=tuple(column.name for column in columns),
        widths=tuple(column.coding.width for column in columns),
        categorical=tuple(column.name for column in columns if column.type == "category"),
        codings=tuple(column.coding for column in columns),
    )
