"""Telling a column that says who a row is about from one that describes them."""

import re

import numpy as np
import pandas as pd

from vfl_repro.data.names import loosely
from vfl_repro.data.tables.columns import MISSING, Column
from vfl_repro.data.tables.grid import TEXT, UNNAMED
from vfl_repro.data.tables.patterns import matching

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


def looks_like_id(column: Column, labels: np.ndarray) -> bool:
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
