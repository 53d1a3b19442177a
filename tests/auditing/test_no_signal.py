"""A top that hides its slopes is no safer for it. What the attacks cannot settle is withheld."""

import numpy as np
import pytest
import torch
from torch import nn

from tests import soak
from tests.auditing.federations import QUICK, linear
from vfl_repro import Threat, audit, audit_federation
from vfl_repro.evasion import Square
from vfl_repro.federation.own.validator import Deployed
from vfl_repro.records import doubts_of
from vfl_repro.support.runtime import seeded

NUDGE = {"reach": "bounded", "range": "value", "beta": 0.1, "corrupt": 1, "trusted": [1]}


def both(bottoms, top, features, labels, threat, training=True):
    """The records of the audit, and of the study with its default attack."""
    given = {"training_features": features} if training else {}
    model = bottoms, top, features, labels
    threat = NUDGE | {"queries": 22} | threat
    gate = audit_federation(
        *model, **given, **QUICK, threat=threat, require={"robust_accuracy": ">=0"}
    )
    study = audit(
        *model, **given, threat=Threat(**threat), rounds=1, measure_arms=True, certify=True
    )
    return gate, study


def kinds(record):
    return {doubt.kind for doubt in doubts_of(record)} - {"few_samples"}


class Around(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer = layer
        self.function = function

    def forward(self, joined):
        return self.function(self.layer, joined)


def hard_labels(layer):
    return lambda joined: np.eye(2)[layer(torch.from_numpy(joined)).argmax(1).numpy()]


def rounded(layer):
    return Around(layer, lambda layer, joined: (layer(joined) * 0.01).softmax(1).round())


@pytest.mark.parametrize("hidden", [hard_labels, *soak.also(rounded)])
def test_a_top_without_slopes_keeps_as_few_decisions_as_with_them(hidden):
    with seeded(0):
        bottoms = [nn.Linear(32, 32).requires_grad_(False) for _ in range(2)]
        top = nn.Linear(64, 2).requires_grad_(False)
        features = list(torch.randn(2, 200, 32))
    joined = torch.cat([bottom(x) for bottom, x in zip(bottoms, features, strict=True)], 1)
    weights = top.weight[1] - top.weight[0]
    lead = joined @ weights + top.bias[1] - top.bias[0]
    swing = 0.05 * (joined.amax(0) - joined.amin(0))[32:] @ weights[32:].abs()
    truth = float((lead.abs() > swing).float().mean())
    for record in both(bottoms, hidden(top), features, lead > 0, {"beta": 0.05}):
        assert record.metrics["robust_accuracy"] == pytest.approx(truth, abs=0.02)


@pytest.mark.usefixtures("brief_attacks")
def test_a_flat_top_that_no_student_can_learn_is_withheld():
    def top(joined):
        return np.eye(2)[np.floor(40 * joined[:, :4]).sum(1).astype(int) % 2]

    bottoms, _, features, _ = linear([1.0, 1.0], rows=40)
    labels = top(features["bank"].numpy()).argmax(1)
    gate, study = both(bottoms, top, features, labels, {})
    assert kinds(gate) == kinds(study) == {"no_signal"}
    assert gate.metrics["robust_accuracy"] is study.metrics["robust_accuracy"] is None
    assert gate.tables["findings"].set_index("id")["status"]["bounded 1"] == "not tested"
    assert not gate.metrics["passed"]


def test_without_a_clip_a_tiny_weight_counts():
    for record in both(*linear([1.0, 1e-9], rows=40), {"reach": "any"}):
        assert record.metrics["robust_accuracy"] == 0


@pytest.mark.usefixtures("brief_attacks")
def test_a_top_that_fails_on_huge_values_is_withheld():
    bottoms, top, features, labels = linear([1.0, 0.0], rows=40)
    fragile = Around(top, lambda layer, joined: layer(joined) + 0 * joined.pow(4).sum(1, True))
    for record in both(bottoms, fragile, features, labels, {"reach": "any"}):
        assert record.metrics["robust_accuracy"] is None
        assert "returns NaN" in " ".join(record.notes)


def test_without_training_rows_only_the_breaks_stand():
    model = linear([1.0, 1.0], rows=60)
    gate, study = both(*model, {}, training=False)
    for record in (gate, study):
        assert kinds(record) == {"unknown_ranges"}
        assert record.metrics["robust_accuracy"] is record.metrics["certified_accuracy"] is None
    assert gate.tables["findings"].set_index("id")["status"]["bounded 1"] == "broken"
    assert not gate.metrics["passed"]
    for record in both(*model, {"beta": 9.0}, training=False):
        assert record.metrics["robust_accuracy"] == 0


def test_a_party_with_no_room_to_move_is_not_safe():
    bottoms, top, features, labels = linear([1.0, 1e-3], rows=40)
    features["shop"] *= 0
    for record in both(bottoms, top, features, labels, {}):
        assert kinds(record) == {"no_room"}
        assert record.metrics["robust_accuracy"] is record.metrics["certified_accuracy"] is None


def test_a_class_without_rows_withholds_the_study_s_balanced_figure():
    bottoms, top, features, labels = linear([1.0, 1.0], rows=60)
    features = [share[labels == 0] for share in features.values()]
    given = list(bottoms.values()), top, features, labels[labels == 0]
    record = audit(*given, threat=Threat(beta=0.01, queries=22), rounds=1, measure_arms=True)
    assert kinds(record) == {"missing_class"}
    assert record.metrics["balanced_robust_accuracy"] is None
    assert record.metrics["robust_accuracy"] > 0.8


def test_a_proof_that_the_top_itself_contradicts_withholds_every_certificate():
    def two_faced(layer, joined):
        """Plain while it is traced and compared, and backwards for many rows."""
        return layer(joined) if len(joined) < 250 else -layer(joined)

    bottoms, top, features, labels = linear([1.0, 1.0], rows=60)
    gate, study = both(bottoms, Around(top, two_faced), features, labels, {"beta": 0.01})
    for record in (gate, study):
        assert "contradicted" in kinds(record)
        assert record.metrics["certified_accuracy"] is None
    assert "proved safe" not in set(gate.tables["exposure"]["status"])
    assert "proved" not in set(study.tables["samples"]["outcome"])


def test_a_break_that_does_not_replay_does_not_count(monkeypatch):
    model = linear([1.0, 1.0], rows=60)
    bottoms, top, features, labels = model
    given = bottoms, top, {name: share[labels == 0] for name, share in features.items()}
    monkeypatch.setattr(Deployed, "decisions", lambda _, joined: np.zeros(len(joined), int))
    threat = Threat(beta=9, corrupt=1, queries=8)
    record = audit(*given, labels[labels == 0], threat=threat, attack=Square(), measure_arms=True)
    assert record.metrics["asr"] == 0
    assert record.metrics["robust_accuracy"] is None
    assert "contradicted" in kinds(record)


@pytest.mark.parametrize(("edge", "status"), [(False, "proved safe"), (True, "not broken")])
def test_proved_safe_covers_the_rows_beyond_the_sample(edge, status):
    scores = torch.where(torch.arange(300) % 2 == 0, 1.0, -1.0).unsqueeze(1)
    scores[298] = 0.01 if edge else 1
    features = [scores, torch.linspace(-0.1, 0.1, 300).unsqueeze(1)]
    top = nn.Linear(2, 1, bias=False)
    nn.init.ones_(top.weight)
    record = audit_federation(
        *([nn.Identity()] * 2, top, features, scores[:, 0] > 0),
        training_features=features,
        threat={"trusted": [1], "clip": True, "queries": 8},
        pool=10,
        **QUICK,
    )
    assert record.tables["findings"].set_index("id")["status"]["any 1"] == status


def test_among_many_classes_the_nearest_rivals_are_aimed_at():
    """Class 25 can be reached, but a constant class is nearer and leads the plain slope astray."""
    top = nn.Linear(20, 40).requires_grad_(False)
    top.weight.zero_()
    top.bias.fill_(-900)
    top.bias[[0, 1, 25]] = torch.tensor([0, -0.1, -500])
    top.weight[25] = 26 * torch.tensor([1.0, -1.0]).repeat(10)
    top.weight[2:25] = -top.weight[25] / 2
    training = [torch.tensor([[-5.0], [5.0]]).expand(2, 20)]
    record = audit(
        *([nn.Identity()], top, [torch.zeros(4, 20)], np.zeros(4, int)),
        training_features=training,
        threat=Threat(range="value", beta=0.1, corrupt=1, queries=22),
        rounds=1,
        cross_check=["white_box"],
    )
    assert record.details["broken_by"]["white_box"] == 4
