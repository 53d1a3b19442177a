import multiprocessing
import os
import threading

import pandas as pd
import pytest
from torch import nn

from tests.auditing.federations import QUICK, linear
from tests.reference.cases import TABLE, table
from vfl_repro import audit_federation
from vfl_repro.auditing.target import UNDECIDED, Target
from vfl_repro.support.processes import can_fork
from vfl_repro.support.progress import OutOfTimeError

pytestmark = pytest.mark.skipif(not can_fork(), reason="this machine cannot fork safely")
CONNECTION = threading.Lock()
THREAT = {"queries": 8, "trusted": ["bank"], "clip": True}


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr("vfl_repro.evasion.certificates.branching.MAX_SPLITS", 1)
    monkeypatch.setattr("vfl_repro.auditing.ranking.HALVINGS", 1)
    monkeypatch.setattr("vfl_repro.evasion.student.STEPS_PER_VALUE", 1)
    monkeypatch.setattr("vfl_repro.evasion.student.ROWS", 256)
    monkeypatch.setattr("vfl_repro.evasion.worst_case.LONGER_SEARCHES", (10,))


def audited(model, workers, **settings):
    given = QUICK | {"training_features": model[2], "threat": THREAT} | settings
    return audit_federation(*model, workers=workers, **given)


@pytest.fixture
def attackers(monkeypatch, tmp_path):
    """A function that gives the processes in which samples were attacked."""
    attack = Target._outcomes

    def noted(self, threat, rows):
        (tmp_path / f"{os.getpid()}.process").touch()
        return attack(self, threat, rows)

    monkeypatch.setattr(Target, "_outcomes", noted)
    return lambda: {int(path.stem) for path in tmp_path.glob("*.process")}


def test_any_number_of_workers_gives_the_same_record(run, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    table().head(200).to_csv("table.csv", index=False)
    job = f"{TABLE} study=audit model.epochs=2 threat.queries=4 threat.corrupt=1 betas=[] pool=10"
    job += " checks=[evasion,labels] examples=1 worth=false fixes=false plots=false"
    records = []
    for workers in (1, 4):
        monkeypatch.setenv("VFL_REPRO_HOME", str(tmp_path / str(workers)))
        records.append(run(*job.split(), f"workers={workers}"))
    one, four = records
    assert one.metrics | {"seconds": 0} == four.metrics | {"seconds": 0}
    assert one.rounds.equals(four.rounds)
    assert one.tables.keys() == four.tables.keys()
    for name, rows in one.tables.items():
        pd.testing.assert_frame_equal(rows, four.tables[name], check_exact=True)
    assert not multiprocessing.active_children()


def test_workers_do_all_the_attacks_even_without_a_cache(attackers, monkeypatch, tmp_path, capsys):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("VFL_REPRO_HOME", str(tmp_path / "a file" / "cache"))
    findings = audited(linear([1.0, 0.4], rows=400), workers=2).tables["findings"]
    assert attackers()
    assert os.getpid() not in attackers()
    lines = capsys.readouterr().err.splitlines()
    told = [line for line in lines if "] Broken: shop, " in line]
    assert len(told) == (findings["status"] == "broken").sum() == 3


def test_a_model_that_may_hold_a_connection_is_not_copied(attackers, empty_home):
    class Remote(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, joined):
            with CONNECTION:
                return self.net(joined)

    bottoms, top, features, labels = linear([1.0, 0.4], rows=40)
    audited((bottoms, Remote(top), features, labels), workers=2)
    assert attackers() == {os.getpid()}


def test_what_was_finished_beyond_a_stopped_task_is_reported(empty_home, monkeypatch):
    attack = Target._outcomes

    def slow_for_anything(self, threat, rows):
        if threat.reach == "any":
            raise OutOfTimeError
        return attack(self, threat, rows)

    monkeypatch.setattr(Target, "_outcomes", slow_for_anything)
    record = audited(linear([1.0, 0.4], rows=100), workers=2, require={"robust_accuracy": ">=0"})
    assert record.metrics["out_of_time"]
    assert record.metrics["passed"] is False
    assert (record.tables["findings"]["status"] == "broken").sum() == 2


@pytest.mark.parametrize("workers", [1, 2])
def test_a_flip_that_was_refuted_under_one_threat_is_a_doubt_under_the_next(
    empty_home, monkeypatch, workers
):
    def undecided(self, threat, rows):
        found = {"doubts": [], "gaps": [], "provable": False}
        refuted = rows[:1] if threat.reach == "any" else []
        return found | {"outcomes": [UNDECIDED] * len(rows), "refuted": refuted}

    monkeypatch.setattr(Target, "_outcomes", undecided)
    findings = audited(linear([1.0, 0.4], rows=40), workers).tables["findings"]
    assert set(findings["status"]) == {"not tested"}
