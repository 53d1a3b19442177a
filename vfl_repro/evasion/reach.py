"""What the corrupted clients of some samples may send. A threat builds it; the oracle asks it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Box:
    """Each value may move by its sample's `epsilon`. Perturbations are in units of that bound.

    The range is each sample's own, or that of all the rows in `company` together with 0.
    """

    probe_limit = 1  # how far a row may go that is sent only to learn from

    def __init__(self, own: Tensor, beta: float, company: Tensor | None = None) -> None:
        self.low, self.high = own.amin(1), own.amax(1)
        if company is not None:
            self.low = company.min().clamp(max=0).expand(len(own))
            self.high = company.max().clamp(min=0).expand(len(own))
        self.epsilon = beta * (self.high - self.low)

    def received(self, clean: Tensor) -> Tensor:
        """The joined embeddings that perturbations are added to."""
        return clean

    def project(self, samples: Tensor, points: Tensor) -> Tensor:
        """The nearest (samples, columns) perturbations that are allowed."""
        return points.clamp(-1, 1)

    def offsets(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        """(samples, copies, columns) perturbations in the embeddings' own units."""
        return perturbations.float() * self.epsilon[samples].view(-1, 1, 1)


class ClampedBox(Box):
    """As in the E-TS authors' code, all values are clamped to the range, honest clients' too."""

    def __init__(self, own: Tensor, beta: float, company: Tensor | None = None) -> None:
        super().__init__(own, beta, company)
        self._down, self._up = self.low[:, None] - own, self.high[:, None] - own

    def received(self, clean: Tensor) -> Tensor:
        return clean.clamp(self.low[:, None], self.high[:, None])

    def project(self, samples: Tensor, points: Tensor) -> Tensor:
        unit = self.epsilon[samples, None].clamp_min(1e-30)
        return points.clamp(self._down[samples] / unit, self._up[samples] / unit).clamp_(-1, 1)

    def offsets(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        offsets = super().offsets(samples, perturbations)
        return offsets.clamp(self._down[samples, None], self._up[samples, None])
