"""The user's own table: one row for each sample, one column with its class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from pydantic import SkipValidation

from vfl_repro.data.datasets.base import OwnTask
from vfl_repro.data.datasets.columns import ColumnTask, Holdings, OwnColumns
from vfl_repro.data.names import find_column, listing, require_name, require_names
from vfl_repro.data.shares import even_shares
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.support.settings import Count

if TYPE_CHECKING:
    from vfl_repro.data.tables.columns import ParsedColumn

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
        if self.clients is None:
            self.clients = len(self.columns) if self.columns else self.default_clients
        if self.columns and self.clients != len(self.columns):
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
        runs = even_shares(len(names), self.clients or 1, "feature columns")
        return {_client_name(names[run]): names[run] for run in runs}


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
        header: False if the first row is data. Columns are then numbered from 1.
        id: Rows that share this column's value stay in one split. None looks for IDs.
    """

    header: bool = True
    id: SkipValidation[str | None] = None

    name = "table"
    default_clients = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.id is not None:
            self.id = require_name("dataset.id", self.id)
        if not self.header and not str(self.label).isdecimal():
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
        from vfl_repro.data.readers.table import read_table
        from vfl_repro.data.tables.columns import ColumnReader
        from vfl_repro.data.tables.features import read_features, read_labels
        from vfl_repro.data.tables.ids import number_ids

        marker = str(self.label) if self.header else None
        grid = read_table(self.locate(), marker, self.encoding, self.sheet)
        names = list(grid.cells.columns)
        label = self.find(str(self.label), names, "dataset.label", grid.source)
        own_id = self.id and self.find(self.id, names, "dataset.id", grid.source)
        dropped, categorical = (
            {self.find(name, names, f"dataset.{setting}", grid.source) for name in given}
            for setting, given in (("drop", self.drop), ("categorical", self.categorical))
        )
        shares = self.named_shares(names, grid.source)
        asked = [name for share in shares.values() for name in share]
        if clash := [name for name in asked if name == label or name in dropped]:
            raise UserError(
                f"dataset.columns gives a client {clash[0]!r}, which is the label or is in "
                "dataset.drop. Take it out of one of them."
            )
        if own_id == label:
            raise UserError(f"dataset.id and dataset.label both name {label!r}. Change one.")
        reader = ColumnReader(grid, self.decimal, grid.notes)
        labels, class_names = read_labels(reader, label)
        rest = [name for name in names if name not in (label, own_id) and name not in dropped]
        used = asked or rest
        unused = set(names) - {label, *used}
        features, ids = read_features(reader, used, labels, categorical, asked, unused)
        if own_id:
            ids = {own_id: number_ids(grid.cells[own_id])}
        if asked and (idle := [name for name in rest if name not in features]):
            reader.notes.append(f"Left out, as no client holds them: {listing(idle)}.")
        if not features:
            raise UserError(f"{grid.source} has no feature columns. {' '.join(reader.notes)}")
        holdings = hold(features, shares or self.even_shares(list(features)))
        return self.share_columns(
            holdings, labels, class_names, reader.notes, scale=self.scale, ids=ids, own_id=own_id
        )


def hold(features: Mapping[str, "ParsedColumn"], shares: Shares) -> Holdings:
    return {client: {name: features[name] for name in names} for client, names in shares.items()}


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
