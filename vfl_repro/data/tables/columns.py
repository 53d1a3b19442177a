"""Deciding what a table's column holds: numbers, dates or categories."""

import unicodedata
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from vfl_repro.data.names import listing
from vfl_repro.data.tables.grid import TEXT, Grid, matching
from vfl_repro.data.tables.numbers import (
    decimal_marks,
    is_date,
    is_number,
    parse_dates,
    parse_numbers,
    plain_numbers,
    spell_numbers,
)
from vfl_repro.errors import UserError

MISSING = r"(?i:|na|n/a|n\.a\.|nan|nat|<na>|null|\\n|\?|-+|–|—|\.|#[a-z/0]+[!?]|#n/a)"
NO_NUMBER = r"(?i:none|missing|unknown)"  # a real category in a column of text
FEW_VALUES = 12


@dataclass(frozen=True)
class ParsedColumn:
    """Numbers, or with `categories` each row's place among them. NaN is a missing cell."""

    values: np.ndarray
    categories: tuple[str, ...] | None = None


@dataclass
class ColumnReader:
    grid: Grid
    decimal: str | None = None
    notes: list[str] = field(default_factory=list)

    def read(self, name: str, as_categories: bool = False) -> ParsedColumn:
        cells = self.grid.cells[name]
        if cells.dtype != TEXT:
            column = ParsedColumn(cells.to_numpy(np.float64))
        else:
            column = self._read_text(cells, as_categories)
        if (huge := np.abs(column.values) > np.finfo(np.float32).max).any():
            line = cells.index[huge][0]
            raise UserError(
                f"{self.grid.where(line, name)}: {str(cells[line])!r} is infinite or too large. "
                "Replace it with a number, or leave the cell empty."
            )
        return column

    def _read_text(self, cells: pd.Series, as_categories: bool) -> ParsedColumn:
        if (plain := plain_numbers(cells, self.decimal)) is not None:
            return ParsedColumn(plain)
        absent = MISSING if as_categories else f"{MISSING}|{NO_NUMBER}"
        present = ~matching(cells, absent)
        known = cells if present.all() else cells[present]
        values = np.full(len(cells), np.nan)
        spelled = spell_numbers(known)
        numeric = is_number(spelled)
        if numeric.all():
            values[present] = parse_numbers(spelled, self.grid, self.decimal, lambda: self._marks)
            return ParsedColumn(values)
        if not as_categories and _are_codes(known[numeric], known[~numeric]):
            self.notes.append(f"{cells.name!r} mixes numbers with codes, so it is read as text.")
        elif not as_categories:
            dates = is_date(known)
            if dates.all():
                values[present] = parse_dates(known, self.grid)
                return ParsedColumn(values)
            self._refuse_strays(known, numeric, "number")
            self._refuse_strays(known, dates, "date")
        return self._categories(cells)

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the file's numeric columns prove."""
        marks: set[str] = set()
        for _, cells in self.grid.cells.items():
            if cells.dtype == TEXT:
                spelled = spell_numbers(cells[~matching(cells, f"{MISSING}|{NO_NUMBER}")])
                marks |= decimal_marks(spelled) if is_number(spelled).all() else set()
        return marks

    def _refuse_strays(self, cells: pd.Series, fits: np.ndarray, kind: str) -> None:
        """A word among numbers is a mistake, unless it is one of a few levels: 1, 2, 3+."""
        strays = cells[~fits]
        are_levels = cells.nunique() <= FEW_VALUES and strays.value_counts().min() > 1
        if fits.mean() >= 0.5 and not are_levels:
            may_be_name = not self.grid.has_header and strays.index[0] == cells.index[0]
            raise UserError(
                f"{self.grid.where(strays.index[0], cells.name)}: {strays.iloc[0][:60]!r} is not a "
                f"{kind}, as most of the column is. Correct or empty the cell, or name the column "
                "in dataset.categorical or dataset.drop."
                + " If this row names the columns, leave dataset.header out."
                * int(may_be_name)
            )

    def _categories(self, cells: pd.Series) -> ParsedColumn:
        """Spellings of one word count as one category, under the commonest of them."""
        is_sign = (cells == "-").to_numpy(bool) & (cells == "+").any()
        counts = cells[is_sign | ~matching(cells, MISSING)].value_counts()
        spellings: dict[str, list[str]] = {}
        for text, _ in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
            spellings.setdefault(_word(text), []).append(text)
        groups = [spellings[word] for word in sorted(spellings)]
        if merged := [group for group in groups if len(group) > 1]:
            self.notes.append(
                f"In {cells.name!r}, spellings such as {listing(merged[0], 3)} count as one value."
            )
        places = {text: place for place, group in enumerate(groups) for text in group}
        values = cells.map(places).to_numpy(np.float64, na_value=np.nan)
        return ParsedColumn(values, tuple(group[0] for group in groups))


def _are_codes(numbers: pd.Series, others: pd.Series) -> bool:
    """Whether these are codes such as 113803 and A/5 21171, and not amounts with slips."""
    if numbers.empty or others.nunique() < 3 or not matching(numbers, r"\d+").all():
        return False
    is_long = numbers.str.len().median() >= 4
    return bool(is_long and matching(others, r"[A-Z][^a-z]*\d[^a-z]*").mean() > 0.5)


def _word(text: str) -> str:
    word = unicodedata.normalize("NFKC", text).removesuffix(".")
    return word.casefold() if len(word) > 1 else word  # the codes a and A may well differ
