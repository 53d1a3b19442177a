"""Membership: the attack, its interval, and each way in which a leak could read too safe."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from vfl_repro import UserError, audit_federation, read_record
from vfl_repro.data.splits import SplitRows, gather, rows_of
from vfl_repro.data.types import Client, VerticalData
from vfl_repro.evasion import Clipping
from vfl_repro.federation.check import Examination
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.own.architecture import OwnArchitecture
from vfl_repro.federation.subject import CPU, Subject
from vfl_repro.inference import EarlyStopping, WeightDecay
from vfl_repro.inference.checks import measure_membership
from vfl_repro.inference.membership.attack import FEWEST_OUTSIDERS, Ranking
from vfl_repro.inference.membership.leak import UNKNOWN_MEMBERS, Membership
from vfl_repro.models import SmallModel
from vfl_repro.records.doubts import FEW_SAMPLES, NO_SIGNAL, doubts_of

GENERATOR = np.random.default_rng(0)
SHARES = list(GENERATOR.normal(size=(2, 1800, 100)).astype(np.float32))
LABELS = GENERATOR.integers(10, size=1800)
# Half of the rows show their class, and the others can only be learnt by heart.
SHARES[0][np.arange(0, 1800, 2), LABELS[::2]] += 30
CLIENTS = tuple(Client(name, tuple(map(str, range(100)))) for name in ("bank", "shop"))
SPLITS = gather(SHARES, LABELS, SplitRows(*np.split(np.arange(1800), [400, 600])))
DATA = VerticalData("noisy", *SPLITS, CLIENTS, tuple("abcdefghij"), "")
OVERFITTED = SmallModel(epochs=8, batch_size=100, learning_rate=0.01, select_on="last")


def measured(defense=None, data=DATA, model=OVERFITTED):
    return Membership(Subject(model, data, CPU), defense or TrainingDefense(), 0).run(pairs=1)


def test_the_interval_covers_the_true_rate_and_the_auc_is_scikit_learns():
    generator = np.random.default_rng(0)
    is_member = np.arange(2500) < 2000
    covered = []
    for _ in range(200):
        scores = generator.normal(size=2500) + is_member
        ranking = Ranking(scores, is_member, generator)
        estimate = ranking.estimate()
        covered.append(estimate.low < 0.0924 < estimate.high)  # 1 − Φ(Φ⁻¹(0.99) − 1)
    assert np.mean(covered) >= 0.95
    assert ranking.auc == pytest.approx(roc_auc_score(is_member, scores))


def test_ties_favour_neither_side():
    ranking = Ranking(np.zeros(20_000), np.arange(20_000) < 10_000, np.random.default_rng(0))
    assert ranking.true_positives() == pytest.approx(0.01, abs=0.004)


@pytest.fixture(scope="module")
def overfitted():
    return measured()


def test_rmia_finds_members_of_an_overfitted_model_and_the_control_does_not(overfitted):
    record = overfitted
    rates = record.tables["attacks"].set_index("attack")["tpr"]
    assert record.metrics["leak_tpr_low"] > 0.05
    assert record.metrics["baseline_tpr"] < 0.025
    assert rates["rmia"] > 2 * rates["loss"]
    assert record.details["outsiders"] == len(DATA.validation) + len(DATA.test)


def test_an_audit_that_sees_a_signal_goes_on_to_more_references(overfitted, monkeypatch):
    monkeypatch.setattr("vfl_repro.inference.checks.REFERENCE_PAIRS", 2)
    examination = Examination(Subject(OVERFITTED, DATA, CPU), TrainingDefense(), [0], 0)
    finding = measure_membership(examination)
    assert finding.status == "broken"
    assert finding.value > overfitted.metrics["leak_tpr"]


def test_weight_decay_lowers_the_leak(overfitted):
    assert measured(WeightDecay(0.1)).metrics["leak_tpr"] < overfitted.metrics["leak_tpr"] / 2


def test_early_stopping_keeps_the_best_epoch():
    assert EarlyStopping().scheduled(OVERFITTED, DATA).select_on == "validation"
    assert OVERFITTED.select_on == "last"


def test_too_few_outsiders_are_a_doubt_and_cost_the_audit_no_training(monkeypatch):
    few = replace(DATA, test=rows_of(DATA.test, slice(FEWEST_OUTSIDERS - 1)))
    model = SmallModel(epochs=1, batch_size=600)
    record = measured(data=few, model=model)
    assert record.metrics["leak_tpr"] is None
    assert [doubt.kind for doubt in doubts_of(record)] == [FEW_SAMPLES]
    monkeypatch.delattr(Membership, "run")
    examination = Examination(Subject(model, few, CPU), TrainingDefense(), [0], 0)
    assert measure_membership(examination).status == "not tested"


def test_copies_of_members_are_no_outsiders():
    with pytest.raises(UserError, match="Every test row repeats"):
        measured(data=replace(DATA, test=DATA.train), model=SmallModel())


@pytest.fixture(scope="module")
def memorising():
    """A user's model that has learnt its 1,000 rows by heart."""
    torch.manual_seed(0)
    bottoms = nn.ModuleList(nn.Sequential(nn.Linear(100, 64), nn.ReLU()) for _ in SHARES)
    top = nn.Linear(128, 10)
    optimizer = torch.optim.Adam([*bottoms.parameters(), *top.parameters()], 0.05)
    for _ in range(20):
        parts = [bottom(torch.tensor(x[:1000])) for bottom, x in zip(bottoms, SHARES, strict=True)]
        nn.functional.cross_entropy(
            top(torch.cat(parts, 1)), torch.tensor(LABELS[:1000])
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    return bottoms, top


def audited(bottoms, top, **more):
    return audit_federation(
        *(bottoms, top, [share[1000:] for share in SHARES], LABELS[1000:]),
        training_features=[share[:1000] for share in SHARES],
        training_labels=LABELS[:1000],
        checks=["membership"],
        require={"leak_tpr": "<0.05"},
        **more,
    )


def test_an_audit_attacks_the_users_own_weights_and_finds_a_fix(memorising, monkeypatch):
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 1)
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_EPOCHS", 2)
    monkeypatch.setattr("vfl_repro.inference.checks.REFERENCE_PAIRS", 1)
    record = audited(*memorising)
    finding = record.tables["findings"].set_index("check").loc["membership"]
    assert finding["status"] == "broken"
    assert finding["fix_value"] < 0.05 < finding["value"] == record.metrics["leak_tpr"]
    assert not record.metrics["passed"]


def test_a_fresh_training_does_not_clear_weights_that_a_defence_keeps(memorising, monkeypatch):
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 1)
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_EPOCHS", 1)
    record = audited(*memorising, defense=Clipping())
    assert record.metrics["leak_tpr"] is None
    assert not record.metrics["passed"]


def test_no_leak_from_weights_whose_members_are_unknown_is_a_doubt(monkeypatch):
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 1)
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_EPOCHS", 1)
    torch.manual_seed(0)
    network = SimpleNamespace(bottoms=[nn.Linear(100, 2) for _ in SHARES], top=nn.Linear(4, 10))
    subject = Subject(SimpleNamespace(network=network, outputs="logits"), DATA, CPU)
    subject.frozen = lambda: SimpleNamespace(training=DATA.train.features)
    record = Membership(subject, TrainingDefense(), 0).run(pairs=1)
    assert record.metrics["leak_tpr"] is record.metrics["leak_auc"] is None
    assert [doubt.kind for doubt in doubts_of(record)] == [UNKNOWN_MEMBERS]


def test_references_that_keep_what_the_model_learnt_are_a_doubt(memorising):
    bottoms, top = copy.deepcopy(memorising)
    bottoms.requires_grad_(False)
    top.requires_grad_(False).bias.requires_grad_()
    model = OwnArchitecture(SimpleNamespace(bottoms=bottoms, top=top), epochs=1, batch_size=500)
    splits = gather(SHARES, LABELS, SplitRows(*np.split(np.arange(1800), [1000, 1010])))
    record = measured(
        data=VerticalData("noisy", *splits, CLIENTS, tuple("abcdefghij"), ""), model=model
    )
    assert record.metrics["leak_tpr"] is None
    assert [doubt.kind for doubt in doubts_of(record)] == [NO_SIGNAL]


def test_the_command_writes_a_record_and_its_page(run, tmp_path):
    quick = "dataset.clients=2 model.epochs=1 model.batch_size=500 reference_pairs=2"
    run("study=inference", "secret=membership", *quick.split(), folder=tmp_path)
    record = read_record(tmp_path)
    metrics = record.metrics
    assert metrics["leak_tpr_low"] <= metrics["leak_tpr"] <= metrics["leak_tpr_high"] < 0.1
    assert record.rounds["round"].tolist() == [1, 2]
    assert "Members found" in (tmp_path / "report.html").read_text()
