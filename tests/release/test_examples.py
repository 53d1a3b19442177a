"""The second release's Python examples, run as written.

Those of audit.md, extending.md, leakage.md and own-model.md are unchanged: see test_guides.py.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.examples import python_blocks
from vfl_repro.inference import InferenceDefense, LabelAttack

RELEASE = Path(__file__).parent / "279bccc"


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Run a page's Python blocks, and return the names that they define."""
    monkeypatch.chdir(tmp_path)

    def example(page):
        names = {}
        for code in python_blocks(RELEASE / "guides" / page):
            exec(code, names)
        return names

    return example


def test_the_inference_examples(example):
    names = example("inference.md")
    metrics = names["record"].metrics
    assert metrics["leak_auc"] > metrics["leak_auc_baseline"] + 0.1
    assert isinstance(names["LastEpoch"](), LabelAttack)
    defense = names["SignsOnly"]()
    assert isinstance(defense, InferenceDefense)
    protected = defense.protect_gradient(torch.tensor([1.0, -3.0]), None, 0, None)
    assert protected.tolist() == [2, -2]


def test_the_table_example(example):
    table = pd.DataFrame(np.random.default_rng(0).random((40, 3)), columns=["a", "b", "c"])
    table.assign(outcome=["paid", "lost"] * 20).to_csv("loans.csv", index=False)
    data = example("own-data.md")["data"]
    assert [share.shape for share in data.train.features] == [(24, 1)] * 3


def test_the_export_example(example, run, capsys):
    threat = ["threat.reach=any", "threat.corrupt=1", "threat.queries=100"]
    short = ["model.epochs=2", "rounds=2", "pool=16", "plots=false"]
    record = run(*threat, *short, "export=out", "evidence=out")
    capsys.readouterr()
    replayed = example("robustness.md")["table"]
    assert float(capsys.readouterr().out.split()[0]) == record.metrics["clean_accuracy"]
    assert set(replayed["flipped"]) == {True}
