"""One table for each party, joined on an ID."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import SkipValidation

from vfl_repro.data.datasets.base import as_path, existing
from vfl_repro.data.datasets.columns import OwnColumns
from vfl_repro.data.names import find_column, listing, match_column, require_classes, require_name
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from vfl_repro.data.tables.grid import Grid


@dataclass(kw_only=True)
class Parties(OwnColumns):
    """One table for each party, joined on an ID.

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        label: The column with each row's class.
        drop: Columns to leave out.
        categorical: Columns to read as categories.
        scale: False keeps the numbers as they are in the file.
        decimal: "point" or "comma", where a file leaves 1,234 in doubt.
        encoding: Of a text file. None detects it.
        sheet: Of a workbook. None finds it.
        files: Each party's name and file.
        id: The column that matches the files' rows, or each party's name for it.
    """

    files: SkipValidation[Mapping[str, str | Path] | None] = None
    id: SkipValidation[str | Mapping[str, str] | None] = None

    name = "parties"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.files, Mapping) or len(self.files) < 2:
            raise UserError(
                "Name two or more parties and the file of each: "
                "'dataset.files={bank:a.csv,shop:b.csv}'."
            )
        self.files = {str(party): path for party, path in self.files.items()}
        for party, path in self.files.items():
            if as_path(f"dataset.files.{party}", path) is None:
                raise UserError(f"dataset.files gives {party!r} no file. Give its path.")
        if self.id is None:
            raise UserError("Name the column that matches the files' rows: dataset.id=COLUMN.")
        given = self.id if isinstance(self.id, Mapping) else dict.fromkeys(self.files, self.id)
        self._ids = {str(party): require_name("dataset.id", name) for party, name in given.items()}
        if self._ids.keys() != self.files.keys():
            raise UserError(
                f"dataset.id must name one column, or one for each of {listing(list(self.files))}."
            )

    def load(self) -> VerticalData:
        from vfl_repro.data.tables.columns import ColumnReader
        from vfl_repro.data.tables.features import read_features, read_labels
        from vfl_repro.data.tables.ids import join, read_ids

        grids, id_names = self._read()
        ids = {party: read_ids(grid, id_names[party], grid.notes) for party, grid in grids.items()}
        dropped = _in_each_file("dataset.drop", self.drop, grids)
        categorical = _in_each_file("dataset.categorical", self.categorical, grids)
        holder, label = self._find_label(grids, dropped, id_names)
        readers = {
            party: ColumnReader(grid, self.decimal, grid.notes) for party, grid in grids.items()
        }
        labels, class_names = read_labels(readers[holder], label)
        ids[holder] = ids[holder][grids[holder].cells.index]  # those with a label
        lines, notes = join(ids)
        rows = {party: grid.cells.index.get_indexer(lines[party]) for party, grid in grids.items()}
        kept, labels = np.unique(labels[rows[holder]], return_inverse=True)
        class_names = tuple(class_names[place] for place in kept)
        require_classes(class_names, len(labels), "The join of the files")

        holdings = {}
        other_ids: dict[str, np.ndarray] = {}
        for party, grid in grids.items():
            no_features = {id_names[party], label if party == holder else None}
            names = [name for name in grid.cells.columns if name not in no_features]
            used = [name for name in names if name not in dropped[party]]
            found = read_features(
                readers[party], used, labels, categorical[party], (), dropped[party], rows[party]
            )
            other_ids |= {f"{party}.{name}": key for name, key in found.ids.items()}
            if found.columns:
                holdings[party] = found.columns
            elif party == holder:
                grid.notes.append("It holds only the label, so it is no client.")
            else:
                raise UserError(f"{grid.source} has no feature columns. {' '.join(grid.notes)}")
            notes += [f"{party}: {note}" for note in grid.notes]
        data = self.share_columns(
            holdings, labels, class_names, notes, scale=self.scale, ids=other_ids
        )
        return replace(data, label_holder=holder if holder in holdings else None)

    def _read(self) -> tuple[dict[str, "Grid"], dict[str, str]]:
        """Each party's table, and its own spelling of the ID column."""
        from vfl_repro.data.readers.table import read_table

        grids = {}
        id_names = {}
        for party, path in (self.files or {}).items():
            file = existing(f"dataset.files.{party}", path)
            grid = read_table(file, self._ids[party], self.encoding, self.sheet)
            names = list(grid.cells.columns)
            id_names[party] = find_column(self._ids[party], names, "dataset.id", grid.source)
            if grid.cells.empty:
                raise UserError(f"{grid.source} has a header but no rows. Check that it is whole.")
            grids[party] = grid
        return grids, id_names

    def _find_label(
        self, grids: Mapping[str, "Grid"], dropped: Mapping[str, set[str]], ids: Mapping[str, str]
    ) -> tuple[str, str]:
        found = _in_each_file("dataset.label", [str(self.label)], grids)
        holders = [(party, name) for party in grids for name in found[party] - dropped[party]]
        if len(holders) > 1:
            raise UserError(
                f"The label {self.label!r} is in the files of {listing([p for p, _ in holders])}. "
                f"One party holds it: leave the others out, as in dataset.drop={holders[1][0]}."
                f"{holders[1][1]}."
            )
        if not holders or holders[0][1] == ids[holders[0][0]]:
            raise UserError(
                f"dataset.label={self.label} is also in dataset.drop or dataset.id. Take it out."
            )
        return holders[0]


def _in_each_file(
    setting: str, wanted: Sequence[str], grids: Mapping[str, "Grid"]
) -> dict[str, set[str]]:
    """Each party's columns that are `wanted`: `age` in any file, `shop.age` in that party's."""
    found: dict[str, set[str]] = {party: set() for party in grids}
    for name in wanted:
        matches = {}
        for party, grid in grids.items():
            names = list(grid.cells.columns)
            if own := match_column(name.removeprefix(f"{party}."), names):
                matches[party] = own
                found[party].add(own)
        if not matches:
            everything = [column for grid in grids.values() for column in grid.cells.columns]
            raise UserError(
                f"{setting}: none of the files has a column {name!r}."
                f"{did_you_mean(name, everything)} Their columns are {listing(everything, 30)}."
            )
    return found
