"""Matching the rows of several parties' tables by an ID, which stays text."""

import re
import warnings
from collections.abc import Mapping

import pandas as pd

from vfl_repro.data.names import listing
from vfl_repro.data.tables.columns import ColumnReader
from vfl_repro.data.tables.grid import TEXT, Grid, matching
from vfl_repro.errors import UserError


def read_ids(grid: Grid, column: str) -> pd.Series:
    """Each row's ID. Rows without one are taken out of the grid."""
    ids = grid.text(column)
    if (blank := ids == "").any():
        grid.notes.append(
            f"Left out {blank.sum():,} rows without an ID, the first in {grid.unit} "
            f"{blank.idxmax()}."
        )
        ids = ids[~blank]
        grid.cells = grid.cells[~blank]
    plain = _without_decimals(ids)
    if not plain.equals(ids):
        grid.notes.append("Every ID ends in .0, which was taken off.")
        ids = plain
    if (again := ids.duplicated()).any():
        line = again.idxmax()
        raise UserError(
            f"{grid.where(line, column)}: the ID {ids[line][:60]!r} is repeated from {grid.unit} "
            f"{(ids == ids[line]).idxmax()}, and {again.sum():,} rows repeat an ID in all. Keep "
            "one row for each ID, or name another column in dataset.id."
        )
    return ids


def join(ids: Mapping[str, pd.Series]) -> tuple[dict[str, pd.Index], list[str]]:
    """Each party's lines with an ID that all have, in the order of the IDs, and notes."""
    known = {party: set(own) for party, own in ids.items()}
    shared = sorted(set.intersection(*known.values()))
    unmatched = [set(map(_loosely, own.difference(shared))) for own in known.values()]
    hint = ""
    if alike := set.intersection(*unmatched):
        hint = (
            f" {len(alike):,} IDs differ between the files only in case, leading zeros or a final "
            ".0. IDs are compared as text: if these are the same, spell them alike."
        )
    if not shared:
        samples = "; ".join(
            f"{party} has {listing(sorted(own), 2)}" for party, own in known.items()
        )
        raise UserError(
            f"The files have no overlap: no ID occurs in all of them ({samples}). Check "
            f"dataset.id.{hint}"
        )
    lines = {party: own.index[pd.Index(own).get_indexer(shared)] for party, own in ids.items()}
    losses = ", ".join(
        f"{party} lost {len(own) - len(shared):,} of {len(own):,} rows"
        for party, own in ids.items()
    )
    return lines, [f"The join kept the {len(shared):,} IDs that every file has: {losses}.{hint}"]


def align(readers: Mapping[str, ColumnReader], keys: Mapping[str, str]) -> None:
    """Have every reader give the first one's rows: by the ID in `keys`, or else by position."""
    ids = {
        party: reader.grid.text(keys[party])
        for party, reader in readers.items()
        if party in keys and keys[party] in reader.grid.cells
    }
    lacking = [party for party in keys if party not in ids]
    if ids and lacking:
        raise UserError(
            f"{readers[lacking[0]].grid.source} has no ID column {keys[lacking[0]]!r}, so its rows "
            f"cannot be matched with those of {listing(list(ids))}. Add the column or, to pair "
            "rows by position, take the ID out of every table."
        )
    ids = {party: _without_decimals(own) for party, own in ids.items()}
    if any(readers[party].grid.cells[keys[party]].dtype != TEXT for party in ids):
        # Stored as numbers, one party's IDs have lost their leading zeros.
        ids = {party: own.str.replace(r"^0+(\d)", r"\1", regex=True) for party, own in ids.items()}
    first, *others = readers
    for party in others:
        grid = readers[party].grid
        if first not in ids or party not in ids:
            count = len(readers[first].grid.cells)
            if len(grid.cells) != count:
                raise UserError(
                    f"{grid.source} has {len(grid.cells):,} rows, and that of {first!r} {count:,}. "
                    "Give every party the same rows in the same order."
                )
        elif ids[party].tolist() != ids[first].tolist():
            own = pd.Index(ids[party])
            once = own.drop_duplicates(keep=False).drop("", errors="ignore")
            unmatched = ids[first][once.get_indexer(ids[first]) < 0]
            if len(unmatched):
                raise UserError(
                    f"{grid.source} does not have exactly one row for the ID "
                    f"{listing(unmatched.tolist(), 3)} of {first!r}. Keep the IDs that every party "
                    "has, once each."
                )
            places = pd.Series(range(len(own)), own)[~own.duplicated()]
            readers[party].rows = places[ids[first]].to_numpy()
    if lacking and others:
        warnings.warn(
            f"No table has the ID column {keys[lacking[0]]!r}, so rows are paired by position.",
            stacklevel=4,
        )


def _without_decimals(ids: pd.Series) -> pd.Series:
    """Pandas saves whole numbers as 7.0 once one is missing."""
    return ids.str.removesuffix(".0") if matching(ids, r"(\d+\.0)?").all() else ids


def _loosely(text: str) -> str:
    return re.sub(r"^0+|\.0+$", "", text.casefold())
