import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vfl_repro.data.readers.table import read_table
from vfl_repro.data.tables.columns import ColumnReader
from vfl_repro.errors import UserError


def column(write, cells, separator=";", decimal=None):
    text = f"x{separator}y\n" + "".join(f'"{cell}"{separator}a\n' for cell in cells)
    return ColumnReader(read_table(write(text), "y"), decimal).read("x")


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
    assert read.categories is None
    np.testing.assert_array_equal(read.values, values)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["7", "1,234"], "line 3, column 'x': '1,234' could have decimals or thousands"),
        (["7", "1.234"], "line 3, column 'x': '1.234' could have decimals or thousands"),
        (["01/01/2024", "01/02/2024"], "line 3, column 'x': the column does not show"),
        (["2024-01-01", "2024-02-31"], "line 3, column 'x': '2024-02-31' is no date"),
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
