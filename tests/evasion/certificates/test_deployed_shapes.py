"""Models as teams deploy them: wide, exported, with tables, or with a clamp of their own."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.evasion.robustness.models import QUICK, audited, trained
from vfl_repro import Threat, audit, audit_federation
from vfl_repro.evasion import CertifiedTraining, Square
from vfl_repro.evasion.certificates import bounds, curves, propagation
from vfl_repro.evasion.certificates.layers import Ends
from vfl_repro.evasion.certificates.proofs import Proofs, Region, embedding_ends
from vfl_repro.evasion.certificates.provers import prover_for
from vfl_repro.evasion.certificates.tracing import checked_graph
from vfl_repro.models.winograd import SmallMapConv
from vfl_repro.support.runtime import seeded

INFINITY = torch.tensor(torch.inf)
LEAD = torch.tensor([[[1.0, -1.0]]], dtype=torch.float64)


class Calls(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def proved(top, clean, widths, low, high):
    """By the cheap bounds, against the last client."""
    scores = top(clean)
    classes = (scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > 0).long().numpy()
    region = Region(clean, widths, low, high)
    rivals = np.arange(2) != classes[:, None]
    proofs = Proofs(prover_for(top, clean), region, [(len(widths) - 1,)], classes, rivals)
    proofs.try_cheaply(np.arange(len(clean)))
    return proofs.proved[0]


@pytest.mark.parametrize(("width", "honest"), [(256, 2100), (768, 4), (1024, 4), (5000, 4)])
def test_units_that_cancel_are_proved_at_any_width(width, honest):
    """The answer is constant, and only intervals miss that."""
    top = nn.Sequential(
        nn.Linear(honest + 4, 2), nn.ReLU(), nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 2)
    ).requires_grad_(False)
    for weight in top.parameters():
        weight.zero_()
    top[0].weight[:, -4:] = 1
    top[0].bias[:] = 10
    top[2].weight[:] = torch.tensor([10.0, -10])
    top[2].bias[:] = -0.1
    top[4].weight[1] = 1
    top[4].bias[0] = 3
    with seeded(0):
        clean = torch.rand(3, honest + 4)
    assert proved(top, clean, [honest, 4], clean - 0.1, clean + 0.1).all()


def test_chunks_change_no_bound_and_none_outgrows_its_limit(monkeypatch):
    with seeded(0):
        layers = [nn.Linear(500, 40), nn.Tanh(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 2)]
        rows = torch.randn(1, 500)
    graph = checked_graph(nn.Sequential(*layers).requires_grad_(False), rows)
    radii = 3.0 * (torch.arange(500) < 8)
    box = (rows.double() - radii, rows.double() + radii)
    whole = bounds.crown(graph, *box, LEAD)
    sizes = []
    dot = propagation.dot
    monkeypatch.setattr(propagation, "CHUNK_WEIGHTS", 400)
    monkeypatch.setattr(propagation, "dot", lambda x, y: sizes.append(x.numel()) or dot(x, y))
    assert bounds.crown(graph, *box, LEAD) == pytest.approx(whole, abs=1e-12)
    assert max(sizes) == 400  # so none has a column for the 492 honest values


LIMITERS = {
    "clamp": lambda x: x.clamp(-1, 1),
    "scaled": lambda x: functional.hardtanh(x / 2) * 2,
    "by party": lambda x: torch.cat([x[:, :1], x[:, 1:].tanh()], dim=1),
}


@pytest.mark.parametrize("name", LIMITERS)
def test_a_top_s_own_clamp_is_proved_against_any_number(name):
    top = Calls(lambda x: LIMITERS[name](x) @ torch.tensor([[1.0], [0.2]]))
    clean = torch.cartesian_prod(torch.linspace(-3, 3, 40), torch.tensor([0.1]))
    survives = np.ones(len(clean), bool)
    for sent in (-torch.inf, -3e38, 3e38, torch.inf):
        changed = clean.index_fill(1, torch.tensor(1), sent)
        survives &= ((top(changed) > 0) == (top(clean) > 0))[:, 0].numpy()
    assert 0.7 < survives.mean() < 1
    assert proved(top, clean, [1, 1], -INFINITY, INFINITY).tolist() == survives.tolist()


NAN_MAKERS = {
    "a factor of 0": lambda x: (x * torch.tensor([1.0, 0])).clamp(-1, 1),
    "a weight of 0": lambda x: (x @ torch.tensor([[1.0, 0], [0, 0]])).clamp(-1, 1),
    "a difference": lambda x: (x - x * torch.tensor([0, 1.0]).exp()).clamp(-1, 1),
    "silu": lambda x: functional.silu(x).clamp(-1, 1),
}


@pytest.mark.parametrize("name", NAN_MAKERS)
def test_nothing_is_proved_where_infinity_gives_nan_before_the_clamp(name):
    top = Calls(lambda x: NAN_MAKERS[name](x).sum(1, keepdim=True) + 5)
    assert top(torch.tensor([[1, -torch.inf]])).isnan()
    assert not proved(top, torch.ones(1, 2), [1, 1], -INFINITY, INFINITY).any()


def test_an_audit_proves_a_scorecard_that_clamps_its_own_inputs():
    top = Calls(lambda x: x.clamp(-1, 1) @ torch.tensor([[1.0], [0.2]]))
    bank = np.linspace(-3, 3, 20, dtype=np.float32)[:, None]
    record = audit_federation(
        *([nn.Identity()] * 2, top, [bank, bank[::-1] / 30], bank[:, 0] > 0),
        threat={"trusted": [1], "queries": 8, "clip": False},
        checks=["evasion"],
        fixes=False,
        betas=[],
        examples=0,
    )
    assert record.metrics["certified_accuracy"] == record.metrics["robust_accuracy"] == 0.9
    assert "NaN passes through a clamp" in " ".join(record.tables["findings"]["note"].dropna())


@pytest.mark.parametrize(
    "function", [torch.tanh, torch.sigmoid, functional.silu, functional.gelu, functional.elu]
)
def test_an_activation_in_float32_stays_between_its_lines(function):
    layer = checked_graph(Calls(function), torch.zeros(1, 200)).nodes[1].layer
    assert isinstance(layer, curves.Smooth)
    with seeded(0):
        ends = (torch.randn(2, 1, 200) * torch.logspace(-3, 3, 200)).sort(0).values
        tilt = torch.rand(1, 2, 200).double()
    box = Ends(*ends.double())
    lines = layer.lines(box, tilt)
    points = ends[0].lerp(ends[1], torch.linspace(0, 1, 500).unsqueeze(1)).clamp(*ends)
    assert (function(points) >= lines.lower * points + lines.below - layer.error(box)).all()
    assert (function(points) <= lines.upper * points + lines.above + layer.error(box)).all()


def test_layer_norm_s_rounding_is_covered_far_from_zero():
    top = nn.LayerNorm(64).requires_grad_(False)
    with seeded(0):
        rows = torch.randn(6, 64) + torch.logspace(0, 5, 6).unsqueeze(1)
    graph = checked_graph(top, rows[:1])
    low, high = propagation.Propagation(graph, Ends(rows.double(), rows.double())).output_ends()
    assert ((low <= top(rows)) & (top(rows) <= high)).all()
    assert (high - low)[0].max() < 0.02


def test_the_rounding_of_winograd_s_kernel_is_covered():
    """One huge value spoils outputs that a plain convolution does not even take it into."""
    with seeded(0):
        top = nn.Sequential(nn.Unflatten(1, (1, 4, 4)), SmallMapConv(1, 2)).requires_grad_(False)
        rows = torch.randn(4, 16)
    graph = checked_graph(top, rows)
    rows[:, 5] = 1e6
    low, high = propagation.Propagation(graph, Ends(rows.double(), rows.double())).output_ends()
    real = top(rows).flatten(1)
    assert (real - graph.run(rows.double()))[:, 15].abs().max() > 1e-3
    assert ((low <= real) & (real <= high)).all()


def tables():
    with seeded(0):
        layers = nn.Embedding(6, 3), nn.EmbeddingBag(6, 3), nn.Linear(7, 4)

    def forward(table, bag, linear, codes, number):
        parts = [table(codes[:, 0].long().clamp(0, 2) + 3), bag(codes[:, 1:].long()), number]
        return linear(torch.cat(parts, dim=1)).relu()

    return Calls(forward, *layers).requires_grad_(False)


def test_the_ends_of_a_bottom_with_tables_are_those_of_trying_every_code():
    bottom = tables()
    every = torch.cartesian_prod(*[torch.arange(3.0)] * 3, torch.tensor([-1.0, 1]))
    inputs = every[:, :3], every[:, 3:]
    low, high = every.double().aminmax(dim=0)
    found = embedding_ends(bottom, inputs, low=low, high=high, step=high * torch.inf, categories=[])
    least, most = bottom(*inputs).aminmax(dim=0)
    assert ((found.low <= least) & (most <= found.high)).all()
    assert (found.high - found.low).max(0).values.sum() < (most - least).sum() + 1e-3


def test_an_audit_proves_a_party_with_codes_and_several_inputs():
    rng = np.random.default_rng(0)
    bank = rng.uniform(-6, 6, (300, 1)).astype(np.float32)
    shop = rng.integers(3, size=(300, 3)), rng.normal(size=(300, 1)).astype(np.float32)
    found = audit(
        [nn.Identity(), tables()],
        Calls(lambda x: x[:, :1] + x[:, 1:2] - 1),
        [bank[:20], tuple(part[:20] for part in shop)],
        bank[:20, 0] > 0,
        training_features=[bank, shop],
        threat=Threat(reach="features", corrupt=1, trusted=[1], queries=100),
        attack=Square(),
        certify=True,
        **QUICK,
    ).metrics
    assert 0.5 < found["certified_accuracy"] == found["robust_accuracy"] < 1


def residual():
    """The trained top, with a block of curved layers beside its hidden one."""
    first, _, last = copy.deepcopy(trained().top)
    with seeded(0):
        block = nn.Sequential(
            nn.LayerNorm(12), nn.Linear(12, 12), nn.GELU(), nn.BatchNorm1d(12), nn.Dropout()
        )

    def forward(first, block, last, rows):
        hidden = functional.leaky_relu(first(rows))
        return last(hidden + block(hidden))

    return Calls(forward, first, block, last).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def exported():
    batch = {0: torch.export.Dim("batch")}
    return torch.export.export(
        residual(), (torch.rand(4, 18),), dynamic_shapes=((batch,),)
    ).module()


def test_an_exported_top_has_the_bounds_of_its_module(exported):
    rows = torch.linspace(0, 3, 36).view(2, 18)
    given = (
        rows.double() - 0.05,
        rows.double() + 0.05,
        bounds.leads(torch.arange(2), 3, rows.double()),
    )
    eager, ours = (bounds.crown(checked_graph(top, rows), *given) for top in (residual(), exported))
    assert torch.allclose(eager, ours)


@pytest.mark.parametrize("form", ["exported", "probabilities"])
def test_certified_training_takes_what_certificates_take(form, exported):
    net = copy.deepcopy(trained())
    net.top = exported
    if form == "probabilities":
        net.top = Calls(lambda top, x: (top(x) / 3).softmax(1), residual())
    defense = CertifiedTraining(length=0.03, learning_rate=0.02, batch_size=128)
    found = audited({"beta": 0.1}, net, defense=defense, certify=True, measure_arms=False).metrics
    assert found["certified_accuracy"] > 0.8
