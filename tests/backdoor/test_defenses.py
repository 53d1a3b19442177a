"""The filters, how they are scored, and the audit's check."""

import pytest
import torch
from torch import nn

from tests.backdoor.made_up import backdoor, measured, small_subject
from vfl_repro.analysis.report import run_report
from vfl_repro.auditing.study import AuditStudy
from vfl_repro.backdoor import OutlierFilter, SeparateVote, Swap, Unanimity, Vflip
from vfl_repro.backdoor.controls import Attacks
from vfl_repro.errors import UserError
from vfl_repro.evasion import Smoothing
from vfl_repro.evasion.worst_case import UnsoundError
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.records.declaration import Context
from vfl_repro.records.tracking import Tracker


@pytest.fixture(scope="module")
def sent():
    """Three clients that send noisy copies of the same two values."""
    generator = torch.Generator().manual_seed(0)
    shared = torch.randn(1000, 2, generator=generator)
    return [shared + 0.1 * torch.randn(1000, 2, generator=generator) for _ in range(3)]


def test_the_outlier_filter_replaces_the_stated_share_and_all_that_is_far_out(sent):
    top = OutlierFilter(0.9).calibrated(nn.Identity(), lambda: sent)
    honest = torch.cat(sent, dim=1)
    assert (top(honest) != honest).float().mean() == pytest.approx(0.1, abs=0.002)
    for value in (10.0, torch.nan, torch.inf):
        cleaned = top(torch.tensor([[0.1, 0.1, value, 0.1, 0.1, 0.1]]))[0]
        assert cleaned.tolist() == pytest.approx([0.1, 0.1, *sent[1].mean(0).tolist(), 0.1, 0.1])


def test_vflip_replaces_a_usual_embedding_that_contradicts_the_others(sent):
    top = Vflip(steps=100).calibrated(nn.Identity(), lambda: sent)
    for value in (-1.0, torch.nan):
        cleaned = top(torch.tensor([[1.0, 1.0, value, value, 1.0, 1.0]]))[0]
        assert cleaned.tolist() == pytest.approx([1.0] * 6, abs=0.3)
    with pytest.raises(UserError, match="3 clients or more"):
        Vflip().calibrated(nn.Identity(), lambda: sent[:2])


def test_a_filter_shares_the_training_and_meets_a_trigger_that_is_optimised_against_it(monkeypatch):
    undefended = measured().metrics["backdoor_success"]
    monkeypatch.setattr("vfl_repro.federation.trained.fit", None)
    record = measured(OutlierFilter(), steps=12)
    best = record.tables["attacks"].groupby("attack")["poisoned"].max()
    assert best.drop("optimised").max() < best["optimised"] < undefended


def test_a_filter_is_calibrated_on_the_poisoned_rows_too():
    run = backdoor(OutlierFilter())
    poisoned = run.twins.poisoned(Swap(), run.threat, None)
    model = run.deployed(poisoned)
    sent = model.training.own.index_copy(0, poisoned.altered, poisoned.sent)
    assert torch.allclose(model.top.mean[16:32], sent.mean(0))
    assert not torch.allclose(model.top.mean[16:32], model.training.own.mean(0))


def test_the_search_finds_the_best_corner_for_a_linear_top():
    run = backdoor()
    model = run.deployed(run.twins.honest)
    weights = torch.linspace(-0.05, 0.05, 16)
    model.top = lambda joined: joined[:, 16:32] @ torch.stack([-weights, -weights, weights], dim=1)
    attacks = Attacks(model, 2, torch.Generator().manual_seed(0))
    trigger = run.twins.poisoned(Swap(), run.threat, None).trigger
    own = model.training.own[:5]
    found = [model.limits.nearest(x.change(own), own) for x in attacks.all_four(trigger, 30)]
    corner = torch.where(weights > 0, model.limits.high, model.limits.low)
    assert max((x @ weights).min() for x in found[-4:]) > 0.95 * corner @ weights


def test_a_server_against_evasion_applies():
    metrics = measured(Smoothing(sigma=0.1, votes=3), steps=2).metrics
    assert metrics["backdoor_success"] > 0.5
    assert metrics["clean_accuracy"] > 0.8


def test_a_false_proof_stops_the_run():
    class Boastful(TrainingDefense):
        def proved(self, top, embeddings, party):
            return torch.ones(len(embeddings), dtype=torch.bool)

    with pytest.raises(UnsoundError):
        measured(Boastful(), subject=small_subject(epochs=2), steps=1)


def test_the_audit_finds_the_backdoor_and_scores_a_filter_without_the_other_attacks(monkeypatch):
    def audited(**settings):
        study = AuditStudy(threat={"trusted": [1, 3, 4]}, fixes=False, **settings)
        return study.run(small_subject(), Context(Tracker()))

    monkeypatch.setattr("vfl_repro.backdoor.checks.STEPS", 3)
    plain = audited(checks=["backdoor"], require={"backdoor_success": "<0.05"})
    finding = plain.tables["findings"].iloc[0]
    assert finding[["check", "status", "party"]].tolist() == ["backdoor", "broken", "shop"]
    assert finding["value"] == plain.metrics["backdoor_success"]
    assert plain.metrics["passed"] is False
    assert "a server that hijacks the training" in run_report(plain, plots=False)

    filtered = audited(
        checks=["evasion", "backdoor"], defense=OutlierFilter(), require={"robust_accuracy": ">=0"}
    )
    assert filtered.metrics["backdoor_success"] < plain.metrics["backdoor_success"]
    assert filtered.metrics["robust_accuracy"] is None
    assert filtered.metrics["passed"] is False


def test_a_vote_bounds_every_attack_by_its_proof():
    metrics = measured(SeparateVote(16, batch_size=100), steps=2).metrics
    assert 0.5 < metrics["certified_accuracy"] < metrics["clean_accuracy"]
    unproved = metrics["clean_accuracy"] - metrics["certified_accuracy"]
    assert 0 < metrics["backdoor_success"] <= 2 * unproved  # half of all rows or more are attacked


def test_unanimity_sends_nothing_to_the_target_and_certifies_no_answer():
    metrics = measured(Unanimity(16, batch_size=100), steps=2).metrics
    assert metrics["backdoor_success"] == 0
    assert metrics["certified_accuracy"] == 0
    assert metrics["certified_not_wrong"] == pytest.approx(metrics["clean_accuracy"], abs=0.01)
    assert metrics["silenced"] > 0.1
