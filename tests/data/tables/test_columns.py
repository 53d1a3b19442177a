import datetime
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vfl_repro.data.readers.table import read_table
from vfl_repro.data.tables.columns import ColumnReader
from vfl_repro.data.tables.schema import ColumnSchema
from vfl_repro.data.tables.settle import settle_type
from vfl_repro.errors import UserError


def column(write, cells, separator=";", decimal=None):
    text = f"x{separator}y\n" + "".join(f'"{cell}"{separator}a\n' for cell in cells)
    reader = ColumnReader(read_table(write(text), "y"), decimal)
    return reader.read(settle_type(reader, ColumnSchema("x")))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "1,234", "12,34,567"], [1234.5, 1234, 1234567]),
        (["1.234,5", "1.234", "0,125"], [1234.5, 1234, 0.125]),
        (["1\u00a0234,5", "1'234.5"], [1234.5, 1234.5]),
        (["(12)", "12-", "\u221212", "+12", "１２", "5e+05"], [-12, -12, -12, 12, 12, 5e5]),
        (["$1,200.50", "-$3", "4"], [1200.5, -3, 4]),
        (["12 kg", "3.5 kg"], [12, 3.5]),
        (["12,5%", "3%"], [12.5, 3]),
        (["1", "", "n/a", "#DIV/0!", "?", "None"], [1, *[np.nan] * 5]),
        (["1970-01-02T12:00:00+06:00", "1970-01-11"], [1.25, 10]),
    ],
)
def test_numbers_as_people_write_them(write, cells, values):
    read = column(write, cells)
    assert read.schema.type != "category"
    np.testing.assert_array_equal(read.values, values)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["7", "1,234"], "line 3, column 'x': '1,234' could have decimals or thousands"),
        (["7", "1.234"], "line 3, column 'x': '1.234' could have decimals or thousands"),
        (["01/01/2024", "01/02/2024"], "line 3, column 'x': the column does not show"),
        (["2024-01-01", "2024-02-31"], "line 3, column 'x': '2024-02-31' is not a date"),
        (["1", "2", "about 3"], "line 4, column 'x': 'about 3' is not a number"),
        (["1", "2", "3 k"], "line 4, column 'x': '3 k' is not a number"),
        (["1", "-inf"], "line 3, column 'x': '-inf' is infinite"),
        (["1", "1e999"], "line 3, column 'x': '1e999' is infinite"),
    ],
)
def test_doubt_is_reported_with_line_and_cause(write, cells, message):
    with pytest.raises(UserError, match=re.escape(message)):
        column(write, cells)


def test_the_decimal_setting_settles_the_doubt(write):
    assert column(write, ["1,234"], decimal="point").values == [1234]
    assert column(write, ["1,234"], decimal="comma").values == [1.234]
    assert column(write, ["1.234"], separator=",").values == [1.234]


@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,"]),
)
def test_any_amount_survives_any_convention(write, cents, marks):
    cells = [f"{amount / 100:,.2f}".translate(str.maketrans(",.", marks)) for amount in cents]
    assert column(write, cells).values.tolist() == [amount / 100 for amount in cents]


@pytest.mark.parametrize(
    "form",
    [
        "%d.%m.%y",
        "%d-%m-%y",
        "%m/%d/%y",
        "%d/%m/%Y %H:%M",
        "%d.%m.%Y, %H:%M:%S",
        "%m/%d/%y %I:%M %p",
        "%y-%m-%d",
        "%d-%b-%y",
        "%d%b%Y",
        "%B %d, %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y%m%dT%H%M%S",
    ],
)
def test_dates_as_people_write_them(write, form):
    days = pd.date_range("1958-01-01", "2019-12-31", freq="97D")
    read = column(write, days.strftime(form))
    np.testing.assert_array_equal(read.values, (days - pd.Timestamp("1970")).days)


@pytest.mark.parametrize(
    "cell",
    ["1971-04", "1971/4", "04/1971", "Apr 1971", "April 1971", "Apr-71", "1971Q2", "Q2 1971"],
)
def test_a_month_or_a_quarter_is_its_first_day(write, cell):
    assert column(write, [cell]).values.tolist() == [365 + 90]


def test_times_are_hours(write):
    cells = ["0:30", "12:15 AM", "1:30 pm", "7 PM", "23:59:24", "1 days 06:00:00", "PT1H30M", ""]
    hours = [0.5, 0.25, 13.5, 19, 23.99, 30, 1.5, np.nan]
    np.testing.assert_allclose(column(write, cells).values, hours)


def test_two_digit_years_lie_ahead_only_if_they_go_on_from_the_present(write):
    def written(years):
        return [f"31.01.{year % 100:02}" for year in years]

    now = datetime.date.today().year
    for years in (range(now - 3, now + 9), range(now - 80, now - 20), [now - 90, now - 5]):
        days = pd.to_datetime(column(write, written(years)).values, unit="D")
        assert days.year.tolist() == list(years)
    with pytest.raises(UserError, match=r"dataset\.latest_year"):
        column(write, written(range(now - 3, now + 30)))


def test_a_year_that_may_be_first_is_asked_about(write):
    with pytest.raises(UserError, match=r"the day or the year.*dataset\.dates"):
        column(write, [f"24-01-{day:02}" for day in range(1, 29)])
