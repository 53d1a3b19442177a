"""The gradient that fake images would give, and its distance from an observed one.

Penalties that natural images keep low. Each takes (images, channels, height, width).
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.layouts import Layout
from vfl_repro.leakage.server import Observation

Distance = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]


def squared_distance(fake: Sequence[Tensor], true: Sequence[Tensor]) -> Tensor:
    pairs = zip(fake, true, strict=True)
    return torch.stack([nn.functional.mse_loss(a, b, reduction="sum") for a, b in pairs]).sum()


def cosine_distance(fake: Sequence[Tensor], true: Sequence[Tensor]) -> Tensor:
    """1 − cosine, taken from the squared distance, which keeps its digits when both are near."""
    fake_norm, true_norm = (
        torch.stack([one.norm() for one in side]).norm().clamp(min=1e-15) for side in (fake, true)
    )
    return (squared_distance(fake, true) - (fake_norm - true_norm) ** 2) / (
        2 * fake_norm * true_norm
    )


DISTANCES: dict[str, Distance] = {"squared": squared_distance, "cosine": cosine_distance}


def gradient_distance(
    model: Federation,
    layout: Layout,
    images: Tensor,
    label_logits: Tensor,
    observation: Observation,
    distance: Distance,
) -> Tensor:
    """Differentiable in `images`, and in `label_logits` unless the observation gives the labels."""
    labels = label_logits.softmax(1) if observation.labels is None else observation.labels
    loss = model.training_step((layout.split(images), labels))
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    fake = torch.autograd.grad(loss, [*trained.values()], create_graph=True, materialize_grads=True)
    return distance(fake, [observation.gradients[name] for name in trained])


def total_variation(images: Tensor) -> Tensor:
    """Per image, the sum of absolute differences between neighbouring pixels."""
    return images.diff(dim=2).abs().sum((1, 2, 3)) + images.diff(dim=3).abs().sum((1, 2, 3))


def colour_variation(images: Tensor) -> Tensor:
    """The total variation of colour alone, which changes far more slowly than brightness."""
    return total_variation(images - images.mean(1, keepdim=True))
