"""Matching the rows of several parties' tables by an ID, which stays text."""

import re
from collections.abc import Mapping
from functools import reduce

import pandas as pd

from vfl_repro.data.names import listing
from vfl_repro.data.tables.grid import TEXT, Grid
from vfl_repro.data.tables.patterns import matching
from vfl_repro.errors import UserError


def read_ids(grid: Grid, column: str, notes: list[str]) -> pd.Series:
    """Each row's ID. Rows without one are taken out of the grid."""
    ids = grid.cells[column]
    if ids.dtype != TEXT:  # pandas saves whole numbers as floats once one is missing
        ids = ids.map(lambda value: repr(value).removesuffix(".0").replace("nan", "")).astype(TEXT)
    if (blank := ids == "").any():
        notes.append(
            f"Left out {blank.sum():,} rows without an ID, the first in {grid.unit} "
            f"{blank.idxmax()}."
        )
        ids, grid.cells = ids[~blank], grid.cells[~blank]
    if len(ids) and matching(ids, r"\d+\.0").all():  # and such floats in a text file
        ids = ids.str.removesuffix(".0")
        notes.append("Every ID ends in .0, which was taken off.")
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
    alike = reduce(
        set.intersection, (set(map(_loosely, own - {*shared})) for own in known.values())
    )
    hint = (
        f" {len(alike):,} IDs differ between the files only in case, leading zeros or a final .0. "
        "IDs are compared as text: if these are the same, spell them alike."
    ) * bool(alike)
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


def _loosely(text: str) -> str:
    return re.sub(r"^0+|\.0+$", "", text.casefold())
