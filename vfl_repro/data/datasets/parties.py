"""One table for each party, joined on an ID."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import SkipValidation

from vfl_repro.data.datasets.base import as_path, existing
from vfl_repro.data.datasets.columns import Contents, OwnColumns, note_unknown, with_label
from vfl_repro.data.names import find_column, listing, match_column, require_name
from vfl_repro.data.tables.schema import ColumnSchema, Schema
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError, did_you_mean

if TYPE_CHECKING:
    import numpy as np

    from vfl_repro.data.tables.columns import ColumnReader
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
        numeric: Columns to keep as numbers, dates or times, however much they look like IDs.
        dates: The format of each column of dates that needs one, such as "%d/%m/%Y".
        latest_year: The latest year that a two-digit year can stand for.
        missing: The marks of a missing cell. None is the usual ones, such as NA.
        schema: A `Schema`, its plain data or its YAML file. What it has fitted is not fitted again.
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
        if self.id is not None or self.schema is None:
            self._key_names(schema=None)

    def load(self) -> VerticalData:
        given = self.given_schema()
        grids, keys = self._read(given)
        contents = self._settle(grids, keys) if given is None else self._follow(grids, keys, given)
        data = self.share_columns(contents, self.scale)
        holder = contents.schema.label.party
        return replace(data, label_holder=holder if holder in contents.schema.parties else None)

    def _key_names(self, schema: Schema | None) -> dict[str, str]:
        """What each party calls the column that matches the files' rows."""
        parties = list(self.files or ())
        given: Mapping[str, str]
        if isinstance(self.id, Mapping):
            given = self.id
        elif self.id is not None:
            given = dict.fromkeys(parties, self.id)
        else:
            columns = schema.columns if schema else ()
            given = {str(column.party): column.name for column in columns if column.joins}
        if not given:
            raise UserError("Name the column that matches the files' rows: dataset.id=COLUMN.")
        names = {str(party): require_name("dataset.id", name) for party, name in given.items()}
        if set(names) != set(parties):
            raise UserError(
                f"dataset.id must name one column, or one for each of {listing(parties)}."
            )
        return names

    def _read(self, schema: Schema | None) -> tuple[dict[str, "Grid"], dict[str, ColumnSchema]]:
        """Each party's table, and its ID column."""
        from vfl_repro.data.readers.table import read_table

        key_names = self._key_names(schema)
        grids = {}
        keys = {}
        for party, path in (self.files or {}).items():
            file = existing(f"dataset.files.{party}", path)
            grid = read_table(file, key_names[party], self.encoding, self.sheet)
            name = find_column(key_names[party], list(grid.cells), "dataset.id", grid.source)
            if grid.cells.empty:
                raise UserError(f"{grid.source} has a header but no rows. Check that it is whole.")
            grids[party] = grid
            keys[party] = ColumnSchema(name, "id", reason="in dataset.id", party=party, key=True)
        return grids, keys

    def _settle(self, grids: Mapping[str, "Grid"], keys: Mapping[str, ColumnSchema]) -> Contents:
        """Read the files by the settings, what they declare and what their cells look like."""
        from vfl_repro.data.tables.labels import settle_label
        from vfl_repro.data.tables.settle import settle_columns

        stated = {party: self.stated(partial(_find_in_file, grids, party)) for party in grids}
        found = [
            (party, name)
            for party in grids
            for name in _find_in_file(grids, party, "dataset.label", str(self.label))
            if name not in stated[party].unused
        ]
        holder, label_name = self._only_label(found, keys)
        readers = {party: self.reader(grid, schema=None) for party, grid in grids.items()}
        label = settle_label(readers[holder], label_name, label_name in stated[holder].categorical)
        label, labels, notes = _join_files(readers, keys, replace(label, party=holder))

        columns = []
        for party, grid in grids.items():
            settled = [keys[party], label] if party == holder else [keys[party]]
            taken = {column.name for column in settled}
            rest = [name for name in grid.cells if name not in taken]
            settled += settle_columns(readers[party], rest, stated[party], labels)
            if not any(column.role == "feature" for column in settled):
                if party != holder:
                    raise UserError(f"{grid.source} has no feature columns. {' '.join(grid.notes)}")
                grid.notes.append("It holds only the label, so it is no client.")
            columns += [replace(column, party=party) for column in settled]
        schema = Schema(tuple(columns), missing=self.missing_marks)
        return _contents(schema, readers, labels, notes)

    def _follow(
        self, grids: Mapping[str, "Grid"], keys: Mapping[str, ColumnSchema], schema: Schema
    ) -> Contents:
        """Read the files by a given schema."""
        from vfl_repro.data.tables.features import adopt_names

        schema = _place_in_files(schema, grids, keys)
        for party, grid in grids.items():
            own = [column for column in schema.columns if column.party == party]
            adopt_names(grid, own, [column.name for column in own if column.is_needed])
            note_unknown(grid, own)
        readers = {party: self.reader(grid, schema) for party, grid in grids.items()}
        label, labels, notes = _join_files(readers, keys, schema.label)
        return _contents(with_label(schema, label), readers, labels, notes)

    def _only_label(
        self, found: list[tuple[str, str]], keys: Mapping[str, ColumnSchema]
    ) -> tuple[str, str]:
        """The party that holds the label, and its name for it."""
        if len(found) > 1:
            holders = [party for party, _ in found]
            raise UserError(
                f"The label {self.label!r} is in the files of {listing(holders)}. One party holds "
                f"it: leave the others out, as in dataset.drop={'.'.join(found[1])}."
            )
        for party, name in found:
            if name != keys[party].name:
                return party, name
        raise UserError(
            f"dataset.label={self.label} is also in dataset.drop or dataset.id. Take it out."
        )


def _join_files(
    readers: Mapping[str, "ColumnReader"], keys: Mapping[str, ColumnSchema], label: ColumnSchema
) -> tuple[ColumnSchema, "np.ndarray", list[str]]:
    """Have the readers give the labelled rows that all files share.

    Returns:
        The label with its classes, each row's class number, and notes on the join.
    """
    from vfl_repro.data.tables.join import join, read_ids
    from vfl_repro.data.tables.labels import drop_unlabelled, read_labels

    ids = {party: read_ids(reader.grid, keys[party].name) for party, reader in readers.items()}
    holder = str(label.party)
    drop_unlabelled(readers[holder], label)
    ids[holder] = ids[holder][readers[holder].grid.cells.index]
    lines, notes = join(ids)
    for party, reader in readers.items():
        reader.rows = reader.grid.cells.index.get_indexer(lines[party])
    source = f"The label {label.name!r} in the join of the files"
    label, labels = read_labels(readers[holder], label, source)
    return label, labels, notes


def _contents(
    schema: Schema, readers: Mapping[str, "ColumnReader"], labels: "np.ndarray", notes: list[str]
) -> Contents:
    own_notes = [f"{party}: {note}" for party in readers for note in readers[party].grid.notes]
    return Contents(schema, dict(readers.items()), labels, notes + own_notes)


def _place_in_files(
    schema: Schema, grids: Mapping[str, "Grid"], keys: Mapping[str, ColumnSchema]
) -> Schema:
    """The schema with these files' IDs, and with a party for each column that one file has."""
    columns = []
    unplaced = dict(keys)
    for column in schema.columns:
        if column.party is None:
            holders = [
                party for party in grids if match_column(column.name, list(grids[party].cells))
            ]
            column = replace(column, party=holders[0]) if len(holders) == 1 else column
        if column.joins and column.party in unplaced:
            columns.append(unplaced.pop(column.party))
        elif column.party in grids or not column.is_needed:
            columns.append(column)
        elif column.role != "group":
            raise UserError(
                f"The schema gives the column {column.name!r} to the party {column.party!r}, and "
                f"dataset.files has {listing(list(grids))}. Use the same parties in both."
            )
    return replace(schema, columns=(*columns, *unplaced.values()))


def _find_in_file(grids: Mapping[str, "Grid"], party: str, setting: str, name: str) -> list[str]:
    """The party's column, if it is meant: `age` is in any file, and `shop.age` in one."""
    found = {
        owner: match_column(name.removeprefix(f"{owner}."), list(grid.cells))
        for owner, grid in grids.items()
    }
    if not any(found.values()):
        everything = [column for grid in grids.values() for column in grid.cells]
        raise UserError(
            f"{setting}: none of the files has a column {name!r}."
            f"{did_you_mean(name, everything)} Their columns are {listing(everything, 30)}."
        )
    own = found[party]
    return [own] if own else []
