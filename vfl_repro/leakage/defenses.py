"""What workers can do to a gradient before the server sees it."""

import copy
import math
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from vfl_repro.federation.defense import Gradients, TrainingDefense
from vfl_repro.leakage.server import Capped, Distortion, Pruned, Rounded
from vfl_repro.leakage.settings import (
    ClippedNoiseSettings,
    FakeGradientsSettings,
    HiddenIndicesSettings,
    PruningSettings,
    QuantizationSettings,
)


class GradientDefense(TrainingDefense):
    """The base of every defence of the parameters' gradients. It changes nothing.

    A subclass overrides `protect`, or `protect_tensor` to treat each tensor apart.
    """

    suits: ClassVar[tuple[str, ...]] = ("gradients",)
    protects: str | None = "gradients"

    def protect(self, gradients: Gradients, generator: torch.Generator) -> Gradients:
        return {name: self.protect_tensor(value, generator) for name, value in gradients.items()}

    def protect_tensor(self, gradient: Tensor, generator: torch.Generator) -> Tensor:
        """What is sent in the place of one parameter's gradient."""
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


class HiddenIndices(HiddenIndicesSettings, GradientDefense):
    """The workers agree on each batch among themselves, and the server is not told of it."""

    hides_indices = True


class ClippedNoise(ClippedNoiseSettings, GradientDefense):
    """Clip the batch's gradient, and add Gaussian noise.

    This clips the batch and not each sample, so it gives no differential privacy guarantee.

    Args:
        clip: The largest norm of the whole gradient.
        sigma: The spread of the noise on each entry.
    """

    @property
    def can_be_audited(self) -> bool:
        return True

    def protect(self, gradients: Gradients, generator: torch.Generator) -> Gradients:
        norm = torch.stack([value.norm() for value in gradients.values()]).norm()
        scale = (self.clip / norm).clamp(max=1.0)
        return {
            name: with_noise(scale * value, self.sigma, generator)
            for name, value in gradients.items()
        }


def with_noise(gradient: Tensor, spread: float, generator: torch.Generator) -> Tensor:
    return gradient + spread * torch.randn(gradient.shape, generator=generator).to(gradient)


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


class Pruning(PruningSettings, Compression):
    """Zero each tensor's smallest entries.

    Args:
        share: Of the entries that are zeroed, from 0 to 1.
    """

    @property
    def distortion(self) -> Distortion:
        return Pruned()

    def protect_tensor(self, gradient: Tensor, generator: torch.Generator) -> Tensor:
        sizes = gradient.abs()
        # NumPy's selection is several times faster than torch's, unless many values are equal.
        values = sizes.cpu().numpy().ravel()
        nonzero = values[values != 0]
        zeros = len(values) - len(nonzero)
        dropped = int(self.share * len(values)) - zeros
        if dropped <= 0:
            return gradient
        largest_dropped = float(np.partition(nonzero, dropped - 1)[dropped - 1])
        return gradient * (sizes > largest_dropped)


class Quantization(QuantizationSettings, Compression):
    """Round each tensor to even levels about zero, at random and without bias.

    Args:
        bits: There are 2^bits − 1 levels.
    """

    @property
    def levels(self) -> int:
        """On either side of zero."""
        return 2 ** (self.bits - 1) - 1

    @property
    def distortion(self) -> Distortion:
        return Rounded(self.levels)

    def protect_tensor(self, gradient: Tensor, generator: torch.Generator) -> Tensor:
        step = gradient.abs().max() / self.levels
        if step == 0:
            return gradient
        dither = torch.rand(gradient.shape, generator=generator).to(gradient)
        return (gradient / step + dither).floor().clamp(-self.levels, self.levels) * step


class FakeGradients(FakeGradientsSettings, GradientDefense):
    """Clip each entry to the entry of the same rank in a Gaussian vector (Jin et al. 2021).

    `sigma` and `tau` are relative to each tensor, so that one setting suits them all.

    Args:
        sigma: The Gaussian's spread, as a multiple of the tensor's root mean square.
        tau: τ, as a multiple of the tensor's norm. More vectors are drawn while the nearest to
            the sorted gradient is further than this.
        candidates: ν, the number of vectors in a draw.
        max_draws: After so many draws the nearest vector is taken, however far it is.
    """

    @property
    def distortion(self) -> Distortion:
        return Capped()

    def protect_tensor(self, gradient: Tensor, generator: torch.Generator) -> Tensor:
        # NumPy sorts several times faster than torch on a CPU.
        sizes = gradient.abs().cpu().numpy().ravel()
        order = np.argsort(sizes)
        limits = np.empty_like(sizes)
        limits[order] = self._nearest_fake(sizes[order], generator)
        limit = torch.from_numpy(limits).view(gradient.shape).to(gradient)
        return gradient.clamp(-limit, limit)

    def _nearest_fake(self, ranked: np.ndarray, generator: torch.Generator) -> np.ndarray:
        """The sorted sizes of the Gaussian vector that comes nearest to `ranked`."""
        norm = float(np.linalg.norm(ranked))
        scale = self.sigma * norm / math.sqrt(len(ranked))
        nearest = ranked
        least = math.inf
        for _ in range(self.max_draws):
            for _ in range(self.candidates):
                gaussian = torch.randn(len(ranked), generator=generator)
                fake = scale * np.sort(gaussian.abs().numpy())
                distance = float(np.linalg.norm(fake - ranked))
                if distance < least:
                    nearest = fake
                    least = distance
            if least <= self.tau * norm:
                break
        return nearest
