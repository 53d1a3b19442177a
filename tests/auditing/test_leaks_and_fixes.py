import shlex

import numpy as np
import pytest
from torch import nn

from tests import soak
from tests.auditing.federations import QUICK, linear
from vfl_repro import audit_federation
from vfl_repro.analysis.pages.audit import Changes
from vfl_repro.analysis.pages.audit_words import percent
from vfl_repro.auditing.fixes import swapped
from vfl_repro.data import Digits
from vfl_repro.evasion.study import EVASION
from vfl_repro.federation import Finding
from vfl_repro.inference import NoGradients
from vfl_repro.inference.study import LABELS
from vfl_repro.records.doubts import Doubt

SMALL = ["dataset.clients=3", "dataset.samples=300", "model.epochs=3", "model.batch_size=16"]
ANY_PLAN = ["threat.trusted=[1]", "worth=false", "auc_budget=0.5"]


@pytest.fixture(autouse=True)
def partners_stay(monkeypatch, brief_attacks):
    """So short a training is worth little, but its figures must repeat all the same."""
    monkeypatch.setattr("vfl_repro.auditing.fixes.Trials.alone", lambda _: None)
    monkeypatch.setattr("vfl_repro.auditing.plan.Search.can_go_alone", lambda _: False)
    monkeypatch.setattr("vfl_repro.auditing.plan.LEAST_GAIN", -1)
    monkeypatch.setattr("vfl_repro.auditing.plan.KEPT", -1)


def test_a_leak_is_its_studys_and_its_fix_keeps_its_promise(run, monkeypatch):
    monkeypatch.setitem(vars(LABELS), "fixes", LABELS.fixes[:1])
    monkeypatch.setattr("vfl_repro.inference.labels.attacks.HEAD_STEPS", 10)
    record = run("study=audit", *SMALL, "checks=[labels]", *ANY_PLAN)
    alone = run("study=inference", *SMALL, "party=3", "plots=false")
    cells = record.tables["exposure"].query("check == 'labels'")
    assert cells["value"].iloc[1] == alone.metrics["leak_accuracy"]
    assert record.metrics["leak_accuracy"] == cells["value"].max()
    finding = record.tables["findings"].iloc[0]
    assert (finding["check"], finding["status"]) == ("labels", "broken")
    fixed = run(*shlex.split(record.metrics["plan_command"])[1:])
    assert fixed.metrics["leak_accuracy"] == finding["fix_value"] < finding["low"]
    cost = record.metrics["clean_accuracy"] - fixed.metrics["clean_accuracy"]
    assert cost == pytest.approx(finding["cost"])
    changes = Changes(record, fixed).numbers().set_index("id")["change"]
    assert (changes["labels"], changes["features"]) == ("better", "not tested in both")


def test_a_fix_whose_result_is_doubted_promises_no_figure(run, monkeypatch, empty_home):
    shared = {"baseline": 0.1, "samples": 100, "accuracy": 0.9, "balanced_accuracy": 0.9}

    def measure(examination, party):
        if isinstance(examination.defense, NoGradients):
            doubts = [Doubt("no_signal", "The attack gave up.", ["leak_accuracy"])]
            return Finding(
                metric="leak_accuracy", value=0.1, low=0, high=0.2, doubts=doubts, **shared
            )
        return Finding(metric="leak_accuracy", value=1.0, low=0.9, high=1.0, **shared)

    monkeypatch.setitem(vars(LABELS), "fixes", LABELS.fixes[:1])
    monkeypatch.setitem(vars(LABELS), "measure", measure)
    record = run("study=audit", *SMALL, "checks=[labels]", *ANY_PLAN)
    finding = record.tables["findings"].iloc[0]
    assert finding["fix"] == "defense=no_gradients"
    assert finding[["fix_value", "fix_low", "fix_high"]].isna().all()
    assert record.tables["plan_findings"].set_index("id")["status"]["labels"] == "not tested"


@soak.only
def test_a_vote_keeps_its_promise(run, monkeypatch):
    monkeypatch.setitem(vars(EVASION), "fixes", EVASION.fixes[:1])
    job = ["checks=[evasion]", "betas=[]", "threat.corrupt=1", "threat.queries=8", "examples=0"]
    record = run("study=audit", *SMALL, *job, *ANY_PLAN[1:], "pool=30", "threat.trusted=[1,3]")
    finding = record.tables["findings"].set_index("id").loc["any 1"]
    assert finding["fix"] == "defense=bounded_vote"
    fixed = run(*shlex.split(finding["command"])[1:]).metrics
    assert (fixed["robust_accuracy"], fixed["certified_accuracy"]) == (
        finding["fix_value"],
        finding["fix_proved"],
    )


def test_gradients_give_the_rows_away(monkeypatch):
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 1)
    _, _, features, labels = linear([1.0, 1.0], rows=400)
    bottoms = {name: nn.Sequential(nn.Linear(4, 32), nn.ReLU()) for name in features}
    record = audit_federation(
        *(bottoms, nn.Linear(64, 2), features, labels),
        **{"training_features": features, "training_labels": labels, "fixes": False},
        checks=["gradients"],
        threat={"trusted": ["bank"]},
        require={"cell_accuracy": "<0.5"},
    )
    finding = record.tables["findings"].iloc[0]
    assert (finding["id"], finding["status"], finding["party"]) == ("gradients", "broken", "shop")
    assert record.metrics["cell_accuracy"] > 0.9 > record.metrics["baseline_cell_accuracy"]
    assert record.metrics["passed"] is False


def test_a_fix_for_a_leak_is_chosen_on_other_rows():
    data = Digits(clients=1, samples=300).load()
    other = swapped(data)

    def rows(split):
        return {row.tobytes() for row in split.features[0]}

    assert not rows(other.train) & rows(data.train)
    assert not rows(other.test) & rows(data.test)


def test_a_whole_leak_is_broken_even_beside_a_high_baseline():
    leak = {"metric": "leak_auc", "samples": 300}
    assert Finding(value=1.0, low=0.99, high=1.0, baseline=0.97, **leak).status == "broken"
    assert Finding(value=0.7, low=0.68, high=0.72, baseline=0.68, **leak).status == "not broken"


def test_examples_are_real_and_names_stay_text(tmp_path):
    bottoms, top, features, labels = linear([1.0, 1.0], rows=60)
    names = ["<b>bank", "=shop"]
    settings = QUICK | {"examples": 2, "client_names": names, "output_dir": tmp_path}
    record = audit_federation(bottoms, top, features, labels, threat={"queries": 8}, **settings)
    examples = record.tables["examples"].groupby("example")
    assert len(examples) == 2
    for _, edits in examples:
        sample, party = edits["sample"].iloc[0], names.index(edits["party"].iloc[0])
        rows = np.stack([share[sample] for share in features.values()])
        for edit in edits.itertuples():
            rows[party, int(edit.column.split()[1]) - 1] = float(edit.after)
        assert (rows.sum() > 0) != labels[sample]
    page = (tmp_path / "report.html").read_text()
    assert "<b>bank" not in page
    assert "&lt;b&gt;bank" in page


@pytest.mark.parametrize(("share", "text"), [(0.0004, "<0.1%"), (0.996, "99.6%"), (0, "0%")])
def test_a_share_is_never_rounded_to_none_or_all(share, text):
    assert percent(share) == text
