"""A user's model has only the clip that it holds, or that its user states."""

import pytest
import torch
from torch import nn

from vfl_repro import audit_federation, load_model


def gate(bottoms, top, **options):
    """The bank's score decides, unless the shop sends far more than it ever did in training."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(200) % 2
    bank = 2.0 * labels[:, None] - 1 + 0.1 * torch.randn(200, 2, generator=generator)
    shop = 2 * torch.rand(200, 2, generator=generator) - 1
    return audit_federation(
        bottoms,
        top,
        [bank[:40], shop[:40]],
        labels[:40],
        training_features=[bank[40:], shop[40:]],
        training_labels=labels[40:],
        threat={"trusted": [1], "queries": 20, **options.pop("threat", {})},
        checks=["evasion"],
        fixes=False,
        worth=False,
        betas=[],
        examples=0,
        require={"certified_accuracy": ">=0.99"},
        **options,
    ).metrics


@pytest.fixture
def network():
    network = nn.Module()
    network.bottoms = nn.ModuleList([nn.Identity(), nn.Identity()])
    network.top = nn.Linear(4, 2, bias=False)
    network.top.weight.data = torch.tensor([[0, 0, 0, 0], [1, 0, 0.1, 0.1]])
    return network


def test_no_clip_is_assumed(network):
    metrics = gate(network.bottoms, network.top)
    assert not metrics["passed"]
    assert metrics["robust_accuracy"] == 0


def test_a_stated_clip_proves_and_so_does_its_export(network, tmp_path):
    assert gate(network.bottoms, network.top, threat={"clip": True}, export=tmp_path)["passed"]
    exported = load_model(tmp_path, network)
    assert gate(exported.bottoms, exported.top)["certified_accuracy"] == 1
