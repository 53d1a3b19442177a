import pandas as pd
import pytest

from tests.auditing.federations import QUICK, linear
from vfl_repro import UserError, audit_federation
from vfl_repro.auditing.judge import Reading, verdict_on
from vfl_repro.auditing.study import AuditStudy
from vfl_repro.auditing.target import Target
from vfl_repro.studies.configs import compose
from vfl_repro.studies.runner import reasons_to_redo
from vfl_repro.support.progress import OutOfTimeError

THREAT = {"clip": True, "trusted": ["bank"], "queries": 16}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ('+require={robust_acuracy:">=0.5"}', "Did you mean 'robust_accuracy'"),
        ("+require={robust_accuracy:0.5}", "Give >=, <=, > or <"),
        ('+require={leak_auc:"<=70"}', "Write 50% as 0.5"),
        ('+requires={leak_auc:"<=0.7"}', "Did you mean 'require'"),
        ("checks=[label]", "Did you mean 'labels'"),
        ("threat.beta=0", "above 0"),
        ("minutes=0", "above 0"),
    ],
)
def test_a_mistake_is_refused_before_the_data_is_read(override, message, run):
    with pytest.raises(UserError, match=message):
        run("study=audit", "dataset=credit", "dataset.path=nowhere", override)


def test_no_other_study_ignores_a_requirement(run):
    with pytest.raises(UserError, match="checks no requirement"):
        run("study=simulation", '+require={regret:"<=1"}')


def test_a_defence_that_only_acts_on_answers_is_refused(run):
    with pytest.raises(UserError, match="cannot take the defence Smoothing"):
        run("study=audit", "defense=smoothing")


@pytest.mark.parametrize(
    ("readings", "passed"),
    [
        ([Reading(0.6), Reading(0.7)], True),
        ([Reading(0.6), Reading(0.8)], False),
        ([Reading(0.6), Reading(None)], False),
        ([Reading(0.6), Reading(0.6, "Unfinished.")], False),
        ([Reading(0.6), Reading(float("nan"))], False),
        ([], False),
    ],
)
def test_only_a_whole_and_trusted_measurement_passes(readings, passed):
    (requirement,) = AuditStudy(require={"leak_auc": "<= 0.7"}).requirements
    assert verdict_on(requirement, readings)["passed"] is passed


def test_a_budget_that_ran_out_reads_as_untested(run, tmp_path):
    job = ["study=audit", "model.epochs=2", "minutes=1e-6", '+require={clean_accuracy:">=0"}']
    record = run(*job, folder=tmp_path)
    assert set(record.tables["findings"]["status"]) == {"not tested"}
    assert set(record.tables["exposure"]["status"]) == {"not tested"}
    assert record.metrics["passed"] is False
    assert "this audit is unfinished" in (tmp_path / "report.html").read_text()
    config = compose([*job, "logger=none"])[0]
    assert reasons_to_redo(config, tmp_path) == ["its time budget ran out"]


def test_a_stopped_audit_resumes_and_ends_as_an_unbroken_one(empty_home, monkeypatch, tmp_path):
    model, attack, calls, allowed = linear([1.0, 0.4], rows=1000), Target._outcomes, [], [1]

    def counted(self, threat, rows):
        if len(calls) >= allowed[0]:
            raise OutOfTimeError
        calls.append(len(rows))
        return attack(self, threat, rows)

    def audited():
        settings = QUICK | {"training_features": model[2], "require": {"robust_accuracy": ">=0"}}
        return audit_federation(*model, threat=THREAT, **settings)

    monkeypatch.setattr(Target, "_outcomes", counted)
    stopped = audited()
    assert stopped.metrics["robust_accuracy"] > 0
    assert stopped.metrics["passed"] is False
    allowed[0] = 100
    resumed, both = audited(), calls.copy()
    monkeypatch.setenv("VFL_REPRO_HOME", str(tmp_path / "other"))
    calls.clear()
    pd.testing.assert_frame_equal(resumed.tables["findings"], audited().tables["findings"])
    assert both == calls
    assert resumed.metrics["passed"]
