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
    # If an attack is not to see the embeddings in their own units: what it sees instead. If its
    # coordinates are not their columns: where they lie among how many of all clients.
    view: Tensor | None = None
    place: tuple[Tensor, int] | None = None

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


class Span(Box):
    """Each value has its own room `down` and `up`, whose ends are the perturbations -1 and 1."""

    def __init__(self, down: Tensor, up: Tensor, view: Tensor) -> None:
        self.down, self.up, self.view, self.epsilon = down, up, view, view.new_ones(len(view))

    def offsets(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        down, up, plain = self.down[samples, None], self.up[samples, None], perturbations.detach()
        offsets = plain.float() * up.where(plain > 0, down)
        if not perturbations.requires_grad:
            return offsets
        # A value at an end has no room on that side, which must not hide its gradient.
        return offsets + (perturbations - plain) * (down + up) / 2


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
