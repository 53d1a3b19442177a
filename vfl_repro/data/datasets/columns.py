"""What every dataset of tables does once it has its columns, and the settings of a user's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import SkipValidation

from vfl_repro.data import limits
from vfl_repro.data.datasets.base import Task
from vfl_repro.data.names import listing, require_name, require_names
from vfl_repro.data.readers.text import require_encoding
from vfl_repro.data.splits import gather, split_rows
from vfl_repro.data.types import Client, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.support.cache import digest

if TYPE_CHECKING:
    from vfl_repro.data.tables.columns import ParsedColumn

Holdings = Mapping[str, Mapping[str, "ParsedColumn"]]  # each client's columns


@dataclass(kw_only=True)
class ColumnTask(Task):
    name: ClassVar[str]

    def share_columns(
        self,
        holdings: Holdings,
        labels: np.ndarray,
        class_names: tuple[str, ...],
        notes: Sequence[str],
        *,
        scale: bool = True,
        ids: Mapping[str, np.ndarray] | None = None,
        own_id: str | None = None,
    ) -> VerticalData:
        from vfl_repro.data.tables.columns import ParsedColumn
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
        kept_ids = {name: key[kept] for name, key in (ids or {}).items()}
        groups = self.find_groups(values.T, kept_ids, own_id)
        del values
        rows = split_rows(labels, self.split_seed, groups=groups.numbers)

        def encoded(column: ParsedColumn) -> np.ndarray:
            return encode(column.values[kept], column.categories is not None, rows.train, scale)

        shares = []
        clients = []
        for client, held in holdings.items():
            parts = list(map(encoded, held.values()))
            one_hot = tuple(name for name, column in held.items() if column.categories is not None)
            shares.append(np.hstack(parts))
            sampled_columns = (
                ParsedColumn(full.values[kept], full.categories) for full in held.values()
            )
            codings = tuple(coding(column, rows.train, scale) for column in sampled_columns)
            widths = tuple(part.shape[1] for part in parts)
            clients.append(Client(client, tuple(held), widths, one_hot, codings))
        train, validation, test = gather(shares, labels, rows)
        return VerticalData(
            name=self.name,
            train=train,
            validation=validation,
            test=test,
            clients=tuple(clients),
            class_names=class_names,
            checksum=checksum,
            notes=(*notes, *groups.notes),
            largest_group=groups.largest(rows.train),
        )


@dataclass(kw_only=True)
class OwnColumns(ColumnTask):
    label: SkipValidation[str | None] = None
    drop: SkipValidation[Sequence[str]] = ()
    categorical: SkipValidation[Sequence[str]] = ()
    scale: bool = True
    decimal: Literal["point", "comma"] | None = None
    encoding: SkipValidation[str | None] = None
    sheet: SkipValidation[str | None] = None

    groups_repeats = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label is None:
            raise UserError("Name the column that holds each row's class: dataset.label=COLUMN.")
        self.label = require_name("dataset.label", self.label)
        self.drop = require_names("dataset.drop", self.drop)
        self.categorical = require_names("dataset.categorical", self.categorical)
        if self.encoding is not None:
            self.encoding = require_encoding(self.encoding)
        if self.sheet is not None:
            self.sheet = require_name("dataset.sheet", self.sheet)
