"""How far an encoder's output is from target features, measured so that descent is fast."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vfl_repro.leakage.layouts import Shape
from vfl_repro.leakage.network import is_plain_convolution

COMMON_DIRECTIONS = 12
PROBES = 32  # made-up images, on which an encoder's response is measured
NUDGE = 1e-2  # of the pixels, for finite differences
POWER_STEPS = 4
# A feature is surely active above so many times the worst noise, plus this share of the largest.
# One that is wrongly taken for active pulls hard, since its true output may lie far below zero.
ACTIVE_ABOVE = 1.5
FAINT = 4e-3
FEW_CHANNELS = 4  # that a convolution may read, to be sped up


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
        if self.rectified:
            kept.pop()
        self.layers = nn.Sequential(*map(sped_up, kept))

        generator = torch.Generator().manual_seed(1)
        probes = made_up_images(shape, device).requires_grad_()
        outputs = self(probes)
        nudge = torch.randn(probes.shape, generator=generator).to(device)
        responses = (self(probes.detach() + NUDGE * nudge) - outputs.detach()).flatten(0, 1) / NUDGE
        power = responses.square().mean(0)
        self.spread = (power + 0.1 * power.mean()).sqrt().clamp(min=1e-12)
        self.common = _common_directions((responses / self.spread).nan_to_num(0, 0, 0))

        push = torch.randn(outputs.shape, generator=generator).to(device) / self.spread
        (slopes,) = torch.autograd.grad(outputs, probes, push)
        reach = slopes.square().mean((0, 1))
        reach = torch.outer(reach.mean(1), reach.mean(0))
        self.reach = (reach / reach.mean()).nan_to_num(1, 1, 1).clamp(min=0.1) ** 0.8

    def __call__(self, parts: Tensor) -> Tensor:
        """(parts, positions, channels)."""
        maps = self.layers(parts)
        return maps.reshape(len(parts), maps.shape[1], -1).mT


def _common_directions(responses: Tensor) -> Tensor:
    """(channels, directions): a factor of what the channels' covariance has above a flat level."""
    values, vectors = torch.linalg.eigh(responses.T @ responses / len(responses))
    count = min(COMMON_DIRECTIONS, len(values) // 8)
    values = values.flip(0).clamp(min=1e-3)
    vectors = vectors.flip(1)
    return vectors[:, :count] * (values[:count] / values[count] - 1).sqrt()


class Targets(NamedTuple):
    """(parts, features) each. The `values` may be noisy, and those not `known` are left free."""

    values: Tensor
    known: Tensor


class FeatureFit:
    """The misfit of an encoder's outputs to the targets of some parts."""

    def __init__(self, encoder: Encoder, targets: Targets) -> None:
        self.encoder = encoder
        shape = (len(targets.values), len(encoder.spread), -1)
        values = targets.values.reshape(shape).mT.contiguous()
        known = targets.known.reshape(shape).mT.contiguous()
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


def sped_up(layer: nn.Module) -> nn.Module:
    """`layer`, with a way back in half of torch's time on a CPU if it convolves a few colours."""
    is_narrow = (
        isinstance(layer, nn.Conv2d)
        and type(layer).__module__.startswith(("torch.", "vfl_repro."))
        and layer.in_channels <= FEW_CHANNELS
        and layer.weight.device.type == "cpu"
        and is_plain_convolution(layer)
    )
    return _Narrow(layer) if is_narrow else layer


class _Narrow(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, images: Tensor) -> Tensor:
        return _Folded.apply(images, self.layer)


class _Folded(torch.autograd.Function):
    """A frozen convolution, whose gradient is one matrix product and a fold."""

    @staticmethod
    def forward(context: Any, images: Tensor, layer: nn.Conv2d) -> Tensor:
        context.layer = layer
        context.size = images.shape[2:]
        return layer(images)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        layer = context.layer
        patches = layer.weight.flatten(1).T @ slopes[0].flatten(2)
        slope = nn.functional.fold(
            patches,
            context.size,
            layer.kernel_size,
            dilation=layer.dilation,
            padding=layer.padding,
            stride=layer.stride,
        )
        return slope, None
