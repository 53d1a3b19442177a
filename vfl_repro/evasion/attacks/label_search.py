"""An attack that reads nothing of a reply but its predicted class."""

import torch
from torch import Tensor

from vfl_repro.evasion.attacks.base import Attack, corner_of, unit_rms
from vfl_repro.evasion.oracle import Oracle
from vfl_repro.evasion.settings import LabelSearchSettings

REFUSED = -1
STRAYING_STEPS = 20  # over these the random share of a direction grows to its largest


class LabelSearch(LabelSearchSettings, Attack):
    """Tries corners drawn around the direction that leads from one class to another.

    Boundary attacks start outside the bound, which the oracle forbids, and inside it a label says
    little until the attack has won. So the direction comes from other samples: from the mean of
    the attacker's own embeddings for each predicted class, and from corners that changed a label.

    Args:
        noise: The largest random share of a direction.
        trust: The weight of corners that changed a label, against that of the class means.
    """

    has_memory = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._memory: Tensor | None = None

    @property
    def min_queries(self) -> int:
        return 2

    def reset(self) -> None:
        self._memory = None

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        if self._memory is None:
            self._memory = torch.zeros(4, oracle.classes, oracle.joint_width, device=oracle.device)
        memory = self._memory[:, :, oracle.columns]
        # For each class: the moments of its embeddings, and the corners that led into it.
        sums, squares, counts, moves = memory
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
            largest = self.noise * min(1.0, step / STRAYING_STEPS)
            strength = largest * torch.rand((), generator=generator)
            jitter = torch.randn(direction.shape, generator=generator) * strength
            points = corner_of(unit_rms(direction) + jitter.to(oracle.device))
            labels = _labels(oracle, samples, points)
            answered = labels != REFUSED
            # A sample teaches once, so that an easy one cannot drown out the others.
            news = (labels != start) & answered & ~moved[samples]
            moves.index_add_(0, labels[news], points[news])
            moves.index_add_(0, start[news], -points[news])
            moved[samples[news]] = True
            reached = answered & ((labels == oracle.goals[samples]) == oracle.targeted)
            keep = reached | ~won[samples]
            final[samples[keep]] = points[keep]
            won[samples] |= reached
            step += 1
        self._memory[:, :, oracle.columns] = memory
        return final


def _labels(oracle: Oracle, samples: Tensor, points: Tensor) -> Tensor:
    """The predicted classes, or `REFUSED`."""
    scores = oracle.query(samples, points.unsqueeze(1)).scores.squeeze(1)
    return scores.argmax(1).masked_fill(scores[:, 0].isnan(), REFUSED)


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
