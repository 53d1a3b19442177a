"""Natural evolution strategies (Ilyas et al. 2018), the attack of the E-TS paper."""

import torch
from torch import Tensor

from vfl_repro.errors import UserError, require_choice, require_int, require_number
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.oracle import Oracle, Reply

# Bounds the noise held at once. It is not the chunk size, on which no outcome may depend.
PAIRS_PER_CALL = 32


class Nes(Attack):
    """`sigma` and `step` are shares of the bound.

    `update="sign"` steps by the estimate's sign, as the authors' code does, and "gradient" by the
    estimate itself, as the paper does.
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
    ) -> None:
        self.population = require_int("attack.population", population, 2)
        if self.population % 2:
            raise UserError(f"attack.population={population} must be even: probes come in pairs.")
        self.sigma = require_number("attack.sigma", sigma, above=True)
        self.step = require_number("attack.step", step, above=True)
        self.momentum = require_number("attack.momentum", momentum, 0, 1)
        self.update = require_choice("attack.update", update, ("sign", "gradient"))
        self.loss = require_choice("attack.loss", loss, ("margin", "cross_entropy"))

    @property
    def min_queries(self) -> int:
        return self.population + 2  # the start, the probes, and the point stepped to

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        points = torch.zeros_like(oracle.embeddings)
        velocity = torch.zeros_like(points)
        while len(samples := oracle.active()):
            oracle.query(samples, points[samples].unsqueeze(1))
            samples = oracle.active(self.population)
            if not len(samples):
                break
            current = points[samples]
            direction = self.estimate(oracle, samples, current, generator)
            if self.momentum:
                direction = velocity[samples] = direction.add_(
                    velocity[samples], alpha=self.momentum
                )
            if self.update == "sign":
                direction = direction.sign()
            points[samples] = current.sub_(direction, alpha=self.step).clamp_(-1, 1)
        return points

    def estimate(
        self, oracle: Oracle, samples: Tensor, points: Tensor, generator: torch.Generator
    ) -> Tensor:
        """The loss's gradient at `points`, from `population` queries for each sample."""
        gradient = torch.zeros_like(points)
        for done in range(0, self.population // 2, PAIRS_PER_CALL):
            pairs = min(PAIRS_PER_CALL, self.population // 2 - done)
            noise = torch.randn(pairs, points.shape[1], generator=generator).to(oracle.device)
            spread = self.sigma * torch.cat([noise, -noise])
            stride = max(1, oracle.chunk // len(spread))
            for start in range(0, len(samples), stride):
                part = slice(start, start + stride)
                probes = (points[part].unsqueeze(1) + spread).clamp_(-1, 1)
                losses = self._losses(oracle, samples[part], oracle.query(samples[part], probes))
                differences = (losses[:, :pairs] - losses[:, pairs:]).nan_to_num_(0.0)
                gradient[part].addmm_(differences, noise)
        return gradient.div_(self.sigma * self.population)

    def _losses(self, oracle: Oracle, samples: Tensor, reply: Reply) -> Tensor:
        if self.loss == "margin":
            return reply.loss
        own = reply.scores.take_along_dim(oracle.goals[samples].view(-1, 1, 1), dim=2).squeeze(2)
        return -own if oracle.targeted else own
