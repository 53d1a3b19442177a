"""Giving each column a role and a type.

What the user states wins over what the file declares, and that wins over what the cells look like.
Where the cells could mean two things, the run stops and names the setting that decides.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from vfl_repro.data import limits
from vfl_repro.data.names import listing
from vfl_repro.data.tables import dates, numbers
from vfl_repro.data.tables.columns import ColumnReader
from vfl_repro.data.tables.grid import matching
from vfl_repro.data.tables.ids import Clues, Suspicion
from vfl_repro.data.tables.schema import ColumnSchema, ColumnType
from vfl_repro.errors import UserError

FEW_LEVELS = 12
UNIT = r"(?i:[kmcµn]?[gml]|lbs?|oz|ft|in|mi|[kmgt]b|h|hrs?|min|m?s|sec|d|days?|years?|k|%|°[cf]?)"
AMOUNT = r"[<>≤≥~]?=? ?[+-]?[$€£]?\d[\d.,]*"
UNREAD_FORMS = (  # of measurements, which no reader here makes numbers of
    rf"(?:{AMOUNT} ?{UNIT} ?)+",  # 1h 30min
    r"[<>≤≥~]?=? ?[+-]?[$€£]?\d+(?:[.,]\d+)?",  # <0.5
    r"\D{0,4}-?\d+[.,]\d+(?:[^\d.].*)?",  # USD 12.50, or 48.85, 2.35
    r"\d{1,3}/\d{1,3}",  # 120/80
    r"\d' ?\d\d?\"?",  # 5'11"
    r"\d\d?\.? \pL+\.? \d{4}|\d{4}年.*",  # 3 mars 2024
    rf"\d\d?[ -]{dates.MONTH}|{dates.MONTH} \d\d?",  # 3 May
    r"(?:.*[ T])?\d\d?[:h]\d\d(?::\d\d)?(?:[^\d:].*)?",  # 14:30 CET
)
MEASUREMENT = "|".join(UNREAD_FORMS)


@dataclass(frozen=True)
class Stated:
    """What the settings say about the columns of one file, in the file's own spelling.

    Args:
        unused: The columns that are no features, each with the reason.
        asked: Features that `dataset.columns` names.
        categorical: Features that hold categories.
        numeric: Features that hold numbers, dates or times.
        dates: Features that hold dates, each with its format.
        latest_year: The latest year that a two-digit year can stand for.
        finds_groups: False if `dataset.id` says which rows belong together.
    """

    unused: Mapping[str, str] = field(default_factory=dict)
    asked: Collection[str] = ()
    categorical: Collection[str] = ()
    numeric: Collection[str] = ()
    dates: Mapping[str, str] = field(default_factory=dict)
    latest_year: int | None = None
    finds_groups: bool = True


def settle_columns(
    reader: ColumnReader, names: Sequence[str], stated: Stated, labels: np.ndarray
) -> list[ColumnSchema]:
    """The role and type of each of these columns. Those that a rule leaves out are noted."""
    columns = [_settle(reader, name, stated, labels) for name in names]
    left_out: dict[str, list[str]] = {}
    for column in columns:
        if column.role != "feature" and column.name not in stated.unused:
            what = "Left out" if column.role == "left out" else "Left out as an ID"
            left_out.setdefault(f"{what} ({column.reason})", []).append(column.name)
    reader.grid.notes += [f"{why}: {listing(found)}." for why, found in left_out.items()]
    return columns


def settle_type(reader: ColumnReader, column: ColumnSchema) -> ColumnSchema:
    """The column with the type that its file declares, or else that most of its cells have."""
    declared = reader.grid.declared.get(column.name)
    if declared and declared.type != "text":
        return replace(column, type=declared.type, reason="the file declares its type")
    cells = reader.measured(column.name)
    kind = _measured_type(cells)
    if kind is None or (declared and kind == "number"):  # as text, 01234 is a code
        reason = "the file declares it as text" if declared else "its cells are text"
        return replace(column, type="category", reason=reason)
    return replace(column, type=kind, reason=f"its cells are {kind}s")


def _settle(reader: ColumnReader, name: str, stated: Stated, labels: np.ndarray) -> ColumnSchema:
    declared = reader.grid.declared.get(name, ColumnSchema(name))
    if declared.role == "left out" and name not in stated.asked:
        return declared
    column = _stated_type(reader, name, stated) or settle_type(reader, ColumnSchema(name))
    if column.type == "date":
        column = replace(column, latest_year=stated.latest_year)
    is_typed = name in stated.categorical or name in stated.numeric or name in stated.dates
    if is_typed and name not in stated.unused:
        return column

    clues = Clues(reader, column, labels)
    suspicion = None if is_typed else _suspect(clues, declared, is_used=name not in stated.unused)
    if name in stated.unused:
        if suspicion and suspicion.certain and stated.finds_groups:
            return _as_id(clues, suspicion, stated)
        return replace(column, role="left out", reason=stated.unused[name])
    if name in stated.asked:
        is_id = bool(suspicion and suspicion.certain) and not _is_unread_measurement(clues)
        column = column if is_id else _as_codes(clues)
        return _as_feature(reader, replace(column, groups=is_id and stated.finds_groups))
    if suspicion:
        _require_certain(clues, suspicion)
        return _as_id(clues, suspicion, stated)
    return _settle_plain(reader, clues)


def _stated_type(reader: ColumnReader, name: str, stated: Stated) -> ColumnSchema | None:
    if name in stated.categorical:
        return ColumnSchema(name, type="category", reason="in dataset.categorical", any_case=False)
    if name in stated.dates:
        form = stated.dates[name]
        return ColumnSchema(name, type="date", reason="in dataset.dates", date_format=form)
    if name in stated.numeric:
        kind = settle_type(reader, ColumnSchema(name)).type
        kind = "number" if kind == "category" else kind
        return ColumnSchema(name, type=kind, reason="in dataset.numeric")
    return None


def _measured_type(cells: pd.Series) -> ColumnType | None:
    """None for text. A word among numbers is a mistake, unless there are few levels: 1, 2, 3+."""
    is_number = numbers.is_number(numbers.spell_numbers(cells))
    if is_number.all():
        return "number"
    if _are_codes(cells[is_number], cells[~is_number]):
        return None
    if _are_versions(cells):
        return None
    candidates: dict[ColumnType, np.ndarray] = {
        "number": is_number,
        "date": dates.is_date(cells),
        "time": dates.is_time(cells),
    }
    for kind, fits in candidates.items():
        if fits.all():
            return kind
        if fits.mean() >= 0.5:
            are_levels = cells.nunique() <= FEW_LEVELS and cells[~fits].value_counts().min() > 1
            return None if are_levels else kind
    return None


def _are_codes(numeric: pd.Series, others: pd.Series) -> bool:
    """Whether these are codes such as 113803 and A/5 21171, and not amounts with slips."""
    if numeric.empty or others.nunique() < 3 or not matching(numeric, r"\d+").all():
        return False
    is_long = numeric.str.len().median() >= 4
    return bool(is_long and matching(others, r"[A-Z][^a-z]*\d[^a-z]*").mean() > 0.5)


def _are_versions(cells: pd.Series) -> bool:
    """Whether these are a few values such as 2.7.18 and 3.8.10, and not days such as 02.07.18."""
    if cells.nunique() > FEW_LEVELS or not matching(cells, r"\d\d?\.\d\d?\.\d\d?").all():
        return False
    return not matching(cells, r"\d\d\.\d\d\.\d\d").all()


def _suspect(clues: Clues, declared: ColumnSchema, is_used: bool) -> Suspicion | None:
    """Why the column may be an ID. Of an unused one it only matters whether it groups rows."""
    if declared.role == "id" and (clues.is_varied or clues.sizes.max(initial=0) == 1):
        return Suspicion(declared.reason)
    by_name = clues.from_name()
    if not is_used:
        return by_name or (clues.from_labels() if clues.column.type == "category" else None)
    if by_name and by_name.certain:
        return by_name
    by_cells = clues.from_cells()
    if by_cells and _is_unread_measurement(clues):
        return Suspicion("its cells look like measurements, but are text", certain=False)
    return by_cells or by_name


def _is_unread_measurement(clues: Clues) -> bool:
    return clues.column.type == "category" and clues.mostly(MEASUREMENT, share=0.9)


def _require_certain(clues: Clues, suspicion: Suspicion) -> None:
    if suspicion.certain:
        return
    if clues.column.type == "number":
        keep = "dataset.numeric"
    elif _is_unread_measurement(clues):
        keep = "dataset.numeric (plain numbers), dataset.dates or dataset.categorical"
    else:
        keep = "dataset.categorical"
    raise UserError(
        f"The column {clues.column.name!r} of {clues.reader.grid.source} could be a feature or an "
        f"identifier: {suspicion.reason}, as in {listing(clues.cells.unique()[:2].tolist())}. "
        f"Name it in {keep} to learn from it, or in dataset.drop to leave it out. In a single "
        "table, dataset.id leaves it out and keeps the rows of each value in one split."
    )


def _as_id(clues: Clues, suspicion: Suspicion, stated: Stated) -> ColumnSchema:
    column = replace(clues.column, type="text", reason=suspicion.reason)
    if not stated.finds_groups:
        return replace(column, role="left out", reason=f"an ID, {suspicion.reason}")
    return replace(column, role="group" if clues.sizes.max(initial=0) > 1 else "id")


def _settle_plain(reader: ColumnReader, clues: Clues) -> ColumnSchema:
    """A column that is no ID, and of which the user has said nothing."""
    column = clues.column
    if column.type == "category":
        count = len(reader.counts(column))
    else:
        count = len(reader.measured(column.name) if clues.numbers is None else clues.numbers)
    if count == 0:
        return replace(column, role="left out", type="text", reason="empty")
    if clues.is_named_as_code():
        reader.grid.notes.append(
            f"{column.name!r} is read as a category. If the rows of each value are about one "
            "person, keep them in one split with dataset.id."
        )
        column = replace(column, type="category", reason="named as an ID, with many rows each")
    else:
        column = _as_codes(clues)
    if column.type == "category" and len(clues.sizes) > limits.MAX_CATEGORIES:
        if _is_unread_measurement(clues) and not clues.is_named_as_code():
            _require_certain(clues, Suspicion("its cells look like measurements", certain=False))
        reason = f"past the limit of {limits.MAX_CATEGORIES:,} categories"
        return replace(column, role="left out", reason=reason)
    return _as_feature(reader, column)


def _as_codes(clues: Clues) -> ColumnSchema:
    """The column, as a category if its numbers are spelt as codes are."""
    spelling = clues.from_spelling()
    if spelling is None:
        return clues.column
    column = replace(clues.column, type="category", reason=spelling.reason)
    too_many = len(clues.sizes) > limits.MAX_CATEGORIES
    if not spelling.certain or too_many or replace(clues, column=column).from_cells():
        raise UserError(
            f"The column {column.name!r} of {clues.reader.grid.source} could hold amounts or "
            f"codes: {spelling.reason}. Name it in dataset.numeric, dataset.categorical or "
            "dataset.drop."
        )
    clues.reader.grid.notes.append(
        f"{column.name!r} is read as a category, since {spelling.reason}. dataset.numeric makes "
        "amounts of them."
    )
    return column


def _as_feature(reader: ColumnReader, column: ColumnSchema) -> ColumnSchema:
    if column.type == "category":
        reader.note_spellings(column)
    return column
