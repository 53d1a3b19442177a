"""Natural evolution strategies (Ilyas et al. 2018), the attack of the E-TS paper."""

import torch
from torch import Tensor

from vfl_repro.errors import UserError, require_choice, require_int, require_number
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.oracle import Oracle, Reply

# Bounds the noise held at once. It is not the chunk size, on which no outcome may depend.
PAIRS_PER_CALL = 32


class Nes(Attack):
    """`sigma` and `step` are shares of the bound, or with `units="absolute"` the embeddings' own.

    `update="sign"` steps by the estimate's sign, as the authors' code does, and "gradient" by the
    estimate itself, as the paper does. `noise` is `shared` by the samples, or each has its `own`.
    """

    independent = True

    def __init__(
        self,
        population: int = 20,
        sigma: float = 0.1,
        step: float = 0.25,
        momentum: float = 0.0,
        update: str = "sign",
        loss: str = "margin",
        units: str = "bound",
        noise: str = "shared",
    ) -> None:
        self.population = require_int("attack.population", population, 2)
        if self.population % 2:
            raise UserError(f"attack.population={population} must be even: probes come in pairs.")
        self.sigma = require_number("attack.sigma", sigma, above=True)
        self.step = require_number("attack.step", step, above=True)
        self.momentum = require_number("attack.momentum", momentum, 0, 1)
        self.update = require_choice("attack.update", update, ("sign", "gradient"))
        self.loss = require_choice("attack.loss", loss, ("margin", "cross_entropy"))
        self.units = require_choice("attack.units", units, ("bound", "absolute"))
        self.noise = require_choice("attack.noise", noise, ("shared", "own"))

    @property
    def min_queries(self) -> int:
        return self.population + 2  # the start, the probes, and the point stepped to

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        points = torch.zeros_like(oracle.embeddings)
        velocity = torch.zeros_like(points)

        def step(samples: Tensor) -> None:
            current = points[samples]
            direction = self.estimate(oracle, samples, current, generator)
            if self.momentum:
                direction = velocity[samples] = direction.add_(
                    velocity[samples], alpha=self.momentum
                )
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
        self, oracle: Oracle, samples: Tensor, points: Tensor, generator: torch.Generator
    ) -> Tensor:
        """The loss's gradient at `points`, from `population` queries for each sample."""
        gradient = torch.zeros_like(points)
        signs = _own_signs(oracle.keys[samples], points.shape[1]) if self.noise == "own" else None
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
                losses = self._losses(oracle, samples[part], oracle.query(samples[part], probes))
                differences = (losses[:, :pairs] - losses[:, pairs:]).nan_to_num_(0.0)
                gradient[part].addmm_(differences, noise)
        return (gradient if signs is None else gradient * signs).div_(self.sigma * self.population)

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
