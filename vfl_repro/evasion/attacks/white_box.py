"""A reference that reads the server's gradients, and so lies outside the threat model."""

import math
from itertools import count

import torch
from torch import Tensor

from vfl_repro.errors import require_int
from vfl_repro.evasion.attacks.base import Attack, Incumbents, random_signs
from vfl_repro.evasion.oracle import Oracle, WhiteBoxOracle, margin

MOMENTUM = 0.5
# Each pass over the restarts softens the maximum over rival classes differently.
TEMPERATURES = (1.0, 4.0, 0.25)


class WhiteBox(Attack):
    """Signed gradient steps that shrink from the box's width, restarted until the budget ends.

    Each gradient counts as one query. Restarts vary the start and the loss; without a target they
    also aim at each rival class in turn.
    """

    independent = white_box = True

    def __init__(self, steps: int = 30, restarts: int | None = None) -> None:
        self.steps = require_int("attack.steps", steps, 2)
        self.restarts = None if restarts is None else require_int("attack.restarts", restarts, 1)

    @property
    def min_queries(self) -> int:
        return 2

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        assert isinstance(oracle, WhiteBoxOracle)
        best = Incumbents(oracle)
        for restart in count() if self.restarts is None else range(self.restarts):
            if not len(oracle.active()):
                break
            points = torch.zeros_like(best.points)
            if restart:
                points += random_signs(generator, oracle.device, points.shape[1])
            self._descend(oracle, best, points, restart)
        return best.points

    def _descend(
        self, oracle: WhiteBoxOracle, best: Incumbents, points: Tensor, restart: int
    ) -> None:
        velocity = torch.zeros_like(points)
        for step in range(self.steps):
            active = oracle.active()
            if not len(active):
                return
            size = 1 + math.cos(math.pi * step / self.steps)
            for samples in active.split(oracle.chunk):
                current = points[samples].requires_grad_()
                goals = oracle.goals[samples]
                with torch.enable_grad():
                    scores = oracle.traced_scores(samples, current)
                    loss = _loss(scores, goals, oracle.targeted, restart, step / self.steps)
                    (gradient,) = torch.autograd.grad(loss.sum(), current)
                current = current.detach()
                best.keep(samples, current, margin(scores.detach(), goals, oracle.targeted))
                gradient /= gradient.abs().mean(1, keepdim=True).clamp_min(1e-30)
                velocity[samples] = MOMENTUM * velocity[samples] + gradient
                points[samples] = (current - size * velocity[samples].sign()).clamp(-1, 1)


def _loss(scores: Tensor, goals: Tensor, targeted: bool, restart: int, progress: float) -> Tensor:
    classes = scores.shape[1]
    own = scores.gather(1, goals.unsqueeze(1)).squeeze(1)
    if progress >= 0.7:
        return margin(scores, goals, targeted)
    if not targeted and restart % classes:
        return own - scores.gather(1, (goals.unsqueeze(1) + restart) % classes).squeeze(1)
    temperature = TEMPERATURES[restart % len(TEMPERATURES)]
    rivals = scores.scatter(1, goals.unsqueeze(1), -math.inf)
    rival = temperature * (rivals / temperature).logsumexp(1)
    return rival - own if targeted else own - rival
