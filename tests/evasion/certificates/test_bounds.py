import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn
from torch.nn import functional

from vfl_repro.evasion.certificates import bounds
from vfl_repro.evasion.certificates.branching import Branching
from vfl_repro.evasion.certificates.layers import Ends
from vfl_repro.evasion.certificates.provers import SLACK, prover_for
from vfl_repro.evasion.certificates.tracing import NoBoundError, checked_graph
from vfl_repro.models.hardened import Clip
from vfl_repro.models.paper import JoinStrips, SigmoidLogits
from vfl_repro.models.winograd import SmallMapConv
from vfl_repro.support.runtime import seeded

METHODS = (bounds.interval, bounds.crown, bounds.alpha_crown)
QUICK = settings(max_examples=3, phases=[Phase.generate])
SEEDS = st.integers(0, 10**6)
RADII = st.sampled_from([0.02, 0.3, 2.0])
WIDTH = 16


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, 6)
        self.second = nn.Linear(6, 3)

    def forward(self, rows):
        hidden = self.first((rows.view(rows.size(0), -1) - 0.5) / 2)
        hidden.relu_()
        return self.second(functional.dropout(1 - hidden, 0.5, self.training)).log_softmax(-1)


def pooled(pool, outputs):
    conv = nn.Conv2d(1, 2, 2, padding=1)
    start = [nn.Unflatten(1, (1, 4, 4)), conv, nn.BatchNorm2d(2), nn.ReLU(), pool, nn.Flatten()]
    return nn.Sequential(*start, nn.Linear(outputs, 5), nn.ReLU(), nn.Linear(5, 3))


NETWORKS = {
    "dense": lambda: nn.Sequential(
        *(nn.Linear(WIDTH, 7), nn.BatchNorm1d(7), nn.ReLU(inplace=True), nn.Dropout()),
        *(nn.Linear(7, 6), nn.ReLU(), nn.BatchNorm1d(6), nn.Linear(6, 3)),
    ),
    "max-pool": lambda: pooled(nn.MaxPool2d(2, ceil_mode=True), 18),
    "overlapping max-pool": lambda: pooled(nn.MaxPool2d(3, 2, padding=1), 18),
    "mean-pool": lambda: pooled(nn.AvgPool2d(2), 8),
    "strips": lambda: nn.Sequential(
        *(JoinStrips([(1, 4, 2)] * 2, axis=3), SmallMapConv(1, 2), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(8, 1), SigmoidLogits()),
    ),
    "1-d": lambda: nn.Sequential(
        *(nn.Unflatten(1, (2, 8)), nn.Conv1d(2, 3, 3, 2, 1, padding_mode="reflect"), nn.ReLU()),
        *(nn.AdaptiveMaxPool1d(2), nn.Flatten(), nn.Linear(6, 3)),
    ),
    "clip": lambda: nn.Sequential(Clip(-torch.ones(WIDTH), torch.ones(WIDTH)), nn.Linear(WIDTH, 3)),
    "functional": Functional,
}


def made(build, seed, width=WIDTH):
    with seeded(seed):
        net = build().eval().requires_grad_(False)
        rows = torch.randn(3, width)
        for name, value in net.state_dict().items():
            if name.endswith(("weight", "bias", "running_mean")):
                value.normal_()
            elif name.endswith("running_var"):
                value.uniform_(0.2, 3)
    return net, rows


def found_by_each(net, rows, radii):
    classes = net(rows.clone()).argmax(1)
    graph = checked_graph(net, rows, outputs="logits")
    low = rows.double() - radii
    high = rows.double() + radii
    weights = bounds.leads(classes, graph.sizes[-1], low)
    return classes, [method(graph, low, high, weights) for method in METHODS]


@pytest.mark.parametrize("name", NETWORKS)
@QUICK
@given(seed=SEEDS, radius=RADII)
def test_no_point_of_a_grid_lies_below_a_bound(name, seed, radius):
    net, rows = made(NETWORKS[name], seed)
    moving = np.random.default_rng(seed).permutation(WIDTH)[:4]
    radii = torch.zeros(WIDTH)
    grid = torch.zeros(7**4, WIDTH)
    radii[moving] = radius
    grid[:, moving] = torch.cartesian_prod(*[torch.linspace(-radius, radius, 7)] * 4)
    classes, found = found_by_each(net, rows, radii)
    for sample, row in enumerate(rows):
        scores = net(row + grid)
        lowest = (scores[:, classes[sample], None] - scores).amin(0)
        assert all((bound[sample] <= lowest + 1e-6).all() for bound in found)
    assert (found[0] <= found[1] + 1e-9).all()
    assert (found[1] <= found[2] + 1e-9).all()


@pytest.mark.parametrize("name", NETWORKS)
def test_a_box_of_one_point_gives_the_model_s_own_leads(name):
    net, rows = made(NETWORKS[name], 0)
    classes, found = found_by_each(net, rows, 0.0)
    scores = net(rows.clone())
    for bound in found:
        assert bound.float() == pytest.approx(scores[range(3), classes, None] - scores, abs=0.05)


def exact_minimum(linears, weights, low, high):
    """Of `weights` times a ReLU network's output, with a binary variable for each unit."""
    sizes = [len(low), *(2 * layer.out_features for layer in linears[:-1])]
    count = sum(sizes)
    start = len(low)
    inputs = np.arange(len(low))
    floor = np.zeros(count)
    ceiling = np.ones(count)
    whole = np.zeros(count)
    rules = []
    floor[:start] = low
    ceiling[:start] = high
    for layer in linears[:-1]:
        matrix = layer.weight.double().numpy()
        bias = layer.bias.numpy()
        size = layer.out_features
        big = np.abs(matrix) @ np.maximum(ceiling[inputs], -floor[inputs]) + np.abs(bias) + 1
        units = start + np.arange(size)
        switches = start + size + np.arange(size)
        before, after, on = np.zeros((3, size, count))
        before[:, inputs] = matrix
        after[:, units] = np.eye(size)
        on[:, switches] = np.diag(big)
        rules += [LinearConstraint(after - before, lb=bias), LinearConstraint(after - on, ub=0)]
        rules.append(LinearConstraint(after - before + on, ub=bias + big))
        ceiling[units] = big
        whole[switches] = 1
        inputs = units
        start = start + 2 * size
    cost = np.zeros(count)
    cost[inputs] = weights @ linears[-1].weight.double().numpy()
    limits = {"bounds": Bounds(floor, ceiling), "options": {"mip_rel_gap": 0}}
    best = milp(cost, constraints=rules, integrality=whole, **limits)
    return best.fun + weights @ linears[-1].bias.numpy()


def two_hidden_layers():
    return nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2))


@settings(QUICK, max_examples=5)
@given(seed=SEEDS, radius=RADII)
def test_no_bound_exceeds_the_exact_minimum(seed, radius):
    net, rows = made(two_hidden_layers, seed, 5)
    classes, found = found_by_each(net, rows, radius)
    for sample, (row, own) in enumerate(zip(rows.numpy(), classes.tolist(), strict=True)):
        weights = np.eye(2)[own] - np.eye(2)[1 - own]
        exact = exact_minimum(net[::2], weights, row - radius, row + radius)
        assert all(bound[sample, 1 - own] <= exact + 1e-4 for bound in found)


def branched(net, row, radii, weights):
    graph = checked_graph(net, row, outputs="logits")
    box = Ends(row.double() - radii, row.double() + radii)
    enough = torch.full((1, 1), torch.inf, dtype=torch.float64)
    return Branching(bounds.tightest(graph, box, weights.view(1, 1, -1), enough)[1])


@settings(QUICK, max_examples=5)
@given(seed=SEEDS)
def test_branching_never_passes_the_exact_minimum(seed):
    net, rows = made(two_hidden_layers, seed, 5)
    weights = torch.tensor([1.0, -1.0], dtype=torch.float64)
    exact = exact_minimum(net[::2], weights.numpy(), rows[0].numpy() - 1, rows[0].numpy() + 1)
    assert not branched(net, rows[:1], 1.0, weights).proves(weights, exact + 1e-4)


def test_branching_mostly_closes_half_the_gap_that_alpha_crown_leaves():
    # Its parts and steps are limited, so it does not do so for every network.
    weights = torch.tensor([1.0, -1.0], dtype=torch.float64)
    closed = 0
    for seed in range(5):
        net, rows = made(two_hidden_layers, seed, 5)
        low = rows[:1].double() - 1
        high = rows[:1].double() + 1
        exact = exact_minimum(net[::2], weights.numpy(), low[0].numpy(), high[0].numpy())
        bound = bounds.alpha_crown(checked_graph(net, rows), low, high, weights.view(1, 1, -1))
        closed += branched(net, rows[:1], 1.0, weights).proves(weights, (exact + float(bound)) / 2)
    assert closed >= 3


@pytest.mark.parametrize("name", ["dense", "overlapping max-pool", "1-d"])
def test_branching_never_passes_a_point_of_a_grid(name):
    net, rows = made(NETWORKS[name], 1)
    radii = torch.zeros(WIDTH)
    grid = torch.zeros(21**2, WIDTH)
    radii[5:7] = 2
    grid[:, 5:7] = torch.cartesian_prod(*[torch.linspace(-2, 2, 21)] * 2)
    weights = torch.tensor([1.0, -1.0, 0.0], dtype=torch.float64)
    lowest = float((net(rows[:1] + grid).double() @ weights).min())
    assert not branched(net, rows[:1], radii, weights).proves(weights, lowest + 1e-4)


def test_each_dearer_bound_is_tighter():
    totals = np.zeros(3)
    for seed in range(5):
        _, found = found_by_each(*made(two_hidden_layers, seed, 5), 0.3)
        totals += [bound.sum() for bound in found]
    assert totals[0] + 1 < totals[1] < totals[2] - 1


def test_a_lead_that_float32_loses_is_not_proved():
    net = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 2, bias=False)).requires_grad_(False)
    net[0].weight[:] = torch.tensor([[1.0], [0.0]])
    net[0].bias[:] = 2.0**24
    net[1].weight[:] = torch.tensor([[0.0, 0], [1, -1]])
    rows = torch.full((1, 1), 0.5)
    assert net(rows).argmax(1) == 0  # in exact arithmetic class 1 leads by 0.5
    weights = bounds.leads(torch.tensor([1]), 2, rows.double())
    for method in METHODS:
        assert (
            method(checked_graph(net, rows * 0), rows.double(), rows.double(), weights)[0, 0]
            < SLACK
        )


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.function = function

    def forward(self, rows):
        return self.function(self.layer, rows)


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda _, inputs, output: output.sin())
    return layer


def caught(layer, rows):
    try:
        return layer(rows) * rows.max().item()
    except Exception:
        return layer(rows)


def overwritten(layer, rows):
    hidden = layer(rows)
    hidden[:, :2].sin_()
    return hidden


REFUSED = {
    r"mish in Mish \(layer 0.1\)": lambda: nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Mish())),
    "softmax anywhere but at the end": lambda: nn.Sequential(nn.Softmax(1), nn.Linear(4, 4)),
    "sin in Linear": hooked,
    "sin in Calls": lambda: Calls(overwritten),
    "across samples": lambda: Calls(lambda layer, x: layer(x[[1, 0, 2]])),
    "operation across": lambda: Calls(lambda layer, x: layer(x - x.mean(0))),
    "an operation across": lambda: Calls(lambda layer, x: x + torch.arange(len(x)).unsqueeze(1)),
    "depends on a tensor's values": lambda: Calls(lambda layer, x: x if x.sum() < 1e6 else -x),
    "`item`": lambda: Calls(caught),
    "gt": lambda: Calls(lambda layer, x: layer(x) * (1 + len(x[x > 100]))),
    "numpy": lambda: Calls(lambda layer, x: layer(torch.from_numpy(x.numpy()))),
    "tolist": lambda: Calls(lambda layer, x: layer(x) + torch.tensor(x.tolist()).relu()),
    "less than float32": lambda: Calls(lambda layer, x: layer(x.to(torch.half).float())),
    "another type": lambda: Calls(lambda layer, x: x.view(torch.int32).float()),
    "reciprocal": lambda: Calls(lambda layer, x: 1 / layer(x)),
    "div by values": lambda: Calls(lambda layer, x: x / layer(x)),
    "product of two branches": lambda: Calls(lambda layer, x: (x[..., None] @ x[:, None])[:, 0]),
    "dropout": lambda: Calls(lambda layer, x: functional.dropout(layer(x))),
    "randomness": lambda: Calls(lambda layer, x: layer(x) + 1e-9 * torch.randn(4)),
    "TorchScript": lambda: torch.jit.script(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("reason", REFUSED)
@torch.no_grad()
def test_what_has_no_bound_is_named(reason):
    with pytest.raises(NoBoundError, match=reason):
        prover_for(REFUSED[reason]().eval(), torch.ones(3, 4))


def test_a_convolutional_model_of_the_paper_has_a_bound():
    from vfl_repro.models.exported import _built_in

    recipe = {"name": "paper", "with": {"task": "cifar10"}, "classes": 10}
    bottoms, top = _built_in(recipe | {"shapes": [(3, 8, 4)] * 2})
    with torch.no_grad():
        width = 2 * bottoms[0](torch.zeros(2, 3, 8, 4))[0].numel()
        graph = checked_graph(top.eval(), torch.rand(2, width))
    kinds = {type(node.layer).__name__ for node in graph.nodes}
    assert kinds >= {"Winograd", "Scale", "Relu", "MaxPool", "Dense"}
