"""A reference that reads the server's gradients, and so lies outside the threat model."""

import math
from itertools import count

import torch
from torch import Tensor

from vfl_repro.evasion.attacks.base import Attack, Incumbents, random_signs
from vfl_repro.evasion.oracle import Oracle, WhiteBoxOracle, margin
from vfl_repro.evasion.settings import WhiteBoxSettings

MOMENTUM = 0.5
# Each pass over the restarts softens the maximum over rival classes differently.
TEMPERATURES = (1.0, 4.0, 0.25)
NEAREST = 9  # rival classes that are aimed at before any other
EXACT_FROM = 0.7  # the share of a restart after which it follows the margin itself


class WhiteBox(WhiteBoxSettings, Attack):
    """Signed gradient steps that shrink from the box's width, with restarts.

    Each gradient counts as one query. Restarts vary the start and the loss; without a target they
    also aim at each rival class in turn, the nearest ones first.

    Args:
        steps: The gradient steps of each restart.
        restarts: How many there are. None restarts until the budget ends.
    """

    independent = True
    white_box = True

    @property
    def min_queries(self) -> int:
        return 2

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        assert isinstance(oracle, WhiteBoxOracle)
        best = Incumbents(oracle)
        aims = oracle.goals.new_zeros(len(oracle.goals), oracle.classes)
        restarts = count() if self.restarts is None else range(self.restarts)
        for restart in restarts:
            if not len(oracle.active()):
                break
            points = torch.zeros_like(best.points)
            if restart:
                points += random_signs(generator, oracle.device, points.shape[1])
            self._descend(oracle, best, points, restart=restart, aims=aims)
        return best.points

    def _descend(
        self, oracle: WhiteBoxOracle, best: Incumbents, points: Tensor, restart: int, aims: Tensor
    ) -> None:
        """`aims` has each sample's classes in their order of attack. The first step fills it."""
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
                    if restart == step == 0:
                        aims[samples] = _order_of_attack(scores.detach(), goals)
                    loss = _loss(
                        scores,
                        aims[samples],
                        targeted=oracle.targeted,
                        restart=restart,
                        progress=step / self.steps,
                    )
                    (gradient,) = torch.autograd.grad(loss.sum(), current)
                current = current.detach()
                best.keep(samples, current, margin(scores.detach(), goals, oracle.targeted))
                gradient = gradient.nan_to_num(0, 0, 0)
                gradient /= gradient.abs().mean(1, keepdim=True).clamp_min(1e-30)
                velocity[samples] = MOMENTUM * velocity[samples] + gradient
                points[samples] = (current - size * velocity[samples].sign()).clamp(-1, 1)


def _order_of_attack(scores: Tensor, goals: Tensor) -> Tensor:
    """The goal, then the nearest rivals counted on from it, then the others by their scores."""
    classes = scores.shape[1]
    ranked = scores.scatter(1, goals.unsqueeze(1), math.inf).argsort(dim=1, descending=True)
    ahead = (ranked[:, : NEAREST + 1] - goals.unsqueeze(1)) % classes
    ranked[:, : NEAREST + 1] = (ahead.sort(1).values + goals.unsqueeze(1)) % classes
    return ranked


def _loss(scores: Tensor, aims: Tensor, targeted: bool, restart: int, progress: float) -> Tensor:
    """What one restart descends, once it has taken the share `progress` of its steps."""
    classes = scores.shape[1]
    goals = aims[:, 0]
    own = scores.gather(1, goals.unsqueeze(1)).squeeze(1)
    if progress >= EXACT_FROM:
        return margin(scores, goals, targeted)
    if not targeted and restart % classes:
        return own - scores.gather(1, aims[:, restart % classes, None]).squeeze(1)
    temperature = TEMPERATURES[restart % len(TEMPERATURES)]
    rivals = scores.scatter(1, goals.unsqueeze(1), -math.inf)
    rival = temperature * (rivals / temperature).logsumexp(1)
    return rival - own if targeted else own - rival
