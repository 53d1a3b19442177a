"""What the corrupted clients of some samples may send. A threat builds it; the oracle asks it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Box:
    """Each value may move by its sample's `epsilon`. Perturbations are in units of that bound."""

    def __init__(self, own: Tensor, beta: float) -> None:
        self.epsilon = beta * (own.amax(1) - own.amin(1))

    def allows(self, perturbations: Tensor) -> bool:
        low, high = perturbations.aminmax()
        return float(low) >= -1 and float(high) <= 1

    def offsets(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        """(samples, copies, columns) perturbations in the embeddings' own units."""
        return perturbations.float() * self.epsilon[samples].view(-1, 1, 1)
