"""The terms of gradient matching: a distance between gradients, and total variation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.layouts import Layout
from vfl_repro.leakage.network import trainable
from vfl_repro.leakage.server import Observation

Distance = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]


def squared_distance(fake: Sequence[Tensor], true: Sequence[Tensor]) -> Tensor:
    distances = [
        nn.functional.mse_loss(fake_tensor, true_tensor, reduction="sum")
        for fake_tensor, true_tensor in zip(fake, true, strict=True)
    ]
    return torch.stack(distances).sum()


def cosine_distance(fake: Sequence[Tensor], true: Sequence[Tensor]) -> Tensor:
    """1 − cosine, taken from the squared distance, which keeps its digits when both are near."""
    fake_norm = _norm(fake)
    true_norm = _norm(true)
    from_angle = squared_distance(fake, true) - (fake_norm - true_norm) ** 2
    return from_angle / (2 * fake_norm * true_norm)


def _norm(gradients: Sequence[Tensor]) -> Tensor:
    return torch.stack([gradient.norm() for gradient in gradients]).norm().clamp(min=1e-15)


DISTANCES: dict[str, Distance] = {"squared": squared_distance, "cosine": cosine_distance}


def gradient_distance(
    model: Federation,
    layout: Layout,
    images: Tensor,
    label_logits: Tensor,
    observation: Observation,
    distance: Distance,
) -> Tensor:
    """How far the gradient that fake images give is from the observed one.

    It is differentiable in `images`, and in `label_logits` unless the observation has the labels.
    """
    labels = label_logits.softmax(1) if observation.labels is None else observation.labels
    loss = model.training_step((layout.split(images), labels))
    trained = trainable(model)
    parameters = list(trained.values())
    fake = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
    return distance(fake, [observation.gradients[name] for name in trained])


def total_variation(images: Tensor) -> Tensor:
    """Per image, the sum of absolute differences between neighbouring pixels."""
    return images.diff(dim=2).abs().sum((1, 2, 3)) + images.diff(dim=3).abs().sum((1, 2, 3))
