import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vfl_repro.leakage.defenses import (
    ClippedNoise,
    FakeGradients,
    HiddenIndices,
    Pruning,
    Quantization,
)

GRADIENT = torch.randn(50, 40, generator=torch.Generator().manual_seed(1)) ** 3


def protect(defense, gradient=GRADIENT):
    return defense.protect({"w": gradient}, torch.Generator().manual_seed(0))["w"]


@given(st.floats(1e-3, 1e3))
def test_clipping_bounds_the_norm_and_keeps_the_direction(clip):
    sent = protect(ClippedNoise(clip, 0))
    torch.testing.assert_close(sent, GRADIENT * min(1, clip / GRADIENT.norm()))


def test_noise_has_the_given_spread():
    noise = protect(ClippedNoise(1e6, 0.5)) - GRADIENT
    assert noise.std().item() == pytest.approx(0.5, rel=0.05)


@given(st.floats(0, 1))
def test_pruning_zeroes_the_smallest_entries(share):
    sent = protect(Pruning(share))
    dropped = GRADIENT.abs().flatten().argsort()[: int(share * 2000)]
    assert sent.flatten().equal(GRADIENT.flatten().index_fill(0, dropped, 0))


@given(st.floats(0, 1))
def test_pruning_counts_the_zeros_that_are_there(share):
    half = GRADIENT * (torch.arange(40) % 2)
    assert (protect(Pruning(share), half) == 0).sum() == max(1000, int(share * 2000))


@given(st.integers(2, 8))
def test_quantization_is_unbiased_on_few_levels(bits):
    sent = protect(Quantization(bits))
    step = GRADIENT.abs().max() / (2 ** (bits - 1) - 1)
    assert len(sent.unique()) < 2**bits
    assert (sent - GRADIENT).abs().max() <= step * 1.001
    assert (sent - GRADIENT).mean().abs() < 0.05 * step


def test_fake_gradients_cut_the_tails_and_keep_signs_and_ranks():
    sent = protect(FakeGradients())
    assert sent.sign().equal(GRADIENT.sign())
    assert sent.abs().max() < 0.5 * GRADIENT.abs().max()
    assert (sent.abs().flatten()[GRADIENT.abs().flatten().argsort()].diff() >= 0).all()


@pytest.mark.parametrize(
    "defense", [ClippedNoise(1, 0), Pruning(), Quantization(), FakeGradients()]
)
def test_a_zero_gradient_stays_zero(defense):
    assert protect(defense, torch.zeros(3, 3)).equal(torch.zeros(3, 3))


def test_hidden_indices_and_labels_are_not_sent(workers):
    seen, _ = workers(defense=HiddenIndices()).respond(0)
    assert seen.indices is None
    assert seen.labels is None


def test_the_model_trains_on_the_defended_gradient(workers):
    side = workers(defense=Pruning(1.0), learning_rate=1.0)
    before = [parameter.clone() for parameter in side.model.parameters()]
    side.update(side.respond(0)[0])
    assert all(map(torch.equal, before, side.model.parameters()))
