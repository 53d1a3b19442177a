from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from vfl_repro.leakage.layouts import Horizontal
from vfl_repro.leakage.network import first_linears
from vfl_repro.leakage.scores import psnr
from vfl_repro.leakage.solve.feature_fit import Encoder, Targets, sped_up
from vfl_repro.leakage.solve.images import ImageSolver
from vfl_repro.leakage.solve.pixels import Denoiser, descend, initial_progress

SHAPES = st.tuples(st.sampled_from([1, 3]), st.integers(1, 9), st.integers(1, 9))


@given(SHAPES)
def test_the_denoiser_keeps_plain_colours_and_fades_to_nothing(shape):
    denoise = partial(Denoiser(shape, "cpu"), colour=torch.full((2,), 2.0))
    generator = torch.Generator().manual_seed(0)
    plain = torch.rand(2, shape[0], 1, 1, generator=generator).expand(-1, *shape).contiguous()
    noisy = plain + 0.01 * torch.randn(plain.shape, generator=generator)
    torch.testing.assert_close(denoise(plain, torch.full((2,), 0.1)), plain)
    torch.testing.assert_close(denoise(noisy, torch.zeros(2)), noisy)
    assert (denoise(noisy, torch.full((2,), 0.1)) - plain).norm() <= (noisy - plain).norm() + 1e-6


@pytest.mark.parametrize("options", [{"padding": 2}, {"stride": 2}, {"dilation": 2, "padding": 1}])
def test_the_narrow_convolution_has_torchs_gradient(options):
    layer = nn.Conv2d(3, 5, (3, 4), **options)
    images = torch.rand(2, 3, 9, 10).requires_grad_()
    (ours,) = torch.autograd.grad(sped_up(layer)(images).sin().sum(), images)
    (torchs,) = torch.autograd.grad(layer(images).sin().sum(), images)
    assert sped_up(layer) is not layer
    torch.testing.assert_close(ours, torchs)


def test_equal_and_flat_images_come_back_in_their_places(workers, attack, photos):
    images = photos(12)
    images[:6] = torch.tensor([255, 255, 0, 0, 120, 121])[:, None, None, None]
    result = attack(workers(Horizontal(1), images=images, batch_size=6), ImageSolver(60))
    assert result.metrics["psnr_min"] > 30


def test_a_part_in_a_local_minimum_starts_again(workers):
    side = workers(Horizontal(1), count=4)
    generator = torch.Generator().manual_seed(0)
    layers = first_linears(side.model)[0].encoder.requires_grad_(False)
    images = side.images / 255
    features = layers(images)
    trapped = initial_progress(4, (3, 8, 8), generator)
    trapped["curvature"] += 1e9  # so that no step leaves it
    trapped["misfit"][:] = 0.1
    trapped["passes"][:] = torch.tensor([7, 7, 8, 8])
    encoder = Encoder(layers, (3, 8, 8), "cpu")
    targets = Targets(features, features >= 0)
    after = psnr(descend(encoder, targets, trapped, generator)["pixels"], images)
    assert after[2:].min() > after[:2].max() + 5
