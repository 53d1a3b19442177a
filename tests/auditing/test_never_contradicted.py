"""No passed gate and no proved sample is contradicted by a brute force with code of its own.

VFL_REPRO_EXAMPLES=300 draws that many models in place of the usual few.
"""

import itertools
import os
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from tests import soak
from vfl_repro import Threat, audit, audit_federation
from vfl_repro.evasion import Square

EXAMPLES = int(os.environ.get("VFL_REPRO_EXAMPLES", soak.size(7, 12)))
ROWS = 24
PRECISIONS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
OUTPUTS = ("logits", "probabilities", "labels")


class Top(nn.Module):
    def __init__(self, layers, precision, outputs, limit):
        super().__init__()
        self.layers = layers.to(precision)
        self.precision = precision
        self.outputs = outputs
        self.limit = limit

    def forward(self, joined):
        if self.limit:
            joined = joined.clamp(-self.limit, self.limit)
        logits = self.layers(joined.to(next(self.parameters()).dtype))
        if self.outputs == "labels":
            return nn.functional.one_hot(logits.argmax(1), logits.shape[1]).float()
        return logits if self.outputs == "logits" else logits.softmax(1)


@dataclass
class Case:
    """A trusted bank sends its two features as they are, and a shop what its `bottom` makes."""

    bottom: nn.Module
    top: Top
    is_function: bool
    threat: dict
    test: list
    training: list

    def function(self, joined):
        return self.top(torch.from_numpy(joined)).double().numpy()

    def decide(self, bank, shop):
        joined = torch.cat([bank, shop], dim=1)
        if self.threat["clip"] and self.threat["reach"] == "any":
            known = torch.cat([self.training[0], self.bottom(self.training[1])], dim=1)
            joined = joined.clamp(known.amin(0), known.amax(0))
        return self.top(joined).argmax(1)

    def lies(self):
        """All that the brute force sends in the shop's place."""
        reach = self.threat["reach"]
        clean = self.bottom(self.test[1])
        known = self.training[1] if reach == "features" else self.bottom(self.training[1])
        low, high = known.aminmax(dim=0)
        for signs in itertools.product((-1.0, 1.0), repeat=len(low)):
            corner = torch.tensor(signs)
            if reach == "bounded":
                yield clean + corner * (self.threat["beta"] * (high - low))
            elif reach == "features":
                yield self.bottom(torch.where(corner > 0, high, low).expand(ROWS, -1))
            else:
                yield from ((size * corner).expand(ROWS, -1) for size in (5, 1e3, 1e6, 1e10))

    def stands(self, labels):
        sent = [self.bottom(self.test[1]), *self.lies()]
        return torch.stack([self.decide(self.test[0], lie) == labels for lie in sent]).all(0)


def drawn(seed):
    """Any twelve seeds in a row have each precision with each kind of output."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    width = int(rng.integers(2, 5))
    classes = int(rng.integers(2, 4))
    layers = nn.Sequential(nn.Linear(2 + width, 6), nn.ReLU(), nn.Linear(6, classes))
    if rng.random() < 0.3:
        layers = nn.Sequential(nn.Linear(2 + width, classes))
    layers.requires_grad_(False)
    layers[0].weight[:, :2] *= 4
    layers[0].weight[:, 2:] *= rng.choice([1, 0.2, 1e-5])
    bottom = nn.Linear(3, width).requires_grad_(False)
    bank, shop = torch.randn(ROWS + 100, 5).split([2, 3], dim=1)
    # Every class occurs, and an offset leaves half precision fewer digits.
    layers[-1].bias -= layers(torch.cat([bank, bottom(shop)], dim=1)).mean(0) - rng.choice([0, 16])
    clip = rng.choice(["none", "stated", "in the top"])
    top = Top(layers, PRECISIONS[seed % 4], OUTPUTS[seed % 3], limit=3 * (clip == "in the top"))
    threat = {
        "reach": str(rng.choice(["any", "any", "bounded", "features"])),
        "clip": bool(clip == "stated"),
        "beta": float(rng.choice([0.02, 0.2])),
        "range": "value",
        "corrupt": 1,
        "trusted": [1],
        "queries": 8,
    }
    test = [bank[:ROWS], shop[:ROWS]]
    return Case(bottom, top, rng.random() < 0.3, threat, test, [bank[ROWS:], shop[ROWS:]])


@pytest.mark.parametrize("seed", range(EXAMPLES))
@pytest.mark.usefixtures("brief_attacks")
def test_no_passed_gate_and_no_proved_sample_is_contradicted(seed, monkeypatch):
    monkeypatch.setattr("vfl_repro.auditing.ranking.SAMPLES", 0)  # no gate reads the ranking
    case = drawn(seed)
    labels = case.decide(case.test[0], case.bottom(case.test[1]))
    stands = case.stands(labels).numpy()
    top = case.function if case.is_function else case.top
    model = [nn.Identity(), case.bottom], top, case.test, labels
    given = {
        "training_features": case.training,
        "outputs": "logits" if case.top.outputs == "logits" else "probabilities",
    }

    # A figure above the brute force's would pass a limit that lies just under it.
    limit = f">{stands.mean()}"
    require = {"robust_accuracy": limit, "certified_accuracy": limit}
    gate = audit_federation(
        *model,
        **given,
        threat=case.threat,
        require=require,
        checks=["evasion"],
        fixes=False,
        betas=[],
        examples=0,
    )
    assert [verdict["text"] for verdict in gate.details["gate"] if verdict["passed"]] == []

    study = audit(
        *model,
        **given,
        threat=Threat(**case.threat),
        attack=Square(),
        rounds=1,
        certify=True,
        bracket=0,
        cross_check=["square"],
    )
    proved = study.tables["samples"]["outcome"] == "proved"
    assert stands[proved].all()
    assert (study.metrics["robust_accuracy"] or 0) <= stands.mean()
