"""Random graphs of every layer, against exhaustive search and against a MILP.

`VFL_REPRO_SOAK=1` tries 200 graphs of each kind.
"""

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn
from torch.nn import functional

from tests import soak
from vfl_repro.evasion.certificates import bounds
from vfl_repro.evasion.certificates.branching import Branching
from vfl_repro.evasion.certificates.layers import Ends
from vfl_repro.evasion.certificates.tracing import checked_graph
from vfl_repro.support.runtime import seeded

SEEDS = range(soak.size(3, 200))
WIDTH = 4
LEAD = torch.tensor([1.0, -1.0], dtype=torch.float64)

# Each takes a linear layer and two earlier values. `Expression` can follow the first kind.
PIECEWISE = {
    "linear": lambda layer, x, y: layer(x),
    "relu": lambda layer, x, y: layer(x).relu(),
    "bare relu": lambda layer, x, y: x.relu(),
    "leaky": lambda layer, x, y: leaky(layer(x), 0.1),
    "absolute": lambda layer, x, y: leaky(x, -1.0),
    "clamp": lambda layer, x, y: x.clamp(-0.5, 1.0),
    "skip": lambda layer, x, y: x + layer(y).relu(),
    "difference": lambda layer, x, y: x - y * 0.5,
    "slices": lambda layer, x, y: joined(x[:, 1:], y[:, :1]),
}
CURVED = {
    "tanh": lambda layer, x, y: layer(x).tanh(),
    "sigmoid": lambda layer, x, y: (3 * x).sigmoid(),
    "silu": lambda layer, x, y: functional.silu(layer(x), inplace=True),
    "elu": lambda layer, x, y: functional.elu(layer(x), 2.5),
    "selu": lambda layer, x, y: functional.selu(x),
    "gelu": lambda layer, x, y: functional.gelu(layer(x)),
    "tanh gelu": lambda layer, x, y: functional.gelu(x, approximate="tanh"),
    "layer norm": lambda layer, x, y: functional.layer_norm(layer(x), [WIDTH], *layer.weight[:2]),
    "rms norm": lambda layer, x, y: functional.rms_norm(layer(x), [WIDTH], eps=0.1),
    "gate": lambda layer, x, y: x * layer(y).sigmoid(),
    "maximum": lambda layer, x, y: torch.maximum(x, layer(y)),
    "mean": lambda layer, x, y: layer(torch.stack([x, y])).mean(0),
    "in place": lambda layer, x, y: half_rectified(layer(x)),
}


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    """Every step must be sound, so a few of them show as much as many."""
    monkeypatch.setattr(bounds, "STEPS", 5)
    monkeypatch.setattr("vfl_repro.evasion.certificates.branching.MAX_SPLITS", 8)


def leaky(values, leak):
    if isinstance(values, Expression):
        return values.relu() - (values * -1).relu() * leak
    return functional.leaky_relu(values, leak)


def joined(first, second):
    if isinstance(first, Expression):
        return Expression(first.program, np.vstack([first.rows, second.rows]))
    return torch.cat([first, second], dim=1)


def half_rectified(values):
    values[:, :2].relu_()
    return values


class RandomGraph(nn.Module):
    def __init__(self, seed, kinds):
        super().__init__()
        rng = np.random.default_rng(seed)
        names = rng.choice(list(kinds), rng.integers(3, 7))
        self.steps = [(kinds[name], rng.integers(place + 1)) for place, name in enumerate(names)]
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in names)
        self.last = nn.Linear(WIDTH, 2)
        self.radius = rng.choice([0.03, 0.3, 1.0, 4.0])
        self.requires_grad_(False)
        with seeded(seed):
            for weight in self.parameters():
                weight.normal_(0, 0.8)
            self.rows = torch.randn(2, WIDTH)

    def forward(self, rows):
        values = [rows]
        for layer, (step, other) in zip(self.layers, self.steps, strict=True):
            values.append(step(Through(layer), values[-1], values[other]))
        return Through(self.last)(values[-1])


class Through:
    """A linear layer that takes an `Expression` too."""

    def __init__(self, layer):
        self.layer = layer
        self.weight = layer.weight

    def __call__(self, values):
        if not isinstance(values, Expression):
            return self.layer(values)
        rows = self.weight.double().numpy() @ values.rows
        rows[:, 0] += self.layer.bias.numpy()
        return Expression(values.program, rows)


class Program:
    """A MILP whose first variable is 1, and whose next ones are the inputs."""

    SIZE = 120

    def __init__(self, low, high):
        self.low, self.high, self.whole = np.zeros((3, self.SIZE))
        self.used = 1 + len(low)
        self.low[: self.used] = [1, *low]
        self.high[: self.used] = [1, *high]
        self.rules = []
        self.inputs = Expression(self, np.eye(self.SIZE)[1 : self.used])

    def variables(self, high, whole):
        places = self.used + np.arange(len(high))
        self.used += len(high)
        self.high[places] = high
        self.whole[places] = whole
        return np.eye(self.SIZE)[places]

    def minimum(self, row):
        limits = {"bounds": Bounds(self.low, self.high), "options": {"mip_rel_gap": 0}}
        return milp(row, constraints=self.rules, integrality=self.whole, **limits).fun


class Expression:
    """Values that are linear in a program's variables. It shares nothing with the bounds."""

    def __init__(self, program, rows):
        self.program = program
        self.rows = rows

    def __add__(self, other):
        return Expression(self.program, self.rows + other.rows)

    def __sub__(self, other):
        return self + other * -1

    def __mul__(self, factor):
        return Expression(self.program, self.rows * factor)

    def __getitem__(self, key):
        return Expression(self.program, self.rows[key[1]])

    def constant(self, value):
        return Expression(
            self.program, np.tile(value * np.eye(Program.SIZE)[0], (len(self.rows), 1))
        )

    def clamp(self, low, high):
        rising = (self - self.constant(low)).relu() - (self - self.constant(high)).relu()
        return rising + self.constant(low)

    def relu(self):
        program = self.program
        big = np.abs(self.rows) @ np.maximum(program.high, -program.low) + 1
        after = program.variables(big, whole=0)
        on = big[:, None] * program.variables(np.ones(len(big)), whole=1)
        program.rules += [
            LinearConstraint(after - self.rows, lb=0),
            LinearConstraint(after - on, ub=0),
            LinearConstraint(after - self.rows + on, ub=big),
        ]
        return Expression(program, after)


def assert_sound(net, radii, lowest, tolerance):
    """`lowest` has each row's least lead. Returns by how much α-CROWN falls short of it."""
    graph = checked_graph(net, net.rows)
    low = net.rows.double() - radii
    high = net.rows.double() + radii
    weights = LEAD.expand(len(low), 1, -1)
    for method in (bounds.interval, bounds.crown, bounds.alpha_crown):
        found = method(graph, low, high, weights)[:, 0]
        assert not (found > lowest + tolerance).any()
    enough = torch.full((1, 1), torch.inf, dtype=torch.float64)
    passed = bounds.tightest(graph, Ends(low[:1], high[:1]), weights[:1], enough)[1]
    assert not Branching(passed).proves(LEAD, float(lowest[0]) + tolerance)
    return lowest - found


@pytest.mark.parametrize("seed", SEEDS)
def test_no_bound_exceeds_what_a_search_of_the_box_finds(seed):
    net = RandomGraph(seed, PIECEWISE | CURVED)
    # A grid over two values, as float32 computes them, so with no tolerance at all.
    moving = np.random.default_rng(seed).permutation(WIDTH)[:2]
    radii = torch.zeros(WIDTH, dtype=torch.float64)
    radii[moving] = net.radius + 1e-6
    grid = torch.zeros(101**2, WIDTH)
    grid[:, moving] = torch.cartesian_prod(*[torch.linspace(-net.radius, net.radius, 101)] * 2)
    lowest = torch.stack([(net(row + grid).double() @ LEAD).min() for row in net.rows])
    assert_sound(net, radii, lowest, tolerance=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_bound_exceeds_the_minimum_that_a_milp_finds(seed):
    net = RandomGraph(seed, PIECEWISE)
    lowest = []
    for row in net.rows.double().numpy():
        program = Program(row - net.radius, row + net.radius)
        lowest.append(program.minimum(LEAD.numpy() @ net(program.inputs).rows))
    short = assert_sound(net, net.radius, torch.tensor(lowest), tolerance=1e-5)
    assert short.isfinite().all()


@pytest.mark.parametrize("name", PIECEWISE | CURVED)
def test_each_layer_s_bound_is_sound_and_tight_on_a_small_box(name):
    net = RandomGraph(1, {name: (PIECEWISE | CURVED)[name]})
    graph = checked_graph(net, net.rows)
    corners = torch.cartesian_prod(*[torch.tensor([-1e-3, 0, 1e-3])] * WIDTH)
    lowest = torch.stack([(net(row + corners).double() @ LEAD).min() for row in net.rows])
    box = (net.rows.double() - 1.001e-3, net.rows.double() + 1.001e-3)
    found = bounds.crown(graph, *box, LEAD.expand(2, 1, -1))[:, 0]
    assert (found <= lowest).all()
    assert (found > lowest - 0.02 * (1 + lowest.abs())).all()
