"""At a threshold, decisions are the user's own `p >= T`, and no proof is wrong."""

from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from vfl_repro import UserError, audit, load_model, replay
from vfl_repro.evasion import Square, Threat
from vfl_repro.evasion.certificates.provers import SLACK, Intervals, prover_for
from vfl_repro.evasion.certificates.tracing import NoBoundError
from vfl_repro.evasion.top import Top
from vfl_repro.federation.decision import Decision
from vfl_repro.models.hardened import Vote
from vfl_repro.support.runtime import seeded

THRESHOLDS = (0.07, 0.3, 0.5, 0.85)
SHORT = {"rounds": 2, "attack": Square(), "bracket": 0, "store": False, "device": "cpu"}


def network(columns, *last, seed=0):
    with seeded(seed):
        top = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, columns), *last)
    top[2].weight.data *= 8
    return top.eval().requires_grad_(False)


def vote(classes, tilt):
    with seeded(1):
        top = Vote([1, 1, 1], [4], classes, tilt=tilt)
    for head in top.heads:
        head[2].weight.data *= 8
        head[2].bias.data[1] += classes - 2  # or it would never have a majority
    return top.eval().requires_grad_(False)


def by_hand(values, outputs, positive, threshold):
    """As a user would write it."""
    if outputs == "logits":
        values = values.sigmoid() if values.shape[1] == 1 else values.softmax(1)
    chances = torch.cat([1 - values, values], dim=1) if values.shape[1] == 1 else values
    others = chances.index_fill(1, torch.tensor(positive), -1)
    return torch.where(chances[:, positive] >= threshold, positive, others.argmax(1))


TOPS = {
    "one logit": (network(1), "logits"),
    "one probability": (network(1, nn.Sigmoid()), "probabilities"),
    "two logits": (network(2), "logits"),
    "log-probabilities": (network(2, nn.LogSoftmax(1)), "logits"),
    "four logits": (network(4), "logits"),
    "three probabilities": (network(3, nn.Softmax(1)), "probabilities"),
    "vote": (vote(2, None), "logits"),
    "tilted vote": (vote(2, (1, -1.4)), "logits"),
    "tilted vote of three": (vote(3, (1, -1.4)), "logits"),
}


@pytest.mark.parametrize("name", TOPS)
@torch.no_grad()
def test_the_highest_score_is_the_decision_and_no_proof_is_wrong(name):
    model, outputs = TOPS[name]
    generator = torch.Generator().manual_seed(0)
    rows = 2 * torch.randn(120, 3, generator=generator)
    radius = 0.6 * torch.rand(120, 1, generator=generator)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 5)] * 3)
    points = (rows[:, None] + radius[:, None] * grid).flatten(0, 1)
    box = Intervals(rows.double(), (rows - radius).double(), (rows + radius).double())
    proved_of = set()
    stable_count = proved_count = 0
    for positive, threshold in product([1] if "tilted" in name else [0, 1], THRESHOLDS):
        decision = Decision(positive, threshold)
        around = by_hand(model(points), outputs, positive, threshold)
        assert torch.equal(Top(model, outputs, decision)(points).argmax(1), around)
        assert torch.equal(decision.classes(model(points), outputs), around)

        classes = by_hand(model(rows), outputs, positive, threshold)
        prover = prover_for(model, rows[:16], outputs, decision)
        rivals = torch.arange(len(prover.needed)) != classes[:, None]
        beats = prover.leads(box, classes, "crown", rivals) > SLACK
        reached = nn.functional.one_hot(around, len(prover.needed)).view(120, len(grid), -1).any(1)
        assert not (beats & reached).any()
        proved = (beats | ~rivals).all(1)
        proved_of |= set((classes[proved] == positive).tolist())
        proved_count += int(proved.sum())
        stable_count += int((reached.sum(1) == 1).sum())
    assert proved_of == {False, True}
    assert proved_count > stable_count / 2


@pytest.mark.parametrize("method", ["alpha_crown", "branching"])
@torch.no_grad()
def test_the_dear_bounds_aim_at_the_threshold(method):
    model = network(1)
    rows = 2 * torch.randn(12, 3, generator=torch.Generator().manual_seed(2))
    box = Intervals(rows.double(), rows.double() - 0.5, rows.double() + 0.5)
    points = rows[:, None] + torch.cartesian_prod(*[torch.linspace(-0.5, 0.5, 9)] * 3)
    for threshold in (0.1, 0.9):
        classes = by_hand(model(rows), "logits", 1, threshold)
        around = by_hand(model(points.flatten(0, 1)), "logits", 1, threshold).view(12, -1)
        rivals = torch.arange(2) != classes[:, None]
        prover = prover_for(model, rows, "logits", Decision(1, threshold))
        proved = prover.leads(box, classes, method, rivals)[rivals] > SLACK
        assert proved.any()
        assert (around == classes[:, None])[proved].all()


def test_a_probability_that_equals_the_threshold_is_positive():
    chances = np.array([[0.8, 0.2], [0.81, 0.19], [0.7, 0.3]])
    top = Top(lambda rows: chances, "probabilities", Decision(1, 0.2))
    assert top(torch.zeros(3, 1)).argmax(1).tolist() == [1, 0, 1]


def test_probabilities_without_a_last_softmax_have_no_proof():
    class Stacked(nn.Module):
        def forward(self, rows):
            return torch.cat([1 - rows[:, :1].sigmoid(), rows[:, :1].sigmoid()], dim=1)

    with pytest.raises(NoBoundError, match="threshold"):
        prover_for(Stacked(), torch.randn(16, 3), "probabilities", Decision(1, 0.2))


def federation(top, outputs, threshold):
    rows = 2 * torch.randn(150, 3, generator=torch.Generator().manual_seed(0))
    labels = by_hand(top(rows), outputs, 1, threshold)
    return [nn.Identity()] * 3, top, list(rows.split(1, dim=1)), labels


def test_a_run_its_evidence_and_its_export_decide_at_the_threshold(tmp_path):
    bottoms, top, features, labels = federation(*TOPS["one probability"], 0.3)
    settings = SHORT | {"threat": Threat(corrupt=1, range="value", beta=0.05, queries=20)}
    settings |= {"training_features": features, "certify": True}
    record = audit(
        *(bottoms, top, features, labels),
        positive=1,
        threshold=0.3,
        export=tmp_path,
        evidence=tmp_path,
        **settings,
    )
    assert record.details["decision"] == {"positive": "1", "threshold": 0.3}
    assert record.metrics["clean_accuracy"] == 1
    assert 0 < record.metrics["certified_accuracy"] <= record.metrics["robust_accuracy"] < 1
    assert replay(tmp_path, bottoms, top)["flipped"].all()

    layers = nn.Module()
    layers.bottoms = nn.ModuleList(bottoms)
    layers.top = network(top[2].out_features, *top[3:], seed=5)
    model = load_model(tmp_path, layers)
    assert torch.equal(model.predict(features), labels)
    again = audit(model.bottoms, model.top, features, labels, **settings)
    assert again.details["decision"] == record.details["decision"]
    assert again.metrics["robust_accuracy"] == record.metrics["robust_accuracy"]
    with pytest.raises(UserError, match="another class"):
        audit(model.bottoms, model.top, features, labels, positive=0, **settings)


def test_a_top_in_half_precision_decides_as_it_does_itself():
    top = network(2).bfloat16()
    bottoms, _, features, labels = federation(lambda x: top(x.bfloat16()).float(), "logits", 0.2)
    threat = Threat(corrupt=1, range="value", queries=20)
    record = audit(
        bottoms, top, features, labels, positive=1, threshold=0.2, threat=threat, **SHORT
    )
    assert record.metrics["clean_accuracy"] == 1


@pytest.mark.parametrize(
    ("top", "settings", "message"),
    [
        (lambda rows: (rows[:, 0] > 0) * 1.0, {"positive": 1}, "only classes"),
        (network(2, nn.Sigmoid()), {"positive": 1}, "do not sum to 1"),
        (network(1), {}, "none is rare"),
        (network(1), {"positive": "yes"}, "not a class"),
        (network(1), {"positive": 1, "threshold": 1.0}, "threshold"),
    ],
)
def test_what_cannot_be_honoured_is_refused(top, settings, message):
    bottoms, _, features, _ = federation(network(1), "logits", 0.5)
    with pytest.raises(UserError, match=message):
        audit(bottoms, top, features, np.arange(150) % 2, **{"threshold": 0.2} | settings, **SHORT)
