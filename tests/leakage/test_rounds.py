import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from vfl_repro.leakage.layouts import Horizontal, Vertical
from vfl_repro.leakage.matching import DISTANCES, gradient_distance
from vfl_repro.models.cafe import Cafe
from vfl_repro.models.fourier import FourierConv

sizes = st.integers(1, 9)


@given(sizes, sizes, st.sampled_from([1, 3, 5]))
def test_fourier_convolution_equals_torch_to_the_second_derivative(height, width, size):
    generator = torch.Generator().manual_seed(0)
    conv = FourierConv(16, 3, size).double()
    maps = torch.randn(2, 16, height, width, generator=generator).double().requires_grad_()

    def derivatives(forward):
        output = forward(conv, maps)
        (first,) = torch.autograd.grad(output.square().sum(), conv.weight, create_graph=True)
        return output, first, torch.autograd.grad(first.square().sum(), maps)[0]

    torch.testing.assert_close(derivatives(FourierConv.forward), derivatives(nn.Conv2d.forward))


def test_frozen_convolution_notices_new_weights():
    conv = FourierConv(16, 2, 5).requires_grad_(False)
    maps = torch.ones(1, 16, 4, 4)
    conv(maps)
    conv.weight.mul_(2)
    torch.testing.assert_close(conv(maps), nn.Conv2d.forward(conv, maps))


@pytest.mark.parametrize(
    ("side", "parts", "layers"),
    [(16, 4, [(2048, 256), (256, 64), (64, 10)]), (32, 1, [(8192, 512), (512, 256)])],
)
def test_networks_have_the_papers_sizes(side, parts, layers):
    with torch.device("meta"):
        bottoms, _ = Cafe().networks((3, side, side), parts, 10)
    linear = [layer for layer in bottoms[0] if isinstance(layer, nn.Linear)]
    assert [(layer.in_features, layer.out_features) for layer in linear] == layers
    assert len(bottoms) == parts


@given(st.integers(1, 12))
def test_tiles_join_to_the_image(count):
    layout = Vertical(count)
    rows, columns = layout.grid
    images = torch.arange(2 * 3 * 6 * count).view(2, 3, 2 * rows, 3 * columns)
    tiles = layout.split(images)
    assert len(tiles) == count
    assert layout.join(torch.stack(tiles)).equal(images)


@given(st.integers(1, 4), sizes, st.integers(0, 12))
def test_an_epoch_covers_every_image_with_equal_counts_per_worker(count, share, more):
    own = share + more
    batches = Horizontal(count).epoch(count * own, count * share, np.random.default_rng(0))
    assert batches.unique().tolist() == list(range(count * own))
    for batch in batches:
        assert len(batch.unique()) == count * share
        assert (batch // own).bincount().tolist() == [share] * count


def test_horizontal_gradient_is_the_mean_of_the_workers_own(workers):
    side = workers(Horizontal(2))
    seen, _ = side.respond(0)
    for rows in seen.indices.chunk(2):
        (side.model.training_step(([side.images[rows] / 255], side.labels[rows])) / 2).backward()
    for name, parameter in side.model.named_parameters():
        torch.testing.assert_close(seen.gradients[name], parameter.grad)


@pytest.mark.parametrize("name", DISTANCES)
def test_matching_loss_is_zero_only_at_the_true_images(workers, name):
    side = workers(given=True)
    seen, _ = side.respond(0)
    true = side.images[seen.indices] / 255

    def distance(images):
        layout = side.setting.layout
        unused = torch.empty(0)
        return gradient_distance(side.model, layout, images, unused, seen, DISTANCES[name]).item()

    assert distance(true) == pytest.approx(0, abs=1e-10)
    assert distance(true.flip(3)) > 1e-4


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_training_lowers_the_loss(workers, optimizer):
    rate = {"sgd": 0.1, "adam": 1e-3}[optimizer]
    side = workers(count=4, learning_rate=rate, optimizer=optimizer)
    losses = []
    for number in range(20):
        seen, loss = side.respond(number)
        side.update(seen)
        losses.append(loss)
    assert losses[-1] < 0.95 * losses[0]
