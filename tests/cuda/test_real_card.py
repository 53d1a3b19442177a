"""What only a real card can show: that its kernels round as the proofs assume."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from tests.evasion.certificates.test_graphs import (
    CURVED,
    LEAD,
    PIECEWISE,
    SEEDS,
    WIDTH,
    RandomGraph,
)
from vfl_repro import Threat, audit
from vfl_repro.evasion.certificates import bounds
from vfl_repro.evasion.certificates.layers import Ends
from vfl_repro.evasion.certificates.propagation import Propagation
from vfl_repro.evasion.certificates.tracing import checked_graph
from vfl_repro.support.runtime import full_precision, seeded

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real card")
CARD = "cuda"


@contextmanager
def fast_arithmetic():
    """As many training scripts leave torch."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast(CARD):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


def assert_rounding_is_covered(net, rows):
    net = net.to(CARD).requires_grad_(False)
    rows = rows.to(CARD)
    with fast_arithmetic(), full_precision():
        graph = checked_graph(net, rows[:2])
        low, high = Propagation(graph, Ends(rows.double(), rows.double())).output_ends()
        real = net(rows).flatten(1)
    assert ((low <= real) & (real <= high)).all()


def test_the_rounding_of_a_linear_layer_is_covered():
    with seeded(0):
        assert_rounding_is_covered(nn.Linear(64, 256), torch.randn(512, 64))


@pytest.mark.parametrize("batch", [4, 256])
@pytest.mark.parametrize(
    ("channels", "side", "kernel"), [(4, 8, 3), (64, 8, 3), (128, 14, 3), (64, 16, 5), (32, 24, 9)]
)
def test_the_rounding_of_a_convolution_is_covered(channels, side, kernel, batch):
    """cuDNN may transform the maps, and then a huge value spoils outputs far from it."""
    with seeded(0):
        convolution = nn.Conv2d(channels, channels, kernel, padding=kernel // 2)
        rows = torch.randn(batch, channels * side * side)
    rows[:, side + 1] = 1e9
    net = nn.Sequential(nn.Unflatten(1, (channels, side, side)), convolution)
    assert_rounding_is_covered(net, rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_bound_exceeds_what_a_search_on_the_card_finds(seed, monkeypatch):
    monkeypatch.setattr(bounds, "STEPS", 5)
    net = RandomGraph(seed, PIECEWISE | CURVED).to(CARD)
    rows = net.rows.to(CARD)
    lead = LEAD.to(CARD)
    grid = torch.cartesian_prod(*[torch.linspace(-net.radius, net.radius, 11)] * WIDTH).to(CARD)
    radius = net.radius + 1e-6
    with fast_arithmetic(), full_precision():
        lowest = torch.stack([(net(row + grid).double() @ lead).min() for row in rows])
        graph = checked_graph(net, rows)
        box = (rows.double() - radius, rows.double() + radius)
        for method in (bounds.interval, bounds.crown, bounds.alpha_crown):
            assert not (method(graph, *box, lead.expand(2, 1, -1))[:, 0] > lowest).any()


@pytest.mark.usefixtures("empty_home")
def test_the_card_proves_what_the_cpu_does_whatever_the_caller_switched_on():
    with seeded(0):
        features = [torch.randn(64, 8), torch.randn(64, 8)]
        bottoms = [nn.Linear(8, 32), nn.Linear(8, 32)]
        convolution = [nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten()]
        top = nn.Sequential(*convolution, nn.Linear(32, 2))
    with torch.no_grad():
        embeddings = torch.cat([bottoms[0](features[0]), bottoms[1](features[1])], dim=1)
        top[-1].bias -= top(embeddings).mean(0)  # so that both classes occur
        labels = top(embeddings).argmax(1)

    def metrics(device):
        threat = Threat(corrupt=1, beta=0.02, queries=44)
        settings = {"rounds": 2, "certify": True, "bracket": 0, "device": device}
        return audit(bottoms, top, features, labels, threat=threat, **settings).metrics

    on_cpu = metrics("cpu")
    with fast_arithmetic():
        on_card = metrics(CARD)
    assert 0 < on_card["certified_accuracy"] <= on_card["robust_accuracy"] < 1
    assert on_card["certified_accuracy"] == on_cpu["certified_accuracy"]
