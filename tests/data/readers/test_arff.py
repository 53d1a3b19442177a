import numpy as np
import pytest

from vfl_repro.data import Table
from vfl_repro.data.readers.table import read_table
from vfl_repro.errors import UserError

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
        ["?", "1", "L'Aquila, 5%", "2024-02-01", "so so"],
        ["-2", "2", "New York", "?", "bad"],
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
        (HEAD + "1,0,Rome,?,good,9\n", "line 10 has 6 cells"),
        (HEAD + "1,0,'Rome,?,good\n", "line 10: a quote is never closed"),
        (HEAD + "1,0,Rome,?,good,{3}\n", "line 10: a row's weight"),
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
