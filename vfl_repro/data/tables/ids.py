"""Telling a column that says who a row is about from one that describes them.

Matching the rows of several parties' tables by an ID, which stays text.
"""

import re
from collections.abc import Mapping
from functools import reduce

import numpy as np
import pandas as pd

from vfl_repro.data.names import listing, loosely
from vfl_repro.data.tables.columns import MISSING, ParsedColumn
from vfl_repro.data.tables.grid import TEXT, UNNAMED, Grid, matching
from vfl_repro.errors import UserError

PERSON = "user|customer|client|patient|person|participant|subject|student|employee|member"
ROW_NAME = re.compile(r"id|uuid|guid|idx|rowid|row (no|num|number)|unnamed: 0|index level 0")
ID_NAME = re.compile(rf"(^| )(id|uuid|guid|({PERSON}|record|item)id)( |$)|^{UNNAMED} 1$")
PERSON_NAME = re.compile(rf"({PERSON})( ?(id|no|nr|number|name))?")
OWN_NAME = re.compile(r"(full )?name|e ?mail")
MAYBE_ID_NAME = re.compile(r"(^| )(no|nr|num|number|key|code)$|^index$")
FRACTION = r"[+-]?\d*[.,]\d*[1-9]\d*"
SHORTEST_COUNT = 20  # fewer different values than this are a category
MANY_VALUES = 100
FEW_ROWS = 10  # for each value


def words(name: str) -> str:
    return loosely(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def number_ids(cells: pd.Series) -> np.ndarray:
    """A number from 0 for each different ID, and -1 where there is none."""
    known = cells.mask(matching(cells, MISSING)) if cells.dtype == TEXT else cells
    return pd.factorize(known)[0]


def is_named_as_id(name: str, cells: pd.Series, labels: np.ndarray) -> bool:
    """Decided before the cells are parsed, since an ID may mix numbers and text."""
    spelled = words(name)
    if ROW_NAME.fullmatch(spelled):
        return True
    is_person = PERSON_NAME.fullmatch(spelled)
    is_id = ID_NAME.search(spelled) or OWN_NAME.fullmatch(spelled)
    if not (is_person or is_id or MAYBE_ID_NAME.search(spelled)):
        return False
    ids = number_ids(cells)
    count, rows = _counts(ids)
    few_each = count >= SHORTEST_COUNT and rows <= FEW_ROWS * count
    if is_id and (count > len(ids) / 2 or few_each or _gives_the_label_away(ids, labels)):
        return True
    if matching(cells.astype(TEXT).fillna(""), FRACTION).any():  # a measurement, such as user time
        return False
    if is_person:
        return count >= SHORTEST_COUNT
    return few_each and _gives_the_label_away(ids, labels)


def looks_like_id(column: ParsedColumn, labels: np.ndarray) -> bool:
    """Whether these categories have too few rows each to be a feature."""
    ids = np.nan_to_num(column.values, nan=-1).astype(np.int64)
    count, rows = _counts(ids)
    if count > max(10, rows // 2) or (count > MANY_VALUES and rows <= 5 * count):
        return True
    return rows <= FEW_ROWS * count and _gives_the_label_away(ids, labels)


def counts_rows(name: str, values: np.ndarray) -> bool:
    values = values[~np.isnan(values)]
    if len(values) < SHORTEST_COUNT or (values % 1).any():
        return False
    steps = np.diff(np.sort(values))
    return bool((steps == 1).all() or (steps.all() and MAYBE_ID_NAME.search(words(name))))


def _counts(ids: np.ndarray) -> tuple[int, int]:
    """How many different values, and how many rows with one."""
    known = ids[ids >= 0]
    return len(np.unique(known)), len(known)


def _gives_the_label_away(ids: np.ndarray, labels: np.ndarray) -> bool:
    """Whether many values repeat, and the rows of each have one label."""
    count, rows = _counts(ids)
    pairs = (ids * (labels.max() + 1) + labels)[ids >= 0]
    return SHORTEST_COUNT <= count <= rows / 2 and len(np.unique(pairs)) == count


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
        ids = ids[~blank]
        grid.cells = grid.cells[~blank]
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
