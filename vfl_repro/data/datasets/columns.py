"""What every dataset of tables does once it has its columns, and the settings of a user's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from vfl_repro.data import limits
from vfl_repro.data.datasets.base import Task
from vfl_repro.data.names import listing, require_name, require_names
from vfl_repro.data.readers.text import require_encoding
from vfl_repro.data.splits import gather, split_rows
from vfl_repro.data.types import Client, VerticalData
from vfl_repro.errors import UserError, require_choice, require_flag
from vfl_repro.support.cache import digest

if TYPE_CHECKING:
    from vfl_repro.data.tables.columns import Column

Holdings = Mapping[str, Mapping[str, "Column"]]  # each client's columns


@dataclass(kw_only=True)
class ColumnTask(Task):
    name: ClassVar[str]

    def share_columns(
        self,
        holdings: Holdings,
        labels: np.ndarray,
        class_names: tuple[str, ...],
        notes: Sequence[str],
        scale: bool = True,
        ids: Mapping[str, np.ndarray] | None = None,
        own_id: str | None = None,
    ) -> VerticalData:
        from vfl_repro.data.tables.columns import Column
        from vfl_repro.data.tables.features import coding, encode

        kept, sampled = self.subsample(labels)
        labels = labels[kept]
        notes = [*notes, *sampled]
        columns = [item for held in holdings.values() for item in held.items()]
        width = sum(len(column.categories or "1") for _, column in columns)
        fix = "Use a sample of the data, or leave out the columns with the most categories."
        limits.require_values(
            len(labels) * width, "The table, with a feature for each category,", fix
        )
        if gaps := [name for name, column in columns if np.isnan(column.values[kept]).any()]:
            notes.append(
                f"Missing cells in {listing(gaps)} were given the training mean, or no category."
            )
        # One NaN and one zero, so that the checksum does not depend on how a file stores them.
        values = np.empty((len(columns), len(labels)))
        for place, (_, column) in enumerate(columns):
            values[place] = np.nan_to_num(column.values[kept] + 0.0, nan=np.inf)
        checksum = digest([digest(column) for column in values], labels)
        groups = self.groups(values.T, {k: key[kept] for k, key in (ids or {}).items()}, own_id)
        del values
        rows = split_rows(labels, self.split_seed, groups=groups.numbers)

        def encoded(column: Column) -> np.ndarray:
            return encode(column.values[kept], column.categories is not None, rows.train, scale)

        shares = []
        clients = []
        for client, held in holdings.items():
            parts = list(map(encoded, held.values()))
            one_hot = tuple(name for name, column in held.items() if column.categories is not None)
            shares.append(np.hstack(parts))
            sampled_columns = (Column(one.values[kept], one.categories) for one in held.values())
            codings = tuple(coding(column, rows.train, scale) for column in sampled_columns)
            widths = tuple(part.shape[1] for part in parts)
            clients.append(Client(client, tuple(held), widths, one_hot, codings))
        splits = gather(shares, labels, rows)
        notes = (*notes, *groups.notes)
        return VerticalData(self.name, *splits, tuple(clients), class_names, checksum, notes)


@dataclass(kw_only=True)
class OwnColumns(ColumnTask):
    label: str | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    scale: bool = True
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    groups_repeats = True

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
