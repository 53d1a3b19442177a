"""An audit's record tells its parts apart, and outlives its report."""

import pytest
import torch

from tests.auditing.models import plain_model, quick_audit
from vfl_repro import read_record
from vfl_repro.analysis.grouping import group_runs
from vfl_repro.bandits import FixedArm, ThompsonSampling
from vfl_repro.evasion import Server, Smoothing

MODEL, OTHER = plain_model(), plain_model(seed=1)


class Tempered(Server):
    def __init__(self, temperature):
        self._temperature = temperature

    def reply(self, queries):
        return (self.scores(queries) / self._temperature).log_softmax(1)


def function(top):
    return lambda rows: top(torch.from_numpy(rows)).softmax(1).numpy()


def smoothed(model):
    return {"defense": Smoothing(votes=1), "training_features": model["features"]}


@pytest.mark.parametrize(
    ("one", "another"),
    [
        ({}, {"bottoms": OTHER["bottoms"]}),
        ({"top": function(MODEL["top"])}, {"top": function(OTHER["top"])}),
        ({"bandit": ThompsonSampling()}, {"bandit": ThompsonSampling("std")}),
        ({"bandit": FixedArm(clients=[1, 2])}, {"bandit": FixedArm(clients=[1, 3])}),
        ({"defense": Tempered(1)}, {"defense": Tempered(2)}),
        (smoothed(MODEL), smoothed(OTHER)),
    ],
)
def test_a_report_groups_seeds_but_not_different_parts(one, another):
    changes = [one, one | {"seed": 1}, another | {"seed": 2}]
    records = [quick_audit(MODEL, rounds=1, **change) for change in changes]
    assert [len(group.runs) for group in group_runs(records)] == [2, 1]


def test_a_failing_report_loses_no_record(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("vfl_repro.analysis.report.run_report", lambda *_: 1 / 0)
    record = quick_audit(MODEL, output_dir=tmp_path)
    assert read_record(tmp_path).metrics == record.metrics
    assert "its report is not complete" in caplog.text
