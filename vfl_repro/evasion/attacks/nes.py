"""Natural evolution strategies (Ilyas et al. 2018), the attack of the E-TS paper."""

import torch
from torch import Tensor

from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.oracle import Oracle, Reply
from vfl_repro.evasion.settings import NesSettings

# Bounds the noise held at once. It is not the chunk size, on which no outcome may depend.
PAIRS_PER_CALL = 32


class Nes(NesSettings, Attack):
    """Estimates the gradient from pairs of opposite Gaussian probes, and steps against it.

    Args:
        population: The probes for each estimate, an even number.
        sigma: Their spread.
        step: The length of a step.
        momentum: The share of the last direction that is added to the next.
        update: "sign" steps by the estimate's sign, as the authors' code does, and "gradient" by
            the estimate itself, as the paper does.
        loss: "margin" or "cross_entropy".
        units: `sigma` and `step` are shares of the "bound", or "absolute" in the embeddings' units.
        noise: The probes' noise is "shared" by the samples, or each has its "own".
    """

    independent = True

    @property
    def min_queries(self) -> int:
        return self.population + 2  # the start, the probes, and the point stepped to

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        points = torch.zeros_like(oracle.embeddings)
        velocity = torch.zeros_like(points)
        all_signs = _own_signs(oracle.keys, points.shape[1]) if self.noise == "own" else None

        def step(samples: Tensor) -> None:
            current = points[samples]
            signs = None if all_signs is None else all_signs[samples]
            direction = self.estimate(oracle, samples, current, generator, signs)
            if self.momentum:
                direction.add_(velocity[samples], alpha=self.momentum)
                velocity[samples] = direction
            if self.update == "sign":
                direction = direction.sign()
            if self.units == "absolute":
                direction = direction * _in_bounds(oracle, samples)
            points[samples] = oracle.project(samples, current.sub_(direction, alpha=self.step))

        if oracle.free_checks:
            # As in the authors' code, the step that would use up the budget is left out.
            while len(samples := oracle.active(self.population + 1)):
                step(samples)
                oracle.check(samples, points[samples])
            return points
        while len(samples := oracle.active()):
            oracle.query(samples, points[samples].unsqueeze(1))
            if not len(samples := oracle.active(self.population)):
                break
            step(samples)
        return points

    def estimate(
        self,
        oracle: Oracle,
        samples: Tensor,
        points: Tensor,
        generator: torch.Generator,
        signs: Tensor | None = None,
    ) -> Tensor:
        """The loss's gradient at `points`, from `population` queries for each sample.

        `signs`, shaped like `points`, flip the shared noise into each sample's own.
        """
        gradient = torch.zeros_like(points)
        for done in range(0, self.population // 2, PAIRS_PER_CALL):
            pairs = min(PAIRS_PER_CALL, self.population // 2 - done)
            noise = torch.randn(pairs, points.shape[1], generator=generator)
            noise = noise.to(oracle.device, non_blocking=True)
            shared = self.sigma * torch.cat([noise, -noise])
            stride = max(1, oracle.chunk // len(shared))
            for start in range(0, len(samples), stride):
                part = slice(start, start + stride)
                spread = shared if signs is None else shared * signs[part].unsqueeze(1)
                if self.units == "absolute":
                    spread = spread * _in_bounds(oracle, samples[part]).unsqueeze(1)
                if oracle.loose_probes:
                    probes = points[part].unsqueeze(1) + spread.clamp(-1, 1)
                else:
                    probes = (points[part].unsqueeze(1) + spread).clamp_(-1, 1)
                reply = oracle.query(samples[part], probes)
                losses = self._losses(oracle, samples[part], reply)
                differences = (losses[:, :pairs] - losses[:, pairs:]).nan_to_num_(0.0)
                gradient[part].addmm_(differences, noise)
        if signs is not None:
            gradient *= signs
        return gradient.div_(self.sigma * self.population)

    def _losses(self, oracle: Oracle, samples: Tensor, reply: Reply) -> Tensor:
        if self.loss == "margin":
            return reply.loss
        own = reply.scores.take_along_dim(oracle.goals[samples].view(-1, 1, 1), dim=2).squeeze(2)
        return -own if oracle.targeted else own


def _in_bounds(oracle: Oracle, samples: Tensor) -> Tensor:
    """One unit of the embeddings as a multiple of each sample's bound, (samples, 1)."""
    return 1 / oracle.epsilon[samples, None].clamp_min(1e-30)


def _own_signs(keys: Tensor, width: int) -> Tensor:
    """A sign for each sample and column, from a hash of the two.

    Flipped by these, one Gaussian draw gives each sample noise of its own, whatever its batch.
    """
    mixed = keys.unsqueeze(1) * 0x9E3779B1 + torch.arange(width, device=keys.device)
    for _ in range(3):
        mixed = ((mixed ^ (mixed >> 16)) & 0xFFFFFFFF) * 0x45D9F3B & 0xFFFFFFFF
    return (mixed >> 31) * 2.0 - 1
