"""Adversarial training (Madry et al. 2018) at the cut layer."""

import torch
from torch import Generator, Tensor, nn

from vfl_repro.errors import require_int
from vfl_repro.evasion.defenses.training.base import BoxTraining, cross_entropy


class AdversarialTraining(BoxTraining):
    """Trains on the point that `steps` signed gradient steps find, from a random start."""

    def __init__(
        self,
        steps: int = 3,
        reach: str | None = None,
        beta: float | None = None,
        corrupt: int | None = None,
        clean: float = 0.5,
        ramp: float = 0.2,
        length: float = 1.0,
        batch_size: int = 256,
        learning_rate: float = 0.005,
    ) -> None:
        super().__init__(reach, beta, clean, ramp, corrupt, length, batch_size, learning_rate)
        self.steps = require_int("defense.steps", steps, 1, 1000)

    def worst_loss(
        self,
        net: nn.Module,
        low: Tensor,
        high: Tensor,
        labels: Tensor,
        grown: float,
        rng: Generator,
    ) -> Tensor:
        # From 0 at the box's lower end to 1 at its upper one.
        place = torch.rand(low.shape, generator=rng).to(low)
        for step in range(self.steps):
            point = low.lerp(high, place).detach().requires_grad_()
            (slope,) = torch.autograd.grad(cross_entropy(net(point.clone()), labels), point)
            place = place.add(slope.sign(), alpha=1 - step / self.steps).clamp_(0, 1)
        return cross_entropy(net(low.lerp(high, place)), labels)
