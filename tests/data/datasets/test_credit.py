import io
import zipfile

import numpy as np
import pytest

from vfl_repro.data import Credit
from vfl_repro.data.datasets.credit import FEATURES
from vfl_repro.errors import UserError


def test_both_published_files_give_identical_results(shared_data, assert_same):
    first = Credit(root=shared_data).load()
    second = Credit(path=shared_data / "credit/default_of_credit_card_clients.csv.gz").load()
    assert_same(first, second)
    assert first.notes == second.notes == ()
    assert sum(split.labels.sum() for split in (first.train, first.validation, first.test)) == 6636
    assert [share.shape[1] for share in first.train.features] == [4, 4, 3, 3, 3, 3, 3]


def test_the_zipped_workbook_reads_like_the_csv(site, write, monkeypatch, assert_same):
    xlwt = pytest.importorskip("xlwt")
    values = np.random.default_rng(0).integers(-9, 9999, (40, 23)).tolist()
    rows = [["ID", *FEATURES, "default payment next month"]]
    rows += [[number + 1, *row, number % 2] for number, row in enumerate(values)]
    book = xlwt.Workbook()
    sheet = book.add_sheet("Data")
    for line, row in enumerate([["", *(f"X{n}" for n in range(1, 24)), "Y"], *rows]):
        for place, value in enumerate(row):
            sheet.write(line, place, value)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive, archive.open("credit.xls", "w") as file:
        book.save(file)
    monkeypatch.setattr(Credit, "remotes", (site.publish("credit.zip", packed.getvalue()),))
    text = "\n".join(",".join(map(str, row)) for row in rows)
    data = Credit(clients=23).load()
    assert_same(data, Credit(path=write(text), clients=23).load())
    assert data.clients[0].name == "LIMIT_BAL"
    assert "a sample of 40" in data.notes[0]


def test_another_table_is_refused(write, loans):
    with pytest.raises(UserError, match="no column 'default payment next month'"):
        Credit(path=write(loans.to_csv())).load()
