"""study=leakage on the clients' shares of a table or an image."""

import numpy as np
import pandas as pd
import pytest

from vfl_repro.analysis.report import run_report
from vfl_repro.errors import UserError
from vfl_repro.records.record import read_record

SMALL = ["study=leakage", "model=small", "images=24", "batch_size=6", "peer=false", "plots=false"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    generator, path = np.random.default_rng(0), tmp_path_factory.mktemp("table") / "loans.csv"
    frame = {
        "<b>pay</b>": generator.lognormal(8, 0.5, 600).round(2),
        "town": generator.choice(["Ely", "=Rye", "Wells"], 600),
        "children": generator.poisson(1.5, 600),
        "debt": generator.integers(0, 9000, 600) * generator.integers(0, 2, 600),
    }
    pd.DataFrame(frame).assign(late=np.arange(600) % 2).to_csv(path, index=False)
    return ["dataset=table", f"dataset.path={path}", "dataset.label=late", "dataset.clients=2"]


def test_a_table_comes_back_through_batch_norm(run, table, tmp_path):
    run(*SMALL, *table, "inversion.steps=360", folder=tmp_path)
    record = read_record(tmp_path)
    # So few rows say little of a column's mean, which batch norm hides.
    assert record.metrics["anchored_cell_accuracy"] > 0.97
    assert record.metrics["cell_accuracy"] > record.metrics["baseline_cell_accuracy"] + 0.1
    assert record.metrics["label_accuracy"] == 1
    assert record.details["conclusive"]
    assert "Batch norm hides" in " ".join(record.notes)
    assert "other training rows" in record.details["side_knowledge"]

    cells, source = record.tables["cells"], pd.read_csv(table[1].partition("=")[2])
    true, recovered = (cells[cells["kind"] == kind] for kind in ("true", "recovered"))
    for column in ("town", "children"):
        assert true[column].tolist() == recovered[column].tolist()
    assert len(true.round(2).merge(source)) == 24
    page = run_report(record)
    assert "&lt;b&gt;pay&lt;/b&gt;" in page
    assert "=Rye" in page


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=cafe", "Use model=small"),
        ("images=5000", "has only"),
        ("batch_size=1", "batch_statistics=false"),
        ("rounds=2", "Too few rounds"),
        ("inversion=inverting_gradients", "for pixels"),
        ("federation=horizontal", "dataset.clients=1"),
        ("peer=3", "true or false"),
    ],
)
def test_mistakes_are_named(run, table, overrides, message):
    with pytest.raises(UserError, match=message):
        run(*SMALL, *table, overrides)
