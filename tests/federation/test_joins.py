"""A server that adds or averages the embeddings is given as it is."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from sklearn.linear_model import LogisticRegression
from torch import nn

from tests.examples import python_blocks
from vfl_repro import Threat, UserError, audit, load_model, replay
from vfl_repro.evasion import Square
from vfl_repro.support.runtime import seeded

QUICK = {"rounds": 1, "bracket": 0, "store": False, "attack": Square()}
THREAT = Threat(corrupt=1, beta=0.05, queries=8)


class Net(nn.Module):
    """For the digits among two clients, unless `inputs` is given."""

    def __init__(self, inputs=32, has_top=False):
        super().__init__()
        with seeded(0):
            layers = [nn.Sequential(nn.Flatten(), nn.Linear(inputs, 10)) for _ in range(2)]
            self.bottoms = nn.ModuleList(layers)
            if has_top:
                self.top = nn.Sequential(nn.Tanh(), nn.Linear(10, 10))

    def forward(self, shares):
        parts = torch.stack([net(x) for net, x in zip(self.bottoms, shares, strict=True)])
        return self.top(parts.mean(0)) if hasattr(self, "top") else parts.sum(0)


def rows():
    with seeded(0):
        return list(torch.randn(2, 24, 3))


@pytest.mark.parametrize(("join", "has_top"), [("sum", False), ("mean", True)])
def test_it_is_attacked_proved_exported_and_replayed(join, has_top, tmp_path):
    net = Net(3, has_top)
    top = getattr(net, "top", None)
    labels = net(rows()).argmax(1)
    files = {"export": tmp_path, "evidence": tmp_path}
    given = net.bottoms, top, rows(), labels
    found = audit(*given, join=join, threat=THREAT, certify=True, **files | QUICK).metrics
    assert found["clean_accuracy"] == 1
    assert 0 < found["certified_accuracy"] <= found["robust_accuracy"] < 1
    assert torch.allclose(load_model(tmp_path, Net(3, has_top))(rows()), net(rows()), atol=1e-6)
    assert replay(tmp_path, net.bottoms, top, join=join)["flipped"].all()


def test_the_manual_s_server_with_features_of_its_own_is_never_corrupted():
    names = {}
    with seeded(0):
        exec(*python_blocks(Path(__file__).parents[2] / "docs/proofs.md"), names)
    found = names["result"].metrics
    assert found["best_client_names"] == ["shop"]
    assert 0.5 < found["certified_accuracy"] == found["robust_accuracy"]


def test_a_scikit_learn_top_gets_the_sum_and_keeps_its_classes():
    net = Net(3)
    total = net(rows()).detach().numpy()
    top = LogisticRegression().fit(total, np.where(total[:, 0] > 0, "late", "paid"))
    given = net.bottoms, top, rows(), top.predict(total)
    found = audit(*given, join="sum", threat=THREAT, measure_arms=False, **QUICK).metrics
    assert found["clean_accuracy"] == 1


@pytest.mark.parametrize(
    ("widths", "top", "join", "message"),
    [
        ((2, 2), None, "concat", 'no top.*join="sum"'),
        ((2, 2), None, "add", "join"),
        ((2, 3), None, "sum", r"one shape.*\(2,\), \(3,\)"),
        ((2, 2), nn.Linear(4, 2), "mean", "failed on the mean.*join=concat"),
        ((2, 2), nn.Linear(2, 2), "concat", "sum or mean, say so with join"),
    ],
)
def test_a_join_that_does_not_fit_is_refused(widths, top, join, message):
    bottoms = [nn.Linear(3, width) for width in widths]
    with pytest.raises(UserError, match=message):
        audit(bottoms, top, rows(), np.zeros(24, int), join=join, threat=THREAT, **QUICK)


@pytest.mark.parametrize("model", ["own", "architecture"])
def test_the_command_takes_a_network_with_no_top(model, run, tmp_path):
    save_model(Net(), tmp_path / "net.safetensors")
    own = f"model.weights='{tmp_path}/net.safetensors'" if model == "own" else "model.epochs=1"
    record = run(
        *("dataset.clients=2", "dataset.samples=400", f"model={model}", own, "model.join=sum"),
        *(f"model.network._target_={__name__}.Net", "threat.corrupt=1", "threat.beta=0.001"),
        *("rounds=1", "attack=square", "threat.queries=4", "certify=true", "bracket=0"),
    )
    assert record.metrics["certified_accuracy"] > 0
