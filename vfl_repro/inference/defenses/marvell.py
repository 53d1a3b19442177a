"""Marvell (Li et al., ICLR 2022): the noise that makes two classes' gradients most alike."""

import math
from typing import NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Generator, Tensor

from vfl_repro.errors import UserError, require_number
from vfl_repro.federation.defense import Plan
from vfl_repro.federation.modules import Federation
from vfl_repro.inference.defenses.base import InferenceDefense, normal_like
from vfl_repro.inference.defenses.gradient_noise import PATENTS

SMALLEST_VARIANCE = 1e-12  # a class with one sample in the batch has none


class Noise(NamedTuple):
    """A class's noise variances, along the gap between the classes' means and across it."""

    along: float
    across: float


def solve(u: float, v: float, p: float, width: int, strength: float) -> tuple[Noise, Noise]:
    """The noise for negatives and positives, whose variances are `u` and `v`.

    `p` is the share of positives. All variances are in units of the squared gap.
    """
    if u > v:
        return solve(v, u, 1 - p, width, strength)[::-1]
    u, v, q = max(u, SMALLEST_VARIANCE), max(v, SMALLEST_VARIANCE), 1 - p

    def along(across: float) -> tuple[float, float]:
        # With x and y the classes' total variances along the gap, the budget is q·x + p·y = total.
        # On that line the objective is (total/p + 1)/x + (total/q + 1)/y and a constant.
        budget = strength - q * (width - 1) * across
        total = budget + q * u + p * v
        x, y = math.sqrt((total / p + 1) / q), math.sqrt((total / q + 1) / p)
        negatives = min(max(total * x / (q * x + p * y) - u, across), budget / q)
        return negatives, max((budget - q * negatives) / p, 0.0)

    def divergence(across: float) -> float:
        a0, a1 = along(across)
        ratio = (across + u) / v
        return (width - 1) * (ratio + 1 / ratio) + (a0 + u + 1) / (a1 + v) + (a1 + v + 1) / (a0 + u)

    most = min(v - u, strength / (q * width)) if width > 1 else 0.0
    share = minimize_scalar(lambda t: divergence(t * most), bounds=(0, 1), method="bounded").x
    across = min(0.0, float(share) * most, most, key=divergence)
    negatives, positives = along(across)
    return Noise(negatives, across), Noise(positives, 0.0)


class Marvell(InferenceDefense):
    """The noise's power is `strength` times the squared gap between the classes' mean gradients."""

    protects = "labels"
    notes = (PATENTS,)

    def __init__(self, strength: float = 4.0) -> None:
        self.strength = require_number("defense.strength", strength, high=1e6, above=True)

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        if (classes := len(plan.data.class_names)) != 2:
            raise UserError(
                f"defense=marvell is for two classes, and {plan.data.name} has {classes}. Use "
                "defense=isotropic_noise, max_norm or label_dp."
            )
        return federation

    def protect_gradient(
        self, gradient: Tensor, labels: Tensor, client: int, generator: Generator
    ) -> Tensor:
        exact = gradient.double()
        negatives, positives = exact[labels == 0], exact[labels == 1]
        # A batch of one class must not go out bare. The other class would point the other way.
        negatives = negatives if len(negatives) else -exact
        positives = positives if len(positives) else -exact
        gap = positives.mean(0) - negatives.mean(0)
        squared = float(gap.square().sum())
        if not 0 < squared < math.inf:
            return gradient
        u, v = (float(one.var(0, correction=0).mean()) / squared for one in (negatives, positives))
        share = len(positives) / (len(positives) + len(negatives))
        noises = torch.tensor(solve(u, v, share, len(gap), self.strength)).to(exact)
        along, across = noises[labels].split(1, dim=1)
        noise = (along - across).clamp(min=0).sqrt() * normal_like(along, generator) * gap
        noise += (across * squared).sqrt() * normal_like(exact, generator)
        return (exact + noise).to(gradient)
