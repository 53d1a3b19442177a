import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from vfl_repro.federation.layouts import Horizontal
from vfl_repro.leakage.inversions.solve.images import ImageSolver
from vfl_repro.leakage.inversions.solve.pixels.denoiser import Denoiser
from vfl_repro.leakage.inversions.solve.pixels.narrow import sped_up

SHAPES = st.tuples(st.sampled_from([1, 3]), st.integers(1, 9), st.integers(1, 9))


@given(SHAPES)
def test_the_denoiser_keeps_plain_colours_and_fades_to_nothing(shape):
    denoise, generator = Denoiser(shape, "cpu"), torch.Generator().manual_seed(0)
    plain = torch.rand(2, shape[0], 1, 1, generator=generator).expand(-1, *shape).contiguous()
    noisy = plain + 0.01 * torch.randn(plain.shape, generator=generator)
    torch.testing.assert_close(denoise(plain, torch.full((2,), 0.1)), plain)
    torch.testing.assert_close(denoise(noisy, torch.zeros(2)), noisy)
    assert (denoise(noisy, torch.full((2,), 0.1)) - plain).norm() <= (noisy - plain).norm() + 1e-6


@pytest.mark.parametrize("options", [{"padding": 2}, {"stride": 2}, {"dilation": 2, "padding": 1}])
def test_the_narrow_convolution_has_torchs_gradient(options):
    layer, images = nn.Conv2d(3, 5, (3, 4), **options), torch.rand(2, 3, 9, 10).requires_grad_()
    ours, torchs = (
        torch.autograd.grad(one(images).sin().sum(), images)[0] for one in (sped_up(layer), layer)
    )
    assert sped_up(layer) is not layer
    torch.testing.assert_close(ours, torchs)


def test_equal_and_flat_images_come_back_in_their_places(workers, attack, photos):
    images = photos(12)
    images[:6] = torch.tensor([255, 255, 0, 0, 120, 121])[:, None, None, None]
    result = attack(workers(Horizontal(1), images=images, batch_size=6), ImageSolver(60))
    assert result.metrics["psnr_min"] > 30
