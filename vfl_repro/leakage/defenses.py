"""What workers can do to a gradient before the server sees it."""

import copy
import math
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from vfl_repro.errors import require_int, require_number
from vfl_repro.federation.defense import Gradients, TrainingDefense
from vfl_repro.leakage.server import Capped, Distortion, Pruned, Rounded


class GradientDefense(TrainingDefense):
    """Changes nothing. Subclasses override `protect`, or `protect_tensor` to treat each apart."""

    suits: ClassVar[tuple[str, ...]] = ("gradients",)
    protects: str | None = "gradients"

    def protect(self, gradients: Gradients, generator: torch.Generator) -> Gradients:
        return {name: self.protect_tensor(value, generator) for name, value in gradients.items()}

    def protect_tensor(self, gradient: Tensor, generator: torch.Generator) -> Tensor:
        return gradient

    @property
    def can_be_audited(self) -> bool:
        return False

    @property
    def changes_gradients(self) -> bool:
        own = type(self)
        base = GradientDefense
        return own.protect is not base.protect or own.protect_tensor is not base.protect_tensor

    @property
    def mixes_tensors(self) -> bool:
        """Whether one tensor's protection may depend on the others."""
        return type(self).protect is not GradientDefense.protect

    @property
    def distortion(self) -> Distortion | None:
        """What the server knows of the defence."""
        return Distortion() if self.changes_gradients else None


class HiddenIndices(GradientDefense):
    """The workers agree on each batch among themselves."""

    hides_indices = True


class ClippedNoise(GradientDefense):
    """Scale the batch's gradient to a norm of at most `clip`, and add N(0, sigma²) to each entry.

    This clips the batch and not each sample, so it gives no differential privacy guarantee.
    """

    def __init__(self, clip: float = 3.0, sigma: float = 1e-3) -> None:
        self.clip = require_number("defense.clip", clip, above=True)
        self.sigma = require_number("defense.sigma", sigma, high=1e6)

    @property
    def can_be_audited(self) -> bool:
        return True

    def protect(self, gradients: Gradients, generator: torch.Generator) -> Gradients:
        norm = torch.stack([value.norm() for value in gradients.values()]).norm()
        scale = (self.clip / norm).clamp(max=1.0)
        return {
            name: scale * value
            + self.sigma * torch.randn(value.shape, generator=generator).to(value)
            for name, value in gradients.items()
        }


class Compression(GradientDefense):
    """Also serves at the cut: on the gradients to protect labels, or else on the embeddings."""

    suits = ("gradients", "labels", "features")

    def aimed_at(self, asset: str) -> Self:
        aimed = copy.copy(self)
        aimed.protects = asset
        return aimed

    def protect(self, gradients: Gradients, generator: torch.Generator) -> Gradients:
        return super().protect(gradients, generator) if self.protects == "gradients" else gradients

    @property
    def mixes_tensors(self) -> bool:
        return type(self).protect is not Compression.protect

    def protect_embedding(
        self, embedding: Tensor, client: int, generator: torch.Generator
    ) -> Tensor:
        if self.protects != "features":
            return embedding
        plain = embedding.detach()
        # Rounding has no slope, so the gradient passes it unchanged.
        return self.protect_tensor(plain, generator) + (embedding - plain)

    def protect_gradient(
        self, gradient: Tensor, labels: Tensor, client: int, generator: torch.Generator
    ) -> Tensor:
        return self.protect_tensor(gradient, generator) if self.protects == "labels" else gradient


class Pruning(Compression):
    """Zero the smallest `share` of each tensor's entries."""

    def __init__(self, share: float = 0.9) -> None:
        self.share = require_number("defense.share", share, high=1.0)

    @property
    def distortion(self) -> Distortion:
        return Pruned()

    def protect_tensor(self, gradient: Tensor, generator: torch.Generator) -> Tensor:
        dropped = int(self.share * gradient.numel())
        sizes = gradient.abs()
        # NumPy's selection is several times faster than torch's, unless many values are equal.
        values = sizes.cpu().numpy().ravel()
        values = values[values != 0]
        dropped -= gradient.numel() - len(values)
        if dropped <= 0:
            return gradient
        return gradient * (sizes > float(np.partition(values, dropped - 1)[dropped - 1]))


class Quantization(Compression):
    """Round each tensor to 2^bits − 1 even levels about zero, at random and without bias."""

    def __init__(self, bits: int = 4) -> None:
        self.bits = require_int("defense.bits", bits, 2, 24)

    @property
    def distortion(self) -> Distortion:
        return Rounded(2 ** (self.bits - 1) - 1)

    def protect_tensor(self, gradient: Tensor, generator: torch.Generator) -> Tensor:
        levels = 2 ** (self.bits - 1) - 1
        step = gradient.abs().max() / levels
        if step == 0:
            return gradient
        dither = torch.rand(gradient.shape, generator=generator).to(gradient)
        return (gradient / step + dither).floor().clamp(-levels, levels) * step


class FakeGradients(GradientDefense):
    """Clip each entry to the entry of the same rank in a Gaussian vector (Jin et al. 2021).

    Of `candidates` vectors (ν), the one nearest to the sorted gradient is taken, and more are
    drawn while it is further than `tau` (τ), up to `max_draws` times. `sigma` is a multiple of the
    tensor's root mean square and `tau` of its norm, so that one setting suits every tensor.
    """

    def __init__(
        self, sigma: float = 1.1, tau: float = 1.0, candidates: int = 2, max_draws: int = 2
    ) -> None:
        self.sigma = require_number("defense.sigma", sigma, high=1e6, above=True)
        self.tau = require_number("defense.tau", tau)
        self.candidates = require_int("defense.candidates", candidates, 1, 10_000)
        self.max_draws = require_int("defense.max_draws", max_draws, 1, 1000)

    @property
    def distortion(self) -> Distortion:
        return Capped()

    def protect_tensor(self, gradient: Tensor, generator: torch.Generator) -> Tensor:
        # NumPy sorts several times faster than torch on a CPU.
        sizes = gradient.abs().cpu().numpy().ravel()
        order = np.argsort(sizes)
        ranked = sizes[order]
        norm = float(np.linalg.norm(ranked))
        scale = self.sigma * norm / math.sqrt(len(ranked))
        nearest = ranked
        distance = math.inf
        for _ in range(self.max_draws):
            for _ in range(self.candidates):
                fake = scale * np.sort(torch.randn(len(ranked), generator=generator).abs().numpy())
                if (gap := float(np.linalg.norm(fake - ranked))) < distance:
                    nearest = fake
                    distance = gap
            if distance <= self.tau * norm:
                break
        limits = np.empty_like(sizes)
        limits[order] = nearest
        limit = torch.from_numpy(limits).view(gradient.shape).to(gradient)
        return gradient.clamp(-limit, limit)
