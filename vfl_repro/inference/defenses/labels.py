"""Clients that learn alone, and so hear nothing of the labels.

Noise on the gradients that the server sends down, scaled by each batch's largest.

Marvell (Li et al., ICLR 2022): the noise that makes two classes' gradients most alike.

Label differential privacy by randomised response.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Generator, Tensor, nn

from vfl_repro.errors import UserError, require_number
from vfl_repro.federation.defense import Guarantee, Plan, Received
from vfl_repro.federation.modules import Federation
from vfl_repro.inference.defenses.base import InferenceDefense, normal_like, with_bottoms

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
    u = max(u, SMALLEST_VARIANCE)
    v = max(v, SMALLEST_VARIANCE)
    q = 1 - p

    def along(across: float) -> tuple[float, float]:
        # With x and y the classes' total variances along the gap, the budget is q·x + p·y = total.
        # On that line the objective is (total/p + 1)/x + (total/q + 1)/y and a constant.
        budget = strength - q * (width - 1) * across
        total = budget + q * u + p * v
        x = math.sqrt((total / p + 1) / q)
        y = math.sqrt((total / q + 1) / p)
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
        negatives = exact[labels == 0]
        positives = exact[labels == 1]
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


class LabelDP(InferenceDefense):
    """Each label is randomised once, and nothing in the training sees the true one again."""

    protects = "labels"

    def __init__(self, epsilon: float = 1.0) -> None:
        self.epsilon = require_number("defense.epsilon", epsilon, high=30.0, above=True)
        self._classes = 2

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        self._classes = len(plan.data.class_names)
        return federation

    @property
    def _redrawn(self) -> float:
        """The chance that a label is drawn afresh from all classes, its own included."""
        return self._classes / (math.exp(self.epsilon) + self._classes - 1)

    def protect_labels(self, labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        redrawn = generator.random(len(labels)) < self._redrawn
        return np.where(redrawn, generator.integers(self._classes, size=len(labels)), labels)

    def loss(self, top: nn.Module, received: Received, generator: Generator) -> Tensor:
        """The likelihood of the randomised labels, so that the top still learns the true ones'."""
        true = top(torch.cat(list(received.embeddings), dim=1)).softmax(1)
        randomised = (1 - self._redrawn) * true + self._redrawn / self._classes
        return nn.functional.nll_loss(randomised.log(), received.labels)

    def guarantee(self) -> Guarantee:
        return Guarantee(
            self.epsilon,
            "ε covers each label in all that the clients see, and the choice of the epoch. It does "
            "not hide what the features tell of the label, and takes initial weights as public.",
        )


class _Autoencoder(nn.Module):
    def __init__(self, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder

    def forward(self, features: Tensor) -> Tensor:
        return self.encoder(features)


class NoGradients(InferenceDefense):
    """Each client trains its bottom to rebuild its own features. The server trains only the top."""

    protects = "labels"
    sends_gradients = False

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        sizes = [math.prod(share.shape[1:]) for share in plan.data.train.features]
        self._decoders = list(map(nn.Linear, plan.widths, sizes))
        return with_bottoms(federation, lambda n, bottom: _Autoencoder(bottom, self._decoders[n]))

    def client_loss(self, features: Tensor, embedding: Tensor, client: int) -> Tensor:
        rebuilt = self._decoders[client](embedding)
        return nn.functional.mse_loss(rebuilt, features.reshape(rebuilt.shape).to(rebuilt))
