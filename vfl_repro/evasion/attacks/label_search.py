"""An attack that reads nothing of a reply but its predicted class."""

import torch
from torch import Tensor

from vfl_repro.errors import require_number
from vfl_repro.evasion.attacks.base import Attack, corner_of, unit_rms
from vfl_repro.evasion.oracle import Oracle


class LabelSearch(Attack):
    """Tries corners drawn around the direction that leads from one class to another.

    Boundary attacks start outside the bound, which the oracle forbids, and inside it a label says
    little until the attack has won. So the direction comes from other samples: from the mean of
    the attacker's own embeddings for each predicted class, and from corners that changed a label.
    `noise` is the largest random share of a direction, and `trust` the weight of those corners.
    """

    has_memory = True

    def __init__(self, noise: float = 1.0, trust: float = 1.0) -> None:
        self.noise = require_number("attack.noise", noise)
        self.trust = require_number("attack.trust", trust)
        self._memory: Tensor | None = None

    @property
    def min_queries(self) -> int:
        return 2

    def reset(self) -> None:
        self._memory = None

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        if self._memory is None:
            self._memory = torch.zeros(4, oracle.classes, oracle.joint_width, device=oracle.device)
        sums, squares, counts, moves = memory = self._memory[:, :, oracle.columns]
        final = torch.zeros_like(oracle.embeddings)
        origins = _labels(oracle, oracle.active(), final).clamp_min(0)
        sums.index_add_(0, origins, oracle.embeddings)
        squares.index_add_(0, origins, oracle.embeddings.square())
        counts.index_add_(0, origins, torch.ones_like(final))
        profiles = _class_profiles(sums, squares, counts)
        moved = torch.zeros_like(origins, dtype=torch.bool)
        won = torch.zeros_like(moved)
        step = 0
        while len(samples := oracle.active()):
            start = origins[samples]
            aims = oracle.goals[samples] if oracle.targeted else _rival(profiles, start, step)
            direction = unit_rms(profiles[aims] - profiles[start])
            direction += self.trust * unit_rms(moves[aims] - moves[start])
            # The first tries follow the direction; later ones stray from it by a random amount.
            strength = self.noise * min(1.0, step / 20) * torch.rand((), generator=generator)
            jitter = torch.randn(direction.shape, generator=generator) * strength
            points = corner_of(unit_rms(direction) + jitter.to(oracle.device))
            labels = _labels(oracle, samples, points)
            # A sample teaches once, so that an easy one cannot drown out the others.
            news = (labels != start) & (labels >= 0) & ~moved[samples]
            moves.index_add_(0, labels[news], points[news]).index_add_(
                0, start[news], -points[news]
            )
            moved[samples[news]] = True
            reached = (labels >= 0) & ((labels == oracle.goals[samples]) == oracle.targeted)
            keep = reached | ~won[samples]
            final[samples[keep]] = points[keep]
            won[samples] |= reached
            step += 1
        self._memory[:, :, oracle.columns] = memory
        return final


def _labels(oracle: Oracle, samples: Tensor, points: Tensor) -> Tensor:
    """The predicted classes, with -1 for a refusal."""
    scores = oracle.query(samples, points.unsqueeze(1)).scores.squeeze(1)
    return scores.argmax(1).masked_fill(scores[:, 0].isnan(), -1)


def _class_profiles(sums: Tensor, squares: Tensor, counts: Tensor) -> Tensor:
    """Each class's mean embedding, in standard deviations from the mean of all."""
    total = counts.sum(0).clamp_min(1)
    mean = sums.sum(0) / total
    deviation = (squares.sum(0) / total - mean.square()).clamp_min(0).sqrt()
    return (sums - counts * mean) / (counts + 1) / (deviation + 0.1 * deviation.mean() + 1e-12)


def _rival(profiles: Tensor, origins: Tensor, step: int) -> Tensor:
    """Other classes in turn, the most similar first."""
    distances = torch.cdist(profiles, profiles).fill_diagonal_(torch.inf)
    return distances.argsort(dim=1, stable=True)[origins, step % (len(profiles) - 1)]
