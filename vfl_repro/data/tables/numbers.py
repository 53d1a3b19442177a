"""Numbers as people write them: 1,234.5 or 1.234,5 or (12) or $7.

Dates in a table, as days since 1970.
"""

import re
import unicodedata
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa

from vfl_repro.data.tables.grid import TEXT, Grid, matching
from vfl_repro.errors import UserError

PLAIN = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?i:inf|infinity))"
EITHER_WAY = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
EXPONENT = r"(?:[eE][+-]?\d+)?"
STYLES = {  # each decimal mark's numbers, with thousands in threes or in Indian groups
    "point": rf"[+-]?(?:[1-9]\d{{0,2}}(?:,\d{{2,3}})*,\d{{3}}|\d+)?(?:\.\d*)?{EXPONENT}",
    "comma": rf"[+-]?(?:[1-9]\d{{0,2}}(?:\.\d{{3}})+|\d+)?(?:,\d+)?{EXPONENT}",
}
LONGEST_NUMBER = 100  # characters
MONEY = r"[$€£¥₹₩₽]"
WITH_UNIT = re.compile(
    rf"(?P<sign>[+-]?)(?P<before>(?:[A-Z]{{0,2}}{MONEY})?) ?(?P<number>[+-]?[\d.,]*\d) ?"
    rf"(?P<after>(?:{MONEY}|%|(?<= )[^\W\d_]{{1,8}}|kg|km|cm|mm|mg|ml|ms|°[CF]?)?)"
)


def plain_numbers(cells: pd.Series, chosen: str | None) -> np.ndarray | None:
    """The quick way through the usual column: all numbers, and none of them in doubt."""
    if not matching(cells, PLAIN).all():
        return None
    doubtful = matching(cells, EITHER_WAY)
    if doubtful.any():
        point_is_proven = cells[~doubtful].str.contains(".", regex=False).any()
        if chosen == "comma" or not point_is_proven:
            return None
    return _floats(cells)


def spell_numbers(cells: pd.Series) -> pd.Series:
    """Cells with ordinary digits and signs, and without a unit that all the numbers share."""
    odd = ~matching(cells, PLAIN)
    if not odd.any():
        return cells
    codes, distinct = pd.factorize(cells[odd])
    texts = [_ordinary(text) if len(text) <= LONGEST_NUMBER else text for text in distinct]
    found = [WITH_UNIT.fullmatch(text) for text in texts]
    units = {(match["before"], match["after"]) for match in found if match} - {("", "")}
    # Beside bare numbers, "5 k" is no 5, but "$5" is.
    bare = not odd.all() or any(m and not m["before"] + m["after"] for m in found)
    if len(units) == 1 and (not bare or re.search(MONEY, "".join(*units))):
        texts = [m["sign"] + m["number"] if m else t for m, t in zip(found, texts, strict=True)]
    spelled = cells.copy()
    spelled[odd] = pd.array(texts, dtype=TEXT)[codes]
    return spelled


def _ordinary(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("∞", "inf")
    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)  # of other scripts
    if re.fullmatch(r"\D{0,3}\d{1,3}([ '’]\d{3})+([.,]\d+)?\D{0,9}", text):
        text = re.sub(r"(?<=\d)[ '’](?=\d)", "", text)
    if negative := re.fullmatch(r"\((.*\d.*)\)|([^-]*\d)-", text):
        return "-" + (negative[1] or negative[2])
    return text


def decimal_marks(spelled: pd.Series) -> set[str]:
    """The decimal marks that these cells prove, as 0.5 and 1,234,567 prove the point."""
    marked = spelled[matching(spelled, ".*[.,].*") & ~matching(spelled, EITHER_WAY)]
    return {mark for mark in STYLES if _fits(marked, mark).any()}


def _fits(spelled: pd.Series, mark: str) -> np.ndarray:
    has_digit = matching(spelled, r"[+-]?[.,]?\d.*")
    return matching(spelled, STYLES[mark]) & has_digit


def is_number(spelled: pd.Series) -> np.ndarray:
    numeric = matching(spelled, PLAIN)
    return numeric if numeric.all() else numeric | _fits(spelled, "point") | _fits(spelled, "comma")


def parse_numbers(
    spelled: pd.Series, grid: Grid, chosen: str | None, proven: Callable[[], set[str]]
) -> np.ndarray:
    """The values of cells that are all numbers. `proven` gives the marks of the whole file."""
    doubtful = matching(spelled, EITHER_WAY)
    with_comma = _fits(spelled, "comma") & ~_fits(spelled, "point")
    if doubtful.any():
        marks = {chosen} if chosen else decimal_marks(spelled) or proven()
        commas = spelled[doubtful].str.contains(",")
        if len(marks) != 1 and grid.decimal and not commas.any():
            marks = {grid.decimal}
        if len(marks) != 1:
            line = commas.idxmax()
            raise UserError(
                f"{grid.where(line, spelled.name)}: {spelled[line]!r} could have decimals or "
                "thousands. Say which mark starts decimals: dataset.decimal=point or comma."
            )
        with_comma = with_comma | (doubtful & (marks == {"comma"}))
    plain = spelled.str.replace(",", "")
    if with_comma.any():
        plain[with_comma] = spelled[with_comma].str.replace(".", "").str.replace(",", ".")
    return _floats(plain)


def _floats(plain: pd.Series) -> np.ndarray:
    return pa.array(plain.array).cast(pa.float64()).to_numpy(zero_copy_only=False)


MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
IN_WORDS = rf"\d\d?[ -]{MONTH}[ -]\d\d(?:\d\d)?|{MONTH} \d\d?,? \d{{4}}"
TIME = r"(?:[ T]\d\d?:\d\d[\d:.]*(?: ?[AP]M)?(?: ?(?:Z|UTC|[+-]\d\d:?\d\d))?)?"


def is_date(cells: pd.Series) -> np.ndarray:
    return matching(cells, f"(?:{YEAR_FIRST}|{YEAR_LAST}|{IN_WORDS}){TIME}")


def parse_dates(cells: pd.Series, grid: Grid) -> np.ndarray:
    """The values of cells that all look like dates, if they show whether day or month is first."""
    year_last = matching(cells, f"(?:{YEAR_LAST}){TIME}")
    day_first = year_last.any() and _day_comes_first(cells[year_last], grid)
    days = np.empty(len(cells))
    for chosen, first in ((year_last, day_first), (~year_last, False)):
        moments = pd.to_datetime(
            cells[chosen], format="mixed", dayfirst=first, utc=True, errors="coerce"
        )
        days[chosen] = (moments - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
    if np.isnan(days).any():
        line = cells.index[np.isnan(days)][0]
        raise UserError(f"{grid.where(line, cells.name)}: {cells[line]!r} is no date. Correct it.")
    return days


def _day_comes_first(cells: pd.Series, grid: Grid) -> bool:
    first, second = cells.str.extract(r"(\d+)\D(\d+)").astype(int).to_numpy().T
    day_first = (first > 12).any()
    month_first = (second > 12).any()
    if day_first != month_first or (first == second).all():
        return bool(day_first)
    if not month_first and matching(cells, r"\d+\..*").all():  # no country writes month.day.year
        return True
    line = cells.index[second > 12 if month_first else first != second][0]
    raise UserError(
        f"{grid.where(line, cells.name)}: the column does not show whether {cells[line]!r} starts "
        "with the day or the month. Write dates as 2024-01-31, or name the column in dataset.drop."
    )
