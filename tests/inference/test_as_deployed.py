"""A user's own weights and rows, where a fresh training of single rows would read too safe."""

import pandas as pd
import torch
from torch import nn

from vfl_repro import audit_federation, audit_inference
from vfl_repro.inference import Decoder, Inversion, LabelDP, Norm


def test_a_bottom_that_scales_raw_units_itself_is_attacked_with_its_own_weights(monkeypatch):
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 1)
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_EPOCHS", 2)
    quick = {"decoder": Decoder(steps=0), "inversion": Inversion(steps=50)}
    monkeypatch.setattr("vfl_repro.inference.checks.attacks_on_training", lambda _: quick)
    torch.manual_seed(0)
    spread = torch.tensor([2e4, 10, 5e3])
    features = {"bank": torch.randn(500, 2), "shop": torch.randn(500, 3) * spread}
    bottoms = {"bank": nn.Linear(2, 2), "shop": nn.Sequential(nn.Linear(3, 8), nn.Tanh())}
    bottoms["shop"][0].weight.data /= spread
    top = nn.Linear(10, 2)
    labels = (features["bank"][:, 0] > 0).long()
    record = audit_federation(
        *(bottoms, top, features, labels),
        training_features=features,
        training_labels=labels,
        checks=["features"],
        threat={"trusted": ["bank"]},
        fixes=False,
        require={"leak_r2": "<0.5"},
    )
    assert record.metrics["leak_r2"] > 0.95
    assert "your own weights" in record.tables["findings"].set_index("check")["note"]["features"]
    assert not record.metrics["passed"]


def test_a_named_index_that_repeats_groups_the_rows():
    torch.manual_seed(0)
    customers = pd.Index(range(40), name="customer_id").repeat(5)
    features = [pd.DataFrame(torch.randn(200, 2).numpy(), index=customers) for _ in range(2)]
    record = audit_inference(
        *([nn.Linear(2, 2), nn.Linear(2, 2)], nn.Linear(4, 2), features),
        pd.Series(customers % 2, index=customers),
        defense=LabelDP(epsilon=1),
        attacks={"norm": Norm(1)},
        epochs=1,
    )
    assert record.metrics["epsilon"] == 5
