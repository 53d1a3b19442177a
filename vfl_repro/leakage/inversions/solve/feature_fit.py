"""How far an encoder's output is from target features, measured so that descent is fast."""

import torch
from torch import Tensor, nn

from vfl_repro.federation.layouts import Shape

COMMON_DIRECTIONS = 12
PROBES = 32
NUDGE = 1e-2


class Encoder:
    """A frozen encoder without its last ReLU, and how its channels vary together.

    Training makes the channels nearly collinear. Taking their few common directions out of the
    residual makes descent several times faster.
    """

    def __init__(self, layers: nn.Sequential, shape: Shape, device: torch.device) -> None:
        kept = list(layers)
        while kept and isinstance(kept[-1], nn.Flatten):
            kept.pop()
        self.rectified = bool(kept) and isinstance(kept[-1], nn.ReLU)
        self.layers = nn.Sequential(*(kept[:-1] if self.rectified else kept))

        generator = torch.Generator().manual_seed(0)
        texture, nudge = torch.randn(2, PROBES, *shape, generator=generator).to(device)
        tint = torch.rand(PROBES, shape[0], 1, 1, generator=generator).to(device)
        probes = 0.2 + 0.6 * tint + 0.1 * texture
        responses = (self(probes + NUDGE * nudge) - self(probes)).flatten(0, 1) / NUDGE
        power = responses.square().mean(0)
        self.spread = (power + 0.1 * power.mean()).sqrt().clamp(min=1e-12)
        responses = (responses / self.spread).nan_to_num(0, 0, 0)
        values, vectors = torch.linalg.eigh(responses.T @ responses / len(responses))
        count = min(COMMON_DIRECTIONS, len(values) // 8)
        values, vectors = values.flip(0).clamp(min=1e-3), vectors.flip(1)
        self.common = vectors[:, :count] * (values[:count] / values[count] - 1).sqrt()

    def __call__(self, parts: Tensor) -> Tensor:
        """(parts, positions, channels)."""
        maps = self.layers(parts)
        return maps.reshape(len(parts), maps.shape[1], -1).mT


class FeatureFit:
    """The misfit of `encoder` to `targets`, (parts, features), which may be noisy."""

    def __init__(self, encoder: Encoder, targets: Tensor) -> None:
        self.encoder = encoder
        targets = targets.view(len(targets), len(encoder.spread), -1).mT.contiguous()
        self.active = torch.ones_like(targets, dtype=torch.bool)
        self.noise = targets.new_zeros(len(targets))
        if encoder.rectified:
            # A ReLU gives nothing negative, so what is negative shows the noise.
            below = targets.clamp(max=0)
            noise = (below.square().sum((1, 2)) / (below < 0).sum((1, 2)).clamp(min=1)).sqrt()
            floor = 2.5 * noise + 2e-5 * targets.amax((1, 2))
            self.active, targets = targets > floor[:, None, None], targets.clamp(min=0)
            self.noise = noise / encoder.spread.mean()
        self.targets = targets
        common = self.active[..., None] * encoder.common
        self.core = torch.linalg.inv(torch.eye(common.shape[-1]).to(common) + common.mT @ common)

    def residual(self, outputs: Tensor) -> Tensor:
        """Any output below zero explains an inactive feature."""
        difference = outputs - self.targets
        return torch.where(self.active, difference, difference.clamp(min=0))

    def weigh(self, residual: Tensor) -> Tensor:
        """Multiply by the inverse covariance of the active channels, by Woodbury's identity."""
        spread, common = self.encoder.spread, self.encoder.common
        scaled = residual / spread
        shares = (self.core * ((scaled * self.active) @ common)[..., None, :]).sum(-1)
        return (scaled - self.active * (shares @ common.T)) / spread

    def misfit(self, parts: Tensor) -> Tensor:
        """Per part, roughly the root mean square error of the pixels that the features show."""
        residual = self.residual(self.encoder(parts))
        return (residual * self.weigh(residual)).mean((1, 2)).clamp(min=0).sqrt()

    def curvature(self, parts: Tensor, direction: Tensor) -> Tensor:
        """Per part, the largest curvature of the squared misfit, by power iteration."""
        start = parts.clone().requires_grad_()
        outputs = self.encoder(start)
        for _ in range(3):
            direction = direction / _norms(direction)[:, None, None, None].clamp(min=1e-20)
            change = (self.encoder(parts + NUDGE * direction) - outputs.detach()) / NUDGE
            weighted = self.weigh(change * self.active)
            (direction,) = torch.autograd.grad(outputs, start, weighted, retain_graph=True)
        return _norms(direction).clamp(min=0.1)


def _norms(parts: Tensor) -> Tensor:
    return parts.flatten(1).norm(dim=1)
