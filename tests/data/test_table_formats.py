"""One table, saved in many ways, gives one result."""

import gzip
import re
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vfl_repro.data import Table
from vfl_repro.data.readers.columns import ColumnReader
from vfl_repro.data.readers.table import read_table
from vfl_repro.errors import UserError


def load(path, **keys):
    return Table(path=path, label="outcome", **keys).load()


def csv(frame, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


SAVED = {
    "tabs": lambda frame: csv(frame, sep="\t"),
    "decimal commas": lambda frame: csv(frame, sep=";", decimal=","),
    "quoted decimal commas": lambda frame: csv(frame, decimal=","),
    "sep line": lambda frame: "sep=|\n" + csv(frame, sep="|"),
    "title": lambda frame: "Loans by outcome,,,,,,\n,,,,,,\n# Exported: today\n" + csv(frame),
    "group names": lambda frame: "Person,,,,,,Outcome\n" + csv(frame),
    "units row": lambda frame: csv(frame).replace("\n", "\nyears,$,kg,,,,\n", 1),
    "total and footer": lambda frame: csv(frame) + "Total,1,2,,,,3\nSource: the bank\n",
    "empty rows": lambda frame: csv(frame).replace("\n", "\n\n  \n,,,,,,\n"),
    "stray spaces": lambda frame: csv(frame, quoting=1).replace('","', '" , "'),
    "trailing separator": lambda frame: csv(frame).replace("\n", ",\n"),
    "joined files": lambda frame: csv(frame[:9]) + csv(frame[9:]),
    "row numbers": lambda frame: frame.to_csv(),
    "windows": lambda frame: csv(frame).replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda frame: csv(frame).replace("\n", "\r"),
    "cp1252": lambda frame: csv(frame).encode("cp1252"),
    "utf-16": lambda frame: csv(frame, sep="\t").encode("utf-16"),
    "utf-16 unmarked": lambda frame: csv(frame).encode("utf-16-le"),
    "decomposed accent": lambda frame: csv(frame).replace(
        "ü", unicodedata.normalize("NFD", "ü"), 1
    ),
    "letter case": lambda frame: csv(frame).replace("Paris", "PARIS.", 1),
    "day first": lambda frame: csv(frame, date_format="%d/%m/%Y"),
    "month first": lambda frame: csv(frame, date_format="%m/%d/%Y"),
    "month names": lambda frame: csv(frame, date_format="%d %b %Y"),
    "gzip": lambda frame: gzip.compress(csv(frame).encode()),
    "parquet": lambda frame: frame.to_parquet(),
    "parquet categories": lambda frame: frame.astype({"city": "category"}).to_parquet(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_reads_like_the_clean_file(form, loans, write, assert_same):
    assert_same(load(write(SAVED[form](loans), "other")), load(write(csv(loans))))


def test_the_sheet_with_the_label_is_found(loans, write, tmp_path, assert_same):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Read me": ["Notes"]}).to_excel(book, sheet_name="notes")
        loans.to_excel(book, sheet_name="2024", index=False, startrow=3, startcol=2)
    clean = load(write(csv(loans)))
    assert_same(load(path), clean)
    with pd.ExcelWriter(path, mode="a") as book:
        loans[:20].to_excel(book, sheet_name="2025", index=False)
    with pytest.raises(UserError, match=r"'2024', '2025'.*dataset\.sheet"):
        load(path)
    assert_same(load(path, sheet=2024), clean)


@pytest.mark.parametrize(
    ("encoding", "label"),
    [("cp1251", "результат"), ("cp932", "審査結果"), ("gb18030", "贷款结果"), ("cp1250", "spłata")],
)
def test_a_legacy_encoding_is_found_and_named(loans, write, encoding, label):
    frame = loans.drop(columns="city").rename(columns={"outcome": label})
    data = Table(path=write(csv(frame).encode(encoding)), label=label).load()
    assert data.class_names == ("bad", "good")
    assert "dataset.encoding" in data.notes[0]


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


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20].rsplit(",", 1)[0], "line 41 has . cells"),
        (lambda text: text.replace("good\n", "good,1\n", 1), r"line \d has 8 cells"),
        (lambda text: text.replace(",good\n", ',"good\n', 1), r"line \d: a quote is never closed"),
        (lambda text: text.replace("age", "city", 1), "two columns called 'city'"),
        (lambda text: text.split("\n")[0], "a header but no rows"),
        (lambda text: "", "is empty"),
        (lambda text: gzip.compress(text.encode())[:-30], "truncated"),
        (lambda text: bytes(range(256)), "not a text file"),
    ],
)
def test_a_damaged_file_is_refused(loans, write, damage, message):
    with pytest.raises(UserError, match=message):
        load(write(damage(csv(loans))))
