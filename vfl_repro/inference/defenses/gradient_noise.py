"""Noise on the gradients that the server sends down, scaled by each batch's largest."""

import math

import torch
from torch import Generator, Tensor

from vfl_repro.errors import require_number
from vfl_repro.inference.defenses.base import InferenceDefense, normal_like

PATENTS = (
    "The authors of Marvell and max-norm say that they filed patents on both. Check before you "
    "deploy either."
)


class IsotropicNoise(InferenceDefense):
    """Noise whose norm is about `ratio` times the batch's largest gradient's."""

    protects = "labels"

    def __init__(self, ratio: float = 2.0) -> None:
        self.ratio = require_number("defense.ratio", ratio, high=1e4)

    def protect_gradient(
        self, gradient: Tensor, labels: Tensor, client: int, generator: Generator
    ) -> Tensor:
        spread = self.ratio * gradient.norm(dim=1).max() / math.sqrt(gradient.shape[1])
        return gradient + spread * normal_like(gradient, generator)


class MaxNorm(InferenceDefense):
    """Noise along each gradient, which gives all the same expected squared norm (Li et al.)."""

    protects = "labels"
    notes = (PATENTS,)

    def protect_gradient(
        self, gradient: Tensor, labels: Tensor, client: int, generator: Generator
    ) -> Tensor:
        # In float64, since the squares of a well-fitted sample's gradient underflow.
        exact = gradient.double()
        norms = exact.norm(dim=1, keepdim=True)
        directions = exact / norms.clamp(min=torch.finfo(torch.float64).tiny)
        missing = (norms.max().square() - norms.square()).sqrt()
        return (exact + missing * normal_like(norms, generator) * directions).to(gradient)
