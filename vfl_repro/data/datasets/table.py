"""The user's own table: one row for each sample, one column with its class.

Default of Credit Card Clients (Yeh and Lien 2009).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from vfl_repro.data.datasets.base import OwnTask, PublishedTask
from vfl_repro.data.datasets.columns import ColumnTask, Holdings, OwnColumns
from vfl_repro.data.downloads import Remote
from vfl_repro.data.names import find_column, listing, require_name, require_names
from vfl_repro.data.shares import even_shares
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError, require_flag, require_int
from vfl_repro.records.notes import PARTIAL_DATA, Note

if TYPE_CHECKING:
    from vfl_repro.data.tables.columns import Column

Shares = Mapping[str, Sequence[str]]


@dataclass(kw_only=True)
class TableTask(ColumnTask):
    """Columns shared evenly among `clients`, or as `columns` names them for each client."""

    clients: int | None = None
    columns: Shares | None = None

    default_clients: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.columns is not None:
            self.columns = _require_shares(self.columns)
        if self.clients is None:
            self.clients = len(self.columns) if self.columns else self.default_clients
        self.clients = require_int("dataset.clients", self.clients, low=1)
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
    header: bool = True
    id: str | None = None

    name = "table"
    default_clients = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.id is not None:
            self.id = require_name("dataset.id", self.id)
        if not require_flag("dataset.header", self.header) and not str(self.label).isdecimal():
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
            holdings, labels, class_names, reader.notes, self.scale, ids, own_id
        )


def hold(features: Mapping[str, "Column"], shares: Shares) -> Holdings:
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


ROWS = 30_000
LABEL = "default payment next month"
# An even split of the 23 columns in the file's order, which happens to follow their meaning.
SEVEN_CLIENTS = {
    "profile": ("LIMIT_BAL", "SEX", "EDUCATION", "MARRIAGE"),
    "age and recent repayment": ("AGE", "PAY_0", "PAY_2", "PAY_3"),
    "earlier repayment": ("PAY_4", "PAY_5", "PAY_6"),
    "recent bills": ("BILL_AMT1", "BILL_AMT2", "BILL_AMT3"),
    "earlier bills": ("BILL_AMT4", "BILL_AMT5", "BILL_AMT6"),
    "recent payments": ("PAY_AMT1", "PAY_AMT2", "PAY_AMT3"),
    "earlier payments": ("PAY_AMT4", "PAY_AMT5", "PAY_AMT6"),
}
FEATURES = tuple(name for names in SEVEN_CLIENTS.values() for name in names)


@dataclass(kw_only=True)
class Credit(TableTask, PublishedTask):
    name = "credit"
    default_clients = len(SEVEN_CLIENTS)
    folders = ("credit",)
    files = (
        "UCI_Credit_Card.csv",
        "UCI_Credit_Card.csv.gz",
        "default of credit card clients.xls",
        "default+of+credit+card+clients.zip",
        "default_of_credit_card_clients.csv.gz",
    )
    remotes = (
        Remote(
            "https://huggingface.co/datasets/scikit-learn/credit-card-clients/resolve/"
            "f809522649eaf948ad40a11ed575c4bb4d4460c1/UCI_Credit_Card.csv",
            "a0f0ab49d6326671d6cd83be5c88dcf18007025fe9a53ecd699119c871176ca1",
        ),
        Remote(
            "https://archive.ics.uci.edu/static/public/350/default+of+credit+card+clients.zip",
            "56c885f84457f6680f8438f02bfcdac9579323d8a94465ee5f26e32baa727602",
        ),
    )

    def load(self) -> VerticalData:
        from vfl_repro.data.readers.table import read_table
        from vfl_repro.data.tables.columns import ColumnReader
        from vfl_repro.data.tables.features import read_labels

        shares = self.named_shares(FEATURES, "Credit") or self.even_shares(FEATURES)
        if not self.columns and self.clients == self.default_clients:
            shares = SEVEN_CLIENTS
        grid = read_table(self.locate(), LABEL)
        names = list(grid.cells.columns)
        label, *found = (
            find_column(name, names, "dataset=credit", grid.source) for name in (LABEL, *FEATURES)
        )
        reader = ColumnReader(grid)  # without the grid's notes, which are about the file's format
        labels, class_names = read_labels(reader, label)
        features = {name: reader.read(own) for name, own in zip(FEATURES, found, strict=True)}
        if class_names == ("0", "1"):
            class_names = ("no default", "default")
        if len(labels) != ROWS:
            reader.notes.append(
                Note(
                    f"Not the complete Credit data: a sample of {len(labels):,} of its "
                    f"{ROWS:,} rows.",
                    PARTIAL_DATA,
                )
            )
        return self.share_columns(hold(features, shares), labels, class_names, reader.notes)
