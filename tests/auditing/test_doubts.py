"""A number that may read too safe is withheld, and no gate passes on it."""

import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from tests import commands
from tests.auditing.federations import QUICK, linear
from vfl_repro import audit_federation, audit_inference
from vfl_repro.federation import Finding
from vfl_repro.records import Check, Doubt, Metric, doubts_of

UNTOUCHABLE = {"trusted": ["bank"], "reach": "bounded", "beta": 1e-6, "queries": 8}


def audited(bottoms, top, features, labels, **settings):
    training = {"training_features": features, "training_labels": labels}
    settings = QUICK | {"threat": UNTOUCHABLE, "pool": 10} | training | settings
    return audit_federation(bottoms, top, features, labels, **settings)


def kinds(record):
    return {doubt.kind for doubt in doubts_of(record)}


def with_few_of_class_one(count):
    bottoms, top, features, labels = linear([1.0, 1.0], rows=200)
    kept = (labels == 0) | ((labels == 1).cumsum(0) <= count)
    return bottoms, top, {name: share[kept] for name, share in features.items()}, labels[kept]


@pytest.mark.parametrize(("count", "kind"), [(0, "missing_class"), (3, "few_samples")])
def test_a_class_without_enough_test_rows_withholds_only_the_balanced_figures(count, kind):
    require = {"balanced_accuracy": ">=0.5", "certified_accuracy": ">=0.5"}
    record = audited(*with_few_of_class_one(count), require=require)
    assert kinds(record) == {kind}
    assert [verdict["passed"] for verdict in record.details["gate"]] == [False, True]
    assert record.metrics["balanced_accuracy"] is None
    assert record.metrics["balanced_certified_accuracy"] is None
    status = record.tables["findings"].set_index("id")["status"]["bounded 1"]
    assert status == ("proved safe" if count else "not tested")


def test_a_model_with_one_answer_is_not_proved_safe():
    bottoms, _, features, labels = linear([1.0, 1.0], rows=100)
    top = nn.Linear(8, 2)
    top.weight.data *= 0.01
    top.bias.data = torch.tensor([5.0, 0.0])
    record = audited(bottoms, top, features, labels)
    assert "proved safe" not in set(record.tables["exposure"]["status"])


def own_check(**figures):
    def measure(examination, party):
        return Finding(**{"metric": "harm", "baseline": 0.5, "samples": 100} | figures)

    metrics = [Metric("harm", worse="higher")]
    return Check(name="own", title="Harm", assumption="harms", metrics=metrics, measure=measure)


@pytest.mark.parametrize(
    ("figures", "status", "passed"),
    [
        ({"low": 0.45, "high": 0.55}, "not broken", True),
        ({"low": 0.2, "high": 0.8}, "not tested", False),
        ({"low": 0.45, "high": 0.55, "doubts": [Doubt("own", "?", ["harm"])]}, "not tested", False),
    ],
)
def test_a_doubt_makes_a_finding_untested_and_fails_its_gate(figures, status, passed):
    checks = [own_check(value=0.5, **figures)]
    record = audited(*linear([1.0, 1.0], rows=60), checks=checks, require={"harm": "<0.99"})
    assert record.tables["findings"].set_index("id")["status"]["own"] == status
    assert record.metrics["passed"] is passed
    assert record.metrics["harm"] == (0.5 if passed else None)


@pytest.mark.parametrize("kind", ["auc", "accuracy"])
def test_a_taught_reader_that_beats_the_attacks_withholds_the_leak(kind, monkeypatch):
    monkeypatch.setattr("vfl_repro.inference.labels.leak.probe", lambda *_: {kind: 2.0})
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 1)
    model = linear([1.0, 1.0], rows=100)
    record = audited(*model, checks=["labels"], require={f"leak_{kind}": "<=1"})
    assert "beaten" in kinds(record)
    assert record.metrics[f"leak_{kind}"] is None
    assert not record.metrics["passed"]
    alone = audit_inference(*model, epochs=1)
    assert alone.metrics[f"leak_{kind}"] is None
    assert alone.metrics[f"attack_{kind}"] > 0.9


@pytest.fixture
def parties(tmp_path):
    rng = np.random.default_rng(0)
    bank = pd.DataFrame({"id": [f"C{number}" for number in range(200)]})
    bank["income"] = rng.normal(size=200)
    shop = bank[["id"]].assign(town=rng.choice(["Privatown", "Secretville"], 200))
    bank["cost_${k}"] = np.where(bank["income"] + 2 * (shop["town"] == "Privatown") > 1, "a", "b")
    bank.to_csv(tmp_path / "bank.csv", index=False)
    shop.to_csv(tmp_path / "shop.csv", index=False)
    files = f"dataset.files={{bank:'{tmp_path}/bank.csv',shop:'{tmp_path}/shop.csv'}}"
    data = "dataset=parties", files, "dataset.id=id", r'dataset.label="cost_\${k}"'
    quick = "model.epochs=5", "model.learning_rate=0.02", "pool=10", "threat.queries=8", "betas=[]"
    return "study=audit", *data, *quick


@pytest.mark.parametrize("on_page", [False, True])
def test_the_label_s_holder_is_trusted_and_rows_stay_off_the_page(on_page, parties, run, tmp_path):
    settings = "checks=[evasion]", "fixes=false", f"examples_on_page={on_page}"
    record = run(*parties, *settings, folder=tmp_path / "run")
    assert record.details["untrusted"] == ["shop"]
    assert "Privatown" in (tmp_path / "run/examples.csv").read_text()
    assert ("Privatown" in (tmp_path / "run/report.html").read_text()) == on_page


def test_a_suggested_command_keeps_an_escaped_name(parties, tmp_path):
    settings = "checks=[labels]", "auc_budget=0.5", "worth=false", "logger=none", "plots=false"
    commands.command(*parties, *settings, "hydra.run.dir=run", cwd=tmp_path)
    (command,) = pd.read_csv(tmp_path / "run/findings.csv")["command"].dropna()
    assert r'dataset.label="cost_\${k}"' in shlex.split(command)
