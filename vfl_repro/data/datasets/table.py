"""The user's own table: one row for each sample, one column with its class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from vfl_repro.data import limits
from vfl_repro.data.datasets.base import OwnTask, Task
from vfl_repro.data.layouts import even_shares
from vfl_repro.data.names import find_column, listing, require_name, require_names
from vfl_repro.data.readers.text import require_encoding
from vfl_repro.data.splits import gather, split_rows
from vfl_repro.data.types import Client, VerticalData
from vfl_repro.errors import UserError, require_choice, require_flag, require_int
from vfl_repro.support.cache import digest

if TYPE_CHECKING:
    from vfl_repro.data.tables.columns import Column

Groups = Mapping[str, Sequence[str]]


@dataclass(kw_only=True)
class TableTask(Task):
    """Columns shared evenly among `clients`, or as `columns` names them for each client."""

    clients: int | None = None
    columns: Groups | None = None

    name: ClassVar[str]
    default_clients: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.columns is not None:
            self.columns = _require_groups(self.columns)
        if self.clients is None:
            self.clients = len(self.columns) if self.columns else self.default_clients
        self.clients = require_int("dataset.clients", self.clients, low=1)
        if self.columns and self.clients != len(self.columns):
            raise UserError(
                f"dataset.clients={self.clients}, but dataset.columns names {len(self.columns)} "
                "clients. Leave dataset.clients out."
            )

    def named_groups(self, available: Sequence[str], source: str) -> Groups:
        """`columns` in the file's own spelling."""
        groups = {
            client: [find_column(name, available, "dataset.columns", source) for name in names]
            for client, names in (self.columns or {}).items()
        }
        return groups and _require_groups(groups)

    def even_groups(self, names: Sequence[str]) -> Groups:
        runs = even_shares(len(names), self.clients or 1, "feature columns")
        return {_client_name(names[run]): names[run] for run in runs}

    def share(
        self,
        features: Mapping[str, "Column"],
        groups: Groups,
        labels: np.ndarray,
        class_names: tuple[str, ...],
        notes: Sequence[str],
        scale: bool = True,
    ) -> VerticalData:
        from vfl_repro.data.tables.features import encode

        kept, sampled = self.subsample(labels)
        labels = labels[kept]
        values = {name: features[name].values[kept] for names in groups.values() for name in names}
        width = sum(len(features[name].categories or "1") for name in values)
        limits.require_values(len(labels) * width, "The table, with a feature for each category,")
        if gaps := [name for name, column in values.items() if np.isnan(column).any()]:
            sampled += (
                f"Missing cells in {listing(gaps)} were given the training mean, or no category.",
            )
        rows = split_rows(labels, self.split_seed)

        def encoded(name: str) -> np.ndarray:
            return encode(values[name], features[name].categories is not None, rows.train, scale)

        shares = [np.hstack([encoded(name) for name in names]) for names in groups.values()]
        clients = tuple(Client(client, tuple(names)) for client, names in groups.items())
        # One NaN and one zero, so that the checksum does not depend on how a file stores them.
        checksum = digest(
            [digest(np.nan_to_num(v + 0.0, nan=np.inf)) for v in values.values()], labels
        )
        splits = gather(shares, labels, rows)
        return VerticalData(self.name, *splits, clients, class_names, checksum, (*notes, *sampled))


@dataclass(kw_only=True)
class Table(TableTask, OwnTask):
    label: str | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    scale: bool = True
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    name = "table"
    default_clients = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label is None:
            raise UserError("Name the column that holds each row's class: dataset.label=COLUMN.")
        self.label = require_name("dataset.label", self.label)
        self.drop = require_names("dataset.drop", self.drop)
        self.categorical = require_names("dataset.categorical", self.categorical)
        require_flag("dataset.scale", self.scale)
        if self.decimal is not None:
            require_choice("dataset.decimal", self.decimal, ("point", "comma"))
        if self.encoding is not None:
            self.encoding = require_encoding(self.encoding)
        if self.sheet is not None:
            self.sheet = require_name("dataset.sheet", self.sheet)

    def load(self) -> VerticalData:
        from vfl_repro.data.readers.table import read_table
        from vfl_repro.data.tables.columns import ColumnReader
        from vfl_repro.data.tables.features import read_features, read_labels

        grid = read_table(self.locate(), str(self.label), self.encoding, self.sheet)
        names = list(grid.cells.columns)
        label = find_column(str(self.label), names, "dataset.label", grid.source)
        dropped, categorical = (
            {find_column(name, names, f"dataset.{setting}", grid.source) for name in given}
            for setting, given in (("drop", self.drop), ("categorical", self.categorical))
        )
        groups = self.named_groups(names, grid.source)
        asked = [name for group in groups.values() for name in group]
        if clash := [name for name in asked if name == label or name in dropped]:
            raise UserError(
                f"dataset.columns gives a client {clash[0]!r}, which is the label or is in "
                "dataset.drop. Take it out of one of them."
            )
        reader = ColumnReader(grid, self.decimal, grid.notes)
        labels, class_names = read_labels(reader, label)
        rest = [name for name in names if name != label and name not in dropped]
        features = read_features(reader, asked or rest, asked, categorical)
        if asked and (unused := [name for name in rest if name not in features]):
            reader.notes.append(f"Left out, as no client holds them: {listing(unused)}.")
        if not features:
            raise UserError(f"{grid.source} has no feature columns. {' '.join(reader.notes)}")
        groups = groups or self.even_groups(list(features))
        return self.share(features, groups, labels, class_names, reader.notes, self.scale)


def _client_name(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} to {names[-1]}"


def _require_groups(columns: object) -> Groups:
    if not isinstance(columns, Mapping) or not columns:
        raise UserError(
            f"dataset.columns={columns} is not valid. Name each client and its columns: "
            "'dataset.columns={bank:[income,debt],shop:[orders]}'."
        )
    groups = {
        str(client): require_names("dataset.columns", names) for client, names in columns.items()
    }
    owners: dict[str, str] = {}
    for client, names in groups.items():
        if not names:
            raise UserError(f"dataset.columns gives {client!r} no column. Give it one or more.")
        for name in names:
            if name in owners:
                raise UserError(
                    f"dataset.columns gives the column {name!r} twice, to {owners[name]!r} and to "
                    f"{client!r}. Give each column to one client."
                )
            owners[name] = client
    return groups
