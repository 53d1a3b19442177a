import numpy as np
import pandas as pd
import torch

from vfl_repro.auditing.examples import _changes
from vfl_repro.data.types import Client, Coding
from vfl_repro.records.tables import read_table, text_columns, write_table

CLIENT = Client(
    "bank", holds=("balance", "grade"), codings=(Coding(), Coding(categories=("-1", "3.10")))
)


def changes(before, after, rounded=True):
    return _changes(CLIENT, [torch.tensor(before)], [torch.tensor(after)], rounded)[1]


def test_numbers_stay_numbers_in_the_file_and_categories_stay_text(tmp_path):
    table = pd.DataFrame(changes([-2.5, 1, 0], [-12345.6, 0, 1]))
    path = tmp_path / "examples.csv"
    write_table(path, table)
    assert path.read_text().splitlines()[1:] == ["balance,-2.5,-12346", "grade,'-1,3.10"]
    assert read_table(path, text_columns(table))["after"][1] == "3.10"


def test_a_number_for_trees_keeps_every_digit_and_a_missing_one_is_named():
    (change,) = changes([np.nan, 1, 0], [4999.9995, 1, 0], rounded=False)
    assert (change["before"], change["after"]) == ("(empty)", 4999.9995)
