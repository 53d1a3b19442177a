"""What every attack implements, and the steps that attacks share."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from vfl_repro.evasion.oracle import Oracle


class Attack(ABC):
    """The base of every evasion attack. It looks for perturbations through an `Oracle`.

    A subclass defines `run`. The base takes no arguments.

    Attributes:
        has_memory: Set it if a sample's outcome depends on other samples. Such an attack never
            uses the outcome store.
        independent: Set it if an outcome does not depend on the rest of its batch either, so that
            runs can share it. A subclass must say so again.
        white_box: Asks for an oracle that also gives gradients.
    """

    has_memory: ClassVar[bool] = False
    independent: ClassVar[bool] = False
    white_box: ClassVar[bool] = False

    @property
    def min_queries(self) -> int:
        """The budget that one step needs."""
        return 1

    def reset(self) -> None:  # noqa: B027
        """Called before a run. An attack with memory forgets it here."""

    @abstractmethod
    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        """Return the final (samples, columns) perturbations, in units of the bound.

        Args:
            oracle: The only way to query the server, for one batch of samples.
            generator: On the CPU. For an attack without memory it starts from the same state for
                every batch. An `independent` attack shares each draw among the samples.
        """


class Incumbents:
    """Each sample's best perturbation so far, for searches that keep whatever helps."""

    def __init__(self, oracle: Oracle) -> None:
        self.oracle = oracle
        self.points = torch.zeros_like(oracle.embeddings)
        self.losses = torch.full_like(oracle.epsilon, torch.inf)

    def offer(self, samples: Tensor, points: Tensor) -> None:
        """Spend a query on each of the points, and keep those with a lower loss."""
        losses = self.oracle.query(samples, points.unsqueeze(1)).loss.squeeze(1)
        self.keep(samples, points, losses)

    def keep(self, samples: Tensor, points: Tensor, losses: Tensor) -> None:
        """Keep those of the points whose losses, already known, are lower."""
        better = losses < self.losses[samples]
        self.points[samples] = torch.where(better.unsqueeze(1), points, self.points[samples])
        self.losses[samples] = torch.where(better, losses, self.losses[samples])


def random_signs(generator: torch.Generator, device: torch.device, *shape: int) -> Tensor:
    signs = torch.randint(2, shape, generator=generator) * 2.0 - 1
    return signs.to(device, non_blocking=True)


def corner_of(direction: Tensor) -> Tensor:
    """The corner of the box that `direction` points to."""
    return torch.where(direction >= 0, 1.0, -1.0)


def unit_rms(rows: Tensor) -> Tensor:
    """Each row scaled to a root mean square of 1."""
    return rows / rows.square().mean(1, keepdim=True).sqrt().clamp_min(1e-12)
