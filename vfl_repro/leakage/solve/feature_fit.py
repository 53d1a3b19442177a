"""How far an encoder's output is from target features, measured so that descent is fast.

The prior on images: few of a small block's cosine coefficients are large, fewest in colour.

A frozen convolution of a few colours, whose way back takes half the time of torch's on a CPU.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor, nn

from vfl_repro.leakage.layouts import Shape

BLOCK = 4


class Denoiser:
    """Shrinks the coefficients of overlapping blocks, each by its own Wiener factor."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.mix = torch.from_numpy(_cosines(shape[0])).float().to(device)
        self.blocks = [min(BLOCK, size) for size in shape[1:]]
        (self.down, self.up), (self.across, self.back) = (
            [torch.from_numpy(one).float().to(device) for one in _transforms(size, block)]
            for size, block in zip(shape[1:], self.blocks, strict=True)
        )

    def __call__(self, parts: Tensor, threshold: Tensor, colour: Tensor) -> Tensor:
        """Removes detail below each part's `threshold`, and in colour below `colour` times that."""
        unit = torch.outer(threshold * colour, threshold.new_ones(parts.shape[1]))
        unit[:, 0] = threshold
        unit = unit.clamp(min=1e-9)[..., None]
        mixed = (self.mix @ parts.flatten(2) / unit).view(parts.shape)
        terms = self.down @ mixed @ self.across.T
        # What is removed, rather than what is kept, so that a faint prior adds no rounding.
        terms /= torch.addcmul(terms.new_ones(()), terms, terms)
        terms[..., :: self.blocks[0], :: self.blocks[1]] = 0  # each block keeps its mean
        removed = (self.up @ (terms @ self.back.T)).flatten(2)
        return parts - (self.mix.T @ (removed * unit)).view(parts.shape)


def _cosines(size: int) -> np.ndarray:
    return dct(np.eye(size), norm="ortho", axis=0)


def _transforms(size: int, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis: from pixels to every block's coefficients, and back."""
    padded = np.pad(np.eye(size), ((block // 2, block // 2), (0, 0)), mode="symmetric")
    starts = range(len(padded) - block + 1)
    forward = np.vstack([_cosines(block) @ padded[start : start + block] for start in starts])
    return forward, np.linalg.pinv(forward)


MOST_INPUTS = 4


def sped_up(layer: nn.Module) -> nn.Module:
    """`layer` itself unless it is such a convolution."""
    is_narrow = (
        isinstance(layer, nn.Conv2d)
        and type(layer).__module__.startswith(("torch.", "vfl_repro."))
        and layer.in_channels <= MOST_INPUTS
        and (layer.groups, layer.padding_mode, layer.weight.device.type) == (1, "zeros", "cpu")
        and not isinstance(layer.padding, str)
    )
    return _Narrow(layer) if is_narrow else layer


class _Narrow(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, images: Tensor) -> Tensor:
        return _Folded.apply(images, self.layer)


class _Folded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, layer: nn.Conv2d) -> Tensor:
        context.layer = layer
        context.size = images.shape[2:]
        return layer(images)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        layer = context.layer
        patches = layer.weight.flatten(1).T @ slopes[0].flatten(2)
        window = layer.kernel_size, layer.dilation, layer.padding, layer.stride
        return nn.functional.fold(patches, context.size, *window), None


COMMON_DIRECTIONS = 12
PROBES = 32
NUDGE = 1e-2
POWER_STEPS = 4
# A feature is surely active above so many times the worst noise, plus this share of the largest.
# One that is wrongly taken for active pulls hard, since its true output may lie far below zero.
ACTIVE_ABOVE = 1.5
FAINT = 4e-3


def made_up_images(shape: Shape, device: torch.device) -> Tensor:
    """Textured plain colours, on which a network acts roughly as it does on photographs."""
    generator = torch.Generator().manual_seed(0)
    texture = torch.randn(PROBES, *shape, generator=generator)
    tint = torch.rand(PROBES, shape[0], 1, 1, generator=generator)
    return (0.1 + 0.8 * tint + 0.1 * texture).to(device)


class Encoder:
    """A frozen encoder without its last ReLU, and how it responds to its pixels.

    Training makes the channels nearly collinear. Taking their few common directions out of the
    residual makes descent several times faster. So does a longer step for pixels near the border,
    which `reach` fewer features.
    """

    def __init__(self, layers: nn.Module, shape: Shape, device: torch.device) -> None:
        kept = list(layers) if isinstance(layers, nn.Sequential) else [layers]
        while kept and isinstance(kept[-1], nn.Flatten):
            kept.pop()
        self.rectified = bool(kept) and isinstance(kept[-1], nn.ReLU)
        self.layers = nn.Sequential(*map(sped_up, kept[:-1] if self.rectified else kept))
        self.denoiser = Denoiser(shape, device)

        generator = torch.Generator().manual_seed(1)
        probes = made_up_images(shape, device).requires_grad_()
        outputs = self(probes)
        nudge = torch.randn(probes.shape, generator=generator).to(device)
        responses = (self(probes.detach() + NUDGE * nudge) - outputs.detach()).flatten(0, 1) / NUDGE
        power = responses.square().mean(0)
        self.spread = (power + 0.1 * power.mean()).sqrt().clamp(min=1e-12)
        responses = (responses / self.spread).nan_to_num(0, 0, 0)
        values, vectors = torch.linalg.eigh(responses.T @ responses / len(responses))
        count = min(COMMON_DIRECTIONS, len(values) // 8)
        values = values.flip(0).clamp(min=1e-3)
        vectors = vectors.flip(1)
        self.common = vectors[:, :count] * (values[:count] / values[count] - 1).sqrt()

        push = torch.randn(outputs.shape, generator=generator).to(device) / self.spread
        reach = torch.autograd.grad(outputs, probes, push)[0].square().mean((0, 1))
        reach = torch.outer(reach.mean(1), reach.mean(0))
        self.reach = (reach / reach.mean()).nan_to_num(1, 1, 1).clamp(min=0.1) ** 0.8

    def __call__(self, parts: Tensor) -> Tensor:
        """(parts, positions, channels)."""
        maps = self.layers(parts)
        return maps.reshape(len(parts), maps.shape[1], -1).mT


class Targets(NamedTuple):
    """(parts, features) each. The `values` may be noisy, and those not `known` are left free."""

    values: Tensor
    known: Tensor


class FeatureFit:
    def __init__(self, encoder: Encoder, targets: Targets) -> None:
        self.encoder = encoder
        values, known = (
            one.reshape(len(one), len(encoder.spread), -1).mT.contiguous() for one in targets
        )
        self.active = known
        self.noise = values.new_zeros(len(values))
        if encoder.rectified:
            # A ReLU gives nothing negative, so what is negative shows the noise.
            below = values.clamp(max=0)
            noise = (below.square().sum((1, 2)) / (below < 0).sum((1, 2)).clamp(min=1)).sqrt()
            floor = -ACTIVE_ABOVE * below.amin((1, 2)) + FAINT * values.amax((1, 2))
            self.active = known & (values > floor[:, None, None])
            self.noise = noise / encoder.spread.mean()
        self.values = values
        self.mask = self.active.to(values)
        # Any output below zero explains a feature that may be inactive, and any an unknown one.
        self.counts_above = torch.where(self.active, -torch.inf, torch.where(known, 0, torch.inf))
        common = self.mask[..., None] * encoder.common
        self.core = torch.linalg.inv(torch.eye(common.shape[-1]).to(common) + common.mT @ common)

    def residual(self, outputs: Tensor) -> Tensor:
        return (outputs - self.values).mul_(outputs > self.counts_above)

    def weigh(self, residual: Tensor) -> Tensor:
        """Multiply by the inverse covariance of the active channels, by Woodbury's identity."""
        spread = self.encoder.spread
        common = self.encoder.common
        scaled = residual / spread
        shares = (self.core * ((scaled * self.mask) @ common)[..., None, :]).sum(-1)
        return scaled.addcmul_(self.mask, shares @ common.T, value=-1).div_(spread)

    def misfit(self, parts: Tensor) -> Tensor:
        """Per part, roughly the root mean square error of the pixels that the features show."""
        residual = self.residual(self.encoder(parts))
        return (residual * self.weigh(residual)).mean((1, 2)).clamp(min=0).sqrt()

    def curvature(self, parts: Tensor, direction: Tensor) -> Tensor:
        """Per part, the largest curvature of the squared misfit, by power iteration."""
        start = parts.clone().requires_grad_()
        outputs = self.encoder(start)
        for _ in range(POWER_STEPS):
            direction = direction / _norms(direction)[:, None, None, None].clamp(min=1e-20)
            change = (self.encoder(parts + NUDGE * direction) - outputs.detach()) / NUDGE
            weighted = self.weigh(change * self.mask)
            (direction,) = torch.autograd.grad(outputs, start, weighted, retain_graph=True)
            direction = direction / self.encoder.reach
        return _norms(direction).clamp(min=0.1)


def _norms(parts: Tensor) -> Tensor:
    return parts.flatten(1).norm(dim=1)
