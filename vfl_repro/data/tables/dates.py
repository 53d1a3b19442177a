"""Dates in a table, as days since 1970."""

import numpy as np
import pandas as pd

from vfl_repro.data.tables.grid import Grid
from vfl_repro.data.tables.patterns import matching
from vfl_repro.errors import UserError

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
    day_first, month_first = (first > 12).any(), (second > 12).any()
    if day_first != month_first or (first == second).all():
        return bool(day_first)
    if not month_first and matching(cells, r"\d+\..*").all():  # no country writes month.day.year
        return True
    line = cells.index[second > 12 if month_first else first != second][0]
    raise UserError(
        f"{grid.where(line, cells.name)}: the column does not show whether {cells[line]!r} starts "
        "with the day or the month. Write dates as 2024-01-31, or name the column in dataset.drop."
    )
