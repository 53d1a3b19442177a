"""The user's own table: one row for each sample, one column with its class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from pydantic import SkipValidation

from vfl_repro.data.datasets.base import OwnTask
from vfl_repro.data.datasets.columns import (
    ColumnTask,
    Contents,
    Name,
    OwnColumns,
    note_unknown,
    with_label,
)
from vfl_repro.data.names import find_column, listing, loosely, require_name, require_names
from vfl_repro.data.shares import even_shares
from vfl_repro.data.tables.schema import ColumnSchema, Schema
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.support.settings import Count

if TYPE_CHECKING:
    from vfl_repro.data.tables.columns import ColumnReader
    from vfl_repro.data.tables.grid import Grid

NO_CLIENT = "no client holds it"

Shares = Mapping[str, Sequence[str]]


@dataclass(kw_only=True)
class TableTask(ColumnTask):
    """Columns shared evenly among `clients`, or as `columns` names them for each client."""

    clients: Count | None = None
    columns: SkipValidation[Shares | None] = None

    default_clients: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.columns is not None:
            self.columns = _require_shares(self.columns)
        if self.columns and self.clients not in (None, len(self.columns)):
            raise UserError(
                f"dataset.clients={self.clients}, but dataset.columns names {len(self.columns)} "
                "clients. Leave dataset.clients out."
            )

    def find(self, name: str, available: Sequence[str], setting: str, source: str) -> str:
        return find_column(name, available, setting, source)

    def named_shares(self, available: Sequence[str], source: str) -> Shares:
        """`columns` in the file's own spelling."""
        shares = {
            client: [self.find(name, available, "dataset.columns", source) for name in names]
            for client, names in (self.columns or {}).items()
        }
        return shares and _require_shares(shares)

    def even_shares(self, names: Sequence[str]) -> Shares:
        runs = even_shares(len(names), self.clients or self.default_clients, "feature columns")
        return {_client_name(names[run]): names[run] for run in runs}

    def with_parties(self, schema: Schema) -> Schema:
        """A given schema, whose clients the settings may repeat. If it has none, they give them."""
        names = [column.name for column in schema.features]
        unheld = [column.name for column in schema.features if column.party is None]
        named = self.named_shares(names, "The schema")
        if len(unheld) == len(names):
            return replace(
                schema, columns=hand_out(schema.columns, named or self.even_shares(names))
            )
        if unheld:
            raise UserError(
                f"The schema gives the feature {unheld[0]!r} no party. Add one, such as "
                f"'party: {next(party for party in schema.parties if party)}'."
            )
        held = {party: {column.name for column in own} for party, own in schema.parties.items()}
        if named and {party: set(own) for party, own in named.items()} != held:
            raise UserError(
                "dataset.columns shares the columns in another way than the schema. Leave it out."
            )
        if self.clients not in (None, len(held)):
            raise UserError(
                f"dataset.clients={self.clients}, but the schema has {len(held)} clients. "
                "Leave dataset.clients out."
            )
        return schema


@dataclass(kw_only=True)
class Table(OwnColumns, TableTask, OwnTask):
    """The user's own table: CSV, TSV, Excel, Parquet or ARFF, with a row for each sample.

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: The file.
        clients: How many clients share the columns evenly. None is 4, or as many as `columns` has.
        columns: Each client's name and columns.
        label: The column with each row's class.
        drop: Columns to leave out.
        categorical: Columns to read as categories.
        scale: False keeps the numbers as they are in the file.
        decimal: "point" or "comma", where a file leaves 1,234 in doubt.
        encoding: Of a text file. None detects it.
        sheet: Of a workbook. None finds it.
        numeric: Columns to keep as numbers, dates or times, however much they look like IDs.
        dates: The format of each column of dates that needs one, such as "%d/%m/%Y".
        latest_year: The latest year that a two-digit year can stand for.
        missing: The marks of a missing cell. None is the usual ones, such as NA.
        schema: A `Schema`, its plain data or its YAML file. What it has fitted is not fitted again.
        header: False if the first row is data. Columns are then numbered from 1.
        id: Rows that share this column's value stay in one split. None looks for IDs.
    """

    header: bool = True
    id: Name = None

    name = "table"
    default_clients = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.id is not None:
            self.id = require_name("dataset.id", self.id)
        if not self.header and self.label is not None and not self.label.isdecimal():
            raise UserError(
                f"dataset.label={self.label} is a name, but with dataset.header=false columns have "
                "none. Give the column's number, counted from 1."
            )

    def find(self, name: str, available: Sequence[str], setting: str, source: str) -> str:
        from vfl_repro.data.tables.grid import NO_HEADER, NUMBERED

        if not self.header and name.isdecimal():
            name = f"{NUMBERED} {int(name)}"
        hint = NO_HEADER if self.header and setting == "dataset.label" else ""
        return find_column(name, available, setting, source, hint)

    def load(self) -> VerticalData:
        given = self.given_schema()
        contents = self._settle() if given is None else self._follow(given)
        return self.share_columns(contents, self.scale)

    def _read(self, label: str | None) -> "Grid":
        from vfl_repro.data.readers.table import read_table

        return read_table(self.locate(), label, self.encoding, self.sheet)

    def _settle(self) -> Contents:
        """Read the file by the settings, what it declares and what its cells look like."""
        from vfl_repro.data.tables.labels import drop_unlabelled, read_labels, settle_label
        from vfl_repro.data.tables.settle import settle_columns

        grid = self._read(self.label if self.header else None)
        names = list(grid.cells)
        label_name = self.find(str(self.label), names, "dataset.label", grid.source)
        key = self.id and self.find(self.id, names, "dataset.id", grid.source)
        stated = self.stated(lambda setting, name: [self.find(name, names, setting, grid.source)])
        shares = self.named_shares(names, grid.source)
        asked = [name for share in shares.values() for name in share]
        if clash := [name for name in asked if name == label_name or name in stated.unused]:
            raise UserError(
                f"dataset.columns gives a client {clash[0]!r}, which is the label or is in "
                "dataset.drop. Take it out of one of them."
            )
        if key == label_name:
            raise UserError(f"dataset.id and dataset.label both name {key!r}. Change one.")

        reader = self.reader(grid, schema=None)
        label = settle_label(reader, label_name, label_name in stated.categorical)
        drop_unlabelled(reader, label)
        label, labels = read_labels(reader, label)

        settled = {label_name: label}
        if key and key not in asked:
            settled[key] = ColumnSchema(key, role="group", reason="in dataset.id", key=True)
        rest = [name for name in names if name not in settled]
        idle = [name for name in rest if asked and name not in asked and name not in stated.unused]
        unused = dict.fromkeys(idle, NO_CLIENT) | dict(stated.unused)
        stated = replace(stated, unused=unused, asked=asked, finds_groups=not key)
        for column in settle_columns(reader, rest, stated, labels):
            is_key = column.name == key
            settled[column.name] = replace(column, key=True, groups=True) if is_key else column
        if idle:
            grid.notes.append(f"Left out, as no client holds them: {listing(idle)}.")

        features = [name for name in names if settled[name].role == "feature"]
        if not features:
            raise UserError(f"{grid.source} has no feature columns. {' '.join(grid.notes)}")
        columns = hand_out([settled[name] for name in names], shares or self.even_shares(features))
        schema = Schema(columns, header=self.header, missing=self.missing_marks)
        return Contents(schema, _for_every_party(reader, schema), labels, grid.notes)

    def _follow(self, schema: Schema) -> Contents:
        """Read the file by a given schema."""
        if schema.header and not self.header:
            raise UserError(
                "The schema finds its columns by name. Give the file a header, and leave "
                "dataset.header out."
            )
        grid = self._read(schema.label.name if schema.header else None)
        schema = self.with_parties(schema)
        if self.id is not None:
            schema = _with_key(
                schema, self.find(self.id, list(grid.cells), "dataset.id", grid.source)
            )
        contents = follow_schema(self.reader(grid, schema), schema)
        note_unknown(grid, schema.columns)
        return contents


def follow_schema(reader: "ColumnReader", schema: Schema) -> Contents:
    """What one table holds, by a schema whose features have their parties."""
    from vfl_repro.data.tables.features import adopt_names, require_own_names
    from vfl_repro.data.tables.labels import drop_unlabelled, read_labels

    require_own_names(schema.features)
    adopt_names(reader.grid, schema.columns, [schema.label.name])
    needed = [column.name for column in schema.columns if column.is_needed]
    adopt_names(reader.grid, schema.columns, needed)
    drop_unlabelled(reader, schema.label)
    label, labels = read_labels(reader, schema.label)
    readers = _for_every_party(reader, schema)
    return Contents(with_label(schema, label), readers, labels, reader.grid.notes)


def hand_out(columns: Sequence[ColumnSchema], shares: Shares) -> tuple[ColumnSchema, ...]:
    """The columns, with each feature given to its client and put in the order of the shares."""
    features = {column.name: column for column in columns if column.role == "feature"}
    held = [
        replace(features.pop(name), party=party) for party, own in shares.items() for name in own
    ]
    unheld = [replace(column, role="left out", reason=NO_CLIENT) for column in features.values()]
    others = [column for column in columns if column.role != "feature"]
    return (*others, *unheld, *held)


def _for_every_party(reader: "ColumnReader", schema: Schema) -> dict[str | None, "ColumnReader"]:
    return dict.fromkeys([None, *(column.party for column in schema.columns)], reader)


def _with_key(schema: Schema, name: str) -> Schema:
    """The schema, with this column as the one that says which rows belong together."""
    columns = []
    for column in schema.columns:
        if loosely(column.name) != loosely(name):
            columns.append(replace(column, key=column.joins))
        elif column.role == "label":
            raise UserError(f"dataset.id names the label, {name!r}. Change it.")
        elif column.role == "feature":
            columns.append(replace(column, key=True, groups=True))
        else:
            columns.append(replace(column, key=True, role="group"))
    if all(loosely(column.name) != loosely(name) for column in columns):
        columns.append(ColumnSchema(name, role="group", reason="in dataset.id", key=True))
    return replace(schema, columns=tuple(columns))


def _client_name(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} to {names[-1]}"


def _require_shares(columns: object) -> Shares:
    if not isinstance(columns, Mapping) or not columns:
        raise UserError(
            f"dataset.columns={columns} is not valid. Name each client and its columns: "
            "'dataset.columns={bank:[income,debt],shop:[orders]}'."
        )
    shares = {
        str(client): require_names("dataset.columns", names) for client, names in columns.items()
    }
    owners: dict[str, str] = {}
    for client, names in shares.items():
        if not names:
            raise UserError(f"dataset.columns gives {client!r} no column. Give it one or more.")
        for name in names:
            if name in owners:
                raise UserError(
                    f"dataset.columns gives the column {name!r} twice, to {owners[name]!r} and to "
                    f"{client!r}. Give each column to one client."
                )
            owners[name] = client
    return shares
