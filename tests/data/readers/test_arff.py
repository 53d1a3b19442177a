import numpy as np
import pandas as pd
import pytest

from vfl_repro.data import Table
from vfl_repro.data.readers.table import read_table
from vfl_repro.errors import UserError

EPOCH = pd.Timestamp("1970")
HEAD = """% Loans, by outcome
@RELATION 'loans 2024'

@attribute\t'yearly pay' NUMERIC
@attribute plan {0,1,2}  % a code
@attribute city string
@attribute joined date "yyyy-MM-dd"
@attribute outcome{good, 'so so', "bad"}
@data
"""


def test_values_are_read_however_they_are_quoted(write):
    rows = """1.5,0,Zürich,2024-01-31,good
        % a remark
        ?, 1, 'L\\'Aquila, 5%', "2024-02-01", 'so so'  % another
        -2\t2\t"New York"\t?\tbad
        {0 7, 2 'São Paulo'}
        {}
    """
    grid = read_table(write((HEAD + rows).replace("\n", "\r\n").encode("utf-16")), "outcome")
    assert list(grid.cells.columns) == ["yearly pay", "plan", "city", "joined", "outcome"]
    assert grid.cells.index.tolist() == [10, 12, 13, 14, 15]
    assert grid.cells.to_numpy().tolist() == [
        ["1.5", "0", "Zürich", "2024-01-31", "good"],
        ["", "1", "L'Aquila, 5%", "2024-02-01", "so so"],
        ["-2", "2", "New York", "", "bad"],
        ["7", "0", "São Paulo", "", "good"],
        ["0", "0", "", "", "good"],
    ]


def test_declared_codes_are_categories(write, assert_same):
    rows = "".join(
        f"{n * n},{n % 3},Rome,2024-01-{n % 9 + 1:02},{['good', 'bad'][n % 2]}\n" for n in range(30)
    )
    table = write("yearly pay,plan,city,joined,outcome\n" + rows)
    data = Table(path=write(HEAD + rows, "a.arff"), label="outcome").load()
    assert_same(data, Table(path=table, label="outcome", categorical="plan").load())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "1,0,Rome\n", "line 10 has 3 values for 5"),
        (HEAD + "1,0,Rome,?,good,9\n", "line 10 has 6 values for 5"),
        (HEAD + "1,0,'Rome,?,good\n", "line 10: a quote is never closed"),
        (HEAD + "1,0,Rome,?,good,{3}\n", "line 10: a row's weight"),
        (HEAD + "1,0,Rome,?,Good\n", "line 10, column 'outcome': 'Good' is not among the declared"),
        (HEAD.replace("MM-dd", "ww"), "line 7: 'ww' in the date format"),
        (HEAD + "{5 1}\n", "line 10: .*indices from 0 to 4"),
        (HEAD.replace("string", "relational"), "line 6: expected @data, or @attribute"),
        (HEAD, "a header but no rows"),
        pytest.param(
            "@attribute a real\n" * 10_000 + "@data\n" + "{}\n" * 60_000, "size limit", id="huge"
        ),
        ("@relation a\n", "declares no @attribute"),
    ],
)
def test_a_damaged_file_is_refused(write, text, message):
    with pytest.raises(UserError, match=message):
        Table(path=write(text), label="outcome").load()


def test_german_credit(shared_data):
    data = Table(path=shared_data / "tables/credit-g.arff", label="class").load()
    assert sum(len(client.holds) for client in data.clients) == 20
    assert (data.class_names, np.bincount(data.test.labels).tolist()) == (
        ("bad", "good"),
        [75, 175],
    )
    assert data.notes == ()


def test_only_a_bare_question_mark_is_missing(write):
    values = ["NA", "'?'", "-", "null", "mean", "1.0", "1"]
    rows = [f"{number / 3},{value}" for number, value in enumerate([*values * 6, "?", "mean"])]
    head = f"@attribute size real\n@attribute y {{{','.join(values)}}}\n@data\n"
    data = Table(path=write(head + "\n".join(rows)), label="y", clients=1).load()
    assert sorted(data.class_names) == sorted(value.strip("'") for value in values)
    assert len(data.train) + len(data.validation) + len(data.test) == 43


@pytest.mark.parametrize(
    ("java", "python"),
    [("ddMMyyyy", "%d%m%Y"), ("MM/dd/yy", "%m/%d/%y"), ("yyyy-dd-MM'T'HH:mm", "%Y-%d-%mT%H:%M")],
)
def test_a_date_is_read_in_its_declared_format(write, java, python):
    days = pd.to_datetime([f"{1960 + step}-{step % 12 + 1}-{step % 7 + 1}" for step in range(40)])
    rows = [f"{day:{python}},{'ab'[number % 2]}" for number, day in enumerate(days)]
    path = write(f'@attribute on date "{java}"\n@attribute y {{a,b}}\n@data\n' + "\n".join(rows))
    schema = Table(path=path, label="y", clients=1, scale=False).load().schema
    rows = [f"{day:%d/%m/%y},a" for day in days]
    head = '@attribute on date "dd/MM/yy"\n@attribute y {a,b}\n@data\n'
    saved_another_way = write(head + "\n".join(rows), "later.arff")
    for table in (path, saved_another_way, pd.DataFrame({"on": days})):
        assert schema.apply(table).features["on"][:, 0].tolist() == list((days - EPOCH).days)


def test_the_vowels_have_eleven_classes(shared_data, write):
    path = shared_data / "tables/vowel.arff"
    assert len(Table(path=path, label="Class").load().class_names) == 11
    as_csv = write(read_table(path, "Class").cells.to_csv(index=False))
    assert len(Table(path=as_csv, label="Class").load().class_names) == 11
