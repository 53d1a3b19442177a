import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import soak
from vfl_repro.leakage.defenses import ClippedNoise, FakeGradients, Pruning, Quantization
from vfl_repro.leakage.layouts import Horizontal, Vertical
from vfl_repro.leakage.network import first_linears
from vfl_repro.leakage.solve import distorted
from vfl_repro.leakage.solve.distorted import DistortedFeatures, Systems
from vfl_repro.leakage.solve.images import ImageSolver
from vfl_repro.models.cafe import Cafe

NARROW = Cafe((8, 32), (64, 16), (64, 16))
LAYOUTS = [Vertical(2), Horizontal(2)]


def errors(side, *marks):
    """After each number of rounds: the known features' relative error, and their share."""
    layers = first_linears(side.model)
    regression = DistortedFeatures(side.setting, layers)
    parts = side.setting.layout.split(side.images / 255)
    true = torch.stack([first.encoder(part) for first, part in zip(layers, parts, strict=True)])
    watched = [name for first in layers for name in first.parameter_names]
    for number in range(marks[-1]):
        seen = side.respond(number, watched)[0]
        regression.observe(seen, seen.distortion)
        if number + 1 in marks:
            values, known = regression.estimate()
            error = (values - true)[known].norm() / true[known].norm()
            yield float(error.detach()), float(known[true > 0].double().mean())


@pytest.mark.parametrize(
    ("layout", "defense"), soak.crossed(LAYOUTS, [Pruning(0.8), FakeGradients()]), ids=type
)
def test_censored_gradients_give_exact_features(workers, layout, defense):
    ((error, share),) = errors(workers(layout, count=8, model=NARROW, defense=defense), 60)
    assert error < 5e-3
    assert share > 0.8


@pytest.mark.parametrize(
    ("layout", "defense"), soak.crossed(LAYOUTS, [Quantization(), ClippedNoise(9, 2e-4)]), ids=type
)
def test_unbiased_distortion_averages_away(workers, layout, defense):
    (early, _), (late, _) = errors(workers(layout, count=8, model=NARROW, defense=defense), 30, 110)
    assert late < min(0.7 * early, 0.1)


@given(st.integers(0, 2**16), st.sampled_from([Pruning(), FakeGradients()]), st.integers(1, 3))
def test_no_changed_entry_passes_for_exact(seed, defense, power):
    generator = torch.Generator().manual_seed(seed)
    true = torch.randn(64, 200, generator=generator) ** power
    sent = defense.protect_tensor(true, generator)
    exact = defense.distortion.weights(sent).bool()
    assert sent[exact].equal(true[exact])
    assert power == 1 or exact.double().mean() > 0.09


def test_an_unknown_without_equations_stays_open():
    systems = Systems({}, "test", images=3)
    factors = torch.tensor([[1.0, 2, 0], [0, 1, 3]])
    truth = torch.tensor([[4.0, 5], [6, 7]])
    weights = torch.tensor([[1.0, 1], [1, 0], [1, 0]])
    systems.add(torch.tensor([2, 0]), factors, factors.T @ truth, weights)
    values, open_shares = systems.solve(1e-8)
    known = open_shares < 1e-3
    assert known.tolist() == [[True, False], [False, False], [True, True]]
    assert values[known].tolist() == pytest.approx([6, 4, 5], abs=1e-4)


def test_it_stops_watching_once_every_feature_is_exact(workers, attack):
    side = workers(Horizontal(1), count=8, model=NARROW, defense=FakeGradients())
    result = attack(side, ImageSolver(12), rounds=1000)
    assert result.rounds < 100
    assert "watches for longer" not in result.findings


def test_a_defence_that_is_not_modelled_says_so(workers, attack, monkeypatch):
    monkeypatch.setattr(distorted, "MOST_BYTES", 0)
    side = workers(Horizontal(1), count=8, model=NARROW, defense=Pruning())
    findings = attack(side, ImageSolver(12), rounds=40).findings
    assert "overstates its protection" in findings
    assert "The score is that of 40 rounds" in findings
