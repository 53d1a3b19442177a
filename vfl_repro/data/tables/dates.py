"""Dates as days since 1970, and times of day and durations as hours."""

import datetime
import re
from dataclasses import replace

import numpy as np
import pandas as pd

from vfl_repro.data.names import words
from vfl_repro.data.tables.grid import Grid, matching
from vfl_repro.data.tables.schema import ColumnSchema, DateOrder
from vfl_repro.errors import UserError

MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?i:[a-z]*)"
MONTH_NAME = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
MONTH_NUMBER = r"(?:0?[1-9]|1[0-2])"
YEAR = r"(?:1[89]|2[01])\d\d"
DAY = r"(\d\d?)(?:st|nd|rd|th|\.)?"
WEEKDAY = r"(?:(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
CLOCK = r"\d\d?:\d\d[\d:.]*(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?))?"
WITH_CLOCK = rf"(?:(?:,? |T)({CLOCK}))?"

YEAR_FIRST = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?(?:[ T]{CLOCK})?|\d{{8}}T\d{{4,6}}Z?"
# Each of these has the groups: two parts, the year, the time of day.
IN_NUMBERS = rf"(\d\d?)[-/.](\d\d?)[-/.](\d{{4}}|\d\d){WITH_CLOCK}"
DAY_THEN_MONTH = rf"{WEEKDAY}{DAY}[ /-]?({MONTH})\.?[ ,/-]*(\d{{4}}|\d\d){WITH_CLOCK}"
MONTH_THEN_DAY = rf"{WEEKDAY}({MONTH})\.?[ /-]{DAY},?[ /-](\d{{4}}|\d\d){WITH_CLOCK}"
SHORT_MONTH = rf"({MONTH_NAME})-(\d\d)"  # as spreadsheets show a month
PERIODS = {  # each with the way to write it that pandas reads as its first day
    rf"({YEAR})[-/M]({MONTH_NUMBER})": r"\1-\2-01",
    rf"({MONTH_NUMBER})[-/]({YEAR})": r"\2-\1-01",
    rf"({MONTH})[ /-]({YEAR})": r"1 \1 \2",
    rf"({YEAR})[ /-]({MONTH})": r"1 \2 \1",
    rf"({YEAR})[ -]?Q([1-4])": r"\1Q\2",
    rf"Q([1-4])[ /-]({YEAR})": r"\2Q\1",
}
WEEK = rf"{YEAR}-W(?:0[1-9]|[1-4]\d|5[0-3])"
DATE = "|".join(
    [YEAR_FIRST, IN_NUMBERS, DAY_THEN_MONTH, MONTH_THEN_DAY, SHORT_MONTH, WEEK, *PERIODS]
)

TIME_OF_DAY = (
    r"(?P<hours>\d{1,4})(?::(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?)?"
    r" ?(?P<half>[AaPp][Mm])?"
)
DURATION = r"-?\d+ days?(?:,? \+?\d\d?:\d\d:[\d.]+)?|P(?:\d+D)?T(?:[\d.]+[HMS])+|P\d+D"

BIRTH = re.compile(r"birth|\b(born|dob|bday)\b|geb(urt|oren)|naissance|nacimiento")
LARGEST_STEP = 5  # years: dates that go on past the present in such steps lie in the future
FURTHEST_AHEAD = 15  # years: later ones may as well be a century old


def is_date(cells: pd.Series) -> np.ndarray:
    return matching(cells, DATE)


def is_time(cells: pd.Series) -> np.ndarray:
    on_a_clock = matching(cells, TIME_OF_DAY) & matching(cells, r".*[:Mm].*")
    return on_a_clock | matching(cells, DURATION)


def parse_times(cells: pd.Series) -> np.ndarray:
    """The hours of each cell, or NaN where it is no time."""
    codes, distinct = pd.factorize(cells)
    texts = pd.Series(distinct)
    hours = np.full(len(texts), np.nan)
    lasting = matching(texts, DURATION)
    hours[lasting] = pd.to_timedelta(texts[lasting], errors="coerce") / pd.Timedelta(hours=1)
    on_a_clock = is_time(texts) & ~lasting
    hours[on_a_clock] = [_hours(text) for text in texts[on_a_clock]]
    return hours[codes]


def parse_dates(
    cells: pd.Series, column: ColumnSchema, grid: Grid
) -> tuple[np.ndarray, ColumnSchema]:
    """The days of each cell, or NaN where it is no date, and the column with what they settled."""
    moments = _by_format(cells, column.date_format) if column.date_format else None
    if moments is not None:
        short_year = np.full(len(cells), "%y" in str(column.date_format))
    else:
        column = replace(column, date_order=column.date_order or _find_order(cells, grid))
        moments, short_year = _by_looks(cells, column.date_order)
    short_year &= moments.notna().to_numpy()
    if short_year.any():
        years = moments[short_year].dt.year
        latest = column.latest_year or _find_latest_year(years % 100, column, grid)
        column = replace(column, latest_year=latest)
        shifts = (latest - years) // 100 * 100
        for shift in shifts.unique():
            lines = shifts.index[shifts == shift]
            moments.loc[lines] += pd.DateOffset(years=int(shift))
    days = (moments - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
    return days.to_numpy(np.float64), column


def _hours(text: str) -> float:
    parts = re.fullmatch(TIME_OF_DAY, text)
    assert parts is not None
    hours = int(parts["hours"])
    if parts["half"]:
        hours = hours % 12 + (12 if parts["half"].lower() == "pm" else 0)
    return hours + int(parts["minutes"] or 0) / 60 + float(parts["seconds"] or 0) / 3600


def _by_format(cells: pd.Series, date_format: str) -> pd.Series | None:
    """None if the dates have since been rewritten with the year first, as pandas does."""
    if re.fullmatch(r"(%[YymdHMS])+", date_format):  # as numbers, they lost their leading zeros
        cells = cells.str.zfill(len(datetime.date(2000, 1, 1).strftime(date_format)))
    try:
        moments = pd.to_datetime(cells, format=date_format, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise UserError(
            f"The date format {date_format!r} of the column {cells.name!r} is not valid ({error}). "
            "Write it like '%d/%m/%Y'."
        ) from None
    return None if moments.isna().all() and matching(cells, YEAR_FIRST).all() else moments


def _by_looks(cells: pd.Series, order: DateOrder | None) -> tuple[pd.Series, np.ndarray]:
    """The moments, and which of them were written with a two-digit year."""
    codes, distinct = pd.factorize(cells)
    texts = distinct.to_numpy(object)
    short_year = np.zeros(len(texts), dtype=bool)
    for place in np.flatnonzero(~matching(pd.Series(distinct), YEAR_FIRST)):
        texts[place], short_year[place] = _spell_out(texts[place], order)
    moments = pd.to_datetime(texts, format="mixed", utc=True, errors="coerce")
    return pd.Series(moments[codes], cells.index), short_year[codes]


def _spell_out(text: str, order: DateOrder | None) -> tuple[str, bool]:
    """The date in a form that can be read in only one way, and whether its year had two digits."""
    clock = ""
    if found := re.fullmatch(IN_NUMBERS, text):
        parts = dict(zip(order or "dmy", found.groups(""), strict=False))
        if not 1 <= int(parts["m"]) <= 12:  # pandas would swap it with the day
            return "", False
        year = parts["y"]
        form = f"{{}}-{parts['m']:0>2}-{parts['d']:0>2}"
        clock = found[4]
    elif found := re.fullmatch(DAY_THEN_MONTH, text) or re.fullmatch(MONTH_THEN_DAY, text):
        year = found[3]
        form = f"{found[1]} {found[2]} {{}}"
        clock = found[4]
    elif found := re.fullmatch(SHORT_MONTH, text):
        year = found[2]
        form = f"1 {found[1]} {{}}"
    else:
        return _first_day(text), False
    is_short = len(year) < 4
    date = form.format(2000 + int(year) if is_short else year)
    return f"{date} {clock or ''}".strip(), is_short


def _first_day(period: str) -> str:
    """Of a week, a month or a quarter. Empty if the text is none."""
    if re.fullmatch(WEEK, period):
        return datetime.datetime.strptime(f"{period}-1", "%G-W%V-%u").isoformat()
    for pattern, form in PERIODS.items():
        if found := re.fullmatch(pattern, period):
            return found.expand(form)
    return ""


def _find_order(cells: pd.Series, grid: Grid) -> DateOrder | None:
    """The order that dates such as 31/01/24 prove. None if no cell depends on it."""
    cells = cells[matching(cells, IN_NUMBERS)].drop_duplicates()
    if cells.empty:
        return None
    first, second, third = cells.str.extract(r"(\d+)\D(\d+)\D(\d+)").astype(int).to_numpy().T
    may_start_with_year = (
        matching(cells, r"\d\d\D.*").all()
        and (second <= 12).all()
        and ((third >= 1) & (third <= 31)).all()
    )
    if may_start_with_year and ((first > 31) | (first == 0)).any():
        return "ymd"
    if may_start_with_year and len(set(third)) > 2 * len(set(first)):  # days vary more than years
        raise _order_in_doubt(cells, cells.index[0], "the day or the year", grid)
    day_first = (first > 12).any()
    month_first = (second > 12).any()
    if day_first != month_first:
        return "dmy" if day_first else "mdy"
    if (first == second).all():
        return None
    if not month_first and matching(cells, r"\d+\..*").all():  # no country writes month.day.year
        return "dmy"
    line = cells.index[second > 12 if month_first else first != second][0]
    raise _order_in_doubt(cells, line, "the day or the month", grid)


def _order_in_doubt(cells: pd.Series, line: int, choice: str, grid: Grid) -> UserError:
    return UserError(
        f"{grid.where(line, cells.name)}: the column does not show whether {cells[line]!r} starts "
        f"with {choice}. Give its format, as in 'dataset.dates={{{cells.name}:\"%d/%m/%Y\"}}', or "
        "name the column in dataset.drop."
    )


def _find_latest_year(years: pd.Series, column: ColumnSchema, grid: Grid) -> int:
    """The end of the century in which two-digit years lie.

    They are in the past, unless they go on from the present, as dates of expiry do.
    """
    now = datetime.date.today().year
    last = now
    if not BIRTH.search(words(column.name)):
        for ahead in sorted({(year - now) % 100 for year in years.unique().tolist()}):
            if now + ahead - last <= LARGEST_STEP:
                last = now + ahead
    if last > now + FURTHEST_AHEAD:
        raise UserError(
            f"The column {column.name!r} of {grid.source} has two-digit years, and {last % 100:02} "
            f"could be {last} or {last - 100}. Give the latest year that can occur, as in "
            f"dataset.latest_year={now}."
        )
    first = last - int(((last - years) % 100).max())
    return min(first + 99, last + LARGEST_STEP)  # with room for the years of later files
