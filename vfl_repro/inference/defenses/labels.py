"""Defences of the labels: noise on the gradients, noise on the labels, or no gradients at all."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Generator, Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.federation.defense import Guarantee, Plan, Received, Stage, TrainingDefense
from vfl_repro.federation.modules import Federation
from vfl_repro.inference.defenses.base import InferenceDefense, normal_like, with_bottoms
from vfl_repro.inference.settings import (
    IsotropicNoiseSettings,
    LabelDPSettings,
    MarvellSettings,
    MaxNormSettings,
    NoGradientsSettings,
)
from vfl_repro.models.added import Autoencoder
from vfl_repro.support.identity import is_ours

PATENTS = (
    "The authors of Marvell and max-norm say that they filed patents on both. Check before you "
    "deploy either."
)
SMALLEST_VARIANCE = 1e-12  # a class with one sample in the batch has none


class IsotropicNoise(IsotropicNoiseSettings, InferenceDefense):
    """Gaussian noise on each gradient that the server sends down.

    Args:
        ratio: The noise's typical norm, over that of the batch's largest gradient.
    """

    protects = "labels"
    keeps_clients_apart = True

    def protect_gradient(
        self, gradient: Tensor, labels: Tensor, client: int, generator: Generator
    ) -> Tensor:
        spread = self.ratio * gradient.norm(dim=1).max() / math.sqrt(gradient.shape[1])
        return gradient + spread * normal_like(gradient, generator)


class MaxNorm(MaxNormSettings, InferenceDefense):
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


class Noise(NamedTuple):
    """A class's noise variances, along the gap between the classes' means and across it."""

    along: float
    across: float


def solve(u: float, v: float, p: float, width: int, strength: float) -> tuple[Noise, Noise]:
    """Marvell's noise for the negatives, and for the positives. The letters are the paper's.

    Args:
        u: The negatives' variance. All variances are in units of the squared gap.
        v: The positives' variance.
        p: The share of positives.
        width: Of a gradient.
        strength: The noise's power.
    """
    if u > v:
        positives, negatives = solve(u=v, v=u, p=1 - p, width=width, strength=strength)
        return negatives, positives
    u = max(u, SMALLEST_VARIANCE)
    v = max(v, SMALLEST_VARIANCE)
    q = 1 - p

    def along(across: float) -> tuple[float, float]:
        """Each class's best noise along the gap, if the negatives get this much across it."""
        # With x and y the classes' total variances along the gap, the budget is q·x + p·y = total.
        # On that line the objective is (total/p + 1)/x + (total/q + 1)/y and a constant.
        budget = strength - q * (width - 1) * across
        total = budget + q * u + p * v
        x_weight = math.sqrt((total / p + 1) / q)
        y_weight = math.sqrt((total / q + 1) / p)
        best_x = total * x_weight / (q * x_weight + p * y_weight)
        for_negatives = min(max(best_x - u, across), budget / q)
        for_positives = max((budget - q * for_negatives) / p, 0.0)
        return for_negatives, for_positives

    def divergence(across: float) -> float:
        for_negatives, for_positives = along(across)
        ratio = (across + u) / v
        return (
            (width - 1) * (ratio + 1 / ratio)
            + (for_negatives + u + 1) / (for_positives + v)
            + (for_positives + v + 1) / (for_negatives + u)
        )

    most = min(v - u, strength / (q * width)) if width > 1 else 0.0
    best = minimize_scalar(lambda share: divergence(share * most), bounds=(0, 1), method="bounded")
    across = min(0.0, float(best.x) * most, most, key=divergence)
    for_negatives, for_positives = along(across)
    return Noise(for_negatives, across), Noise(for_positives, 0.0)


class Marvell(MarvellSettings, InferenceDefense):
    """The noise that makes two classes' gradients most alike (Li et al., ICLR 2022).

    Args:
        strength: The noise's power, over the squared gap between the classes' mean gradients.
    """

    protects = "labels"
    notes = (PATENTS,)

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
        squared_gap = float(gap.square().sum())
        if not 0 < squared_gap < math.inf:
            return gradient
        by_class = solve(
            u=float(negatives.var(0, correction=0).mean()) / squared_gap,
            v=float(positives.var(0, correction=0).mean()) / squared_gap,
            p=len(positives) / (len(positives) + len(negatives)),
            width=len(gap),
            strength=self.strength,
        )
        along, across = torch.tensor(by_class).to(exact)[labels].split(1, dim=1)
        noise = (along - across).clamp(min=0).sqrt() * normal_like(along, generator) * gap
        noise += (across * squared_gap).sqrt() * normal_like(exact, generator)
        return (exact + noise).to(gradient)


class LabelDP(LabelDPSettings, InferenceDefense):
    """Label differential privacy by randomised response.

    Each label is randomised once, and nothing in the training sees the true one again.

    Args:
        epsilon: The logarithm of the odds that a label stays, against its becoming a given other.
    """

    protects = "labels"
    keeps_clients_apart = True
    loss_is_optional = True  # it only makes up for the noise, and ε does not rest on it
    _classes = 2  # until `adapt` has seen the data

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

    def keeps_promise_with(self, other: TrainingDefense) -> bool:
        """A defence is shown the true labels before the training. None of ours reads them."""
        return is_ours(type(other).__module__)

    def guarantee(self) -> Guarantee:
        return Guarantee(
            self.epsilon,
            "ε covers each label in all that the clients see, and the choice of the epoch. It does "
            "not hide what any client's features tell of the label, which the gradients carry.",
        )


class NoGradients(NoGradientsSettings, InferenceDefense):
    """Each client trains its bottom to rebuild its own features. The server trains only the top."""

    protects = "labels"
    stage = Stage.TRAINING
    sends_gradients = False
    keeps_clients_apart = True

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        sizes = [math.prod(share.shape[1:]) for share in plan.data.train.features]
        self._decoders = list(map(nn.Linear, plan.widths, sizes))
        return with_bottoms(
            federation, lambda client, bottom: Autoencoder(bottom, self._decoders[client])
        )

    def client_loss(self, features: Tensor, embedding: Tensor, client: int) -> Tensor:
        rebuilt = self._decoders[client](embedding)
        return nn.functional.mse_loss(rebuilt, features.reshape(rebuilt.shape).to(rebuilt))
