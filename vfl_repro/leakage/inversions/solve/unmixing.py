"""Finding a batch's features from one round's gradient alone, so that drift does not matter.

Most rows of H show as edges of a cone. Each row found tells which of the layer's units it switches
off, and so where its row of V is zero. That takes it out of the gradient, and shrinks the cone.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from vfl_repro.leakage.inversions.solve.cone import Cone

PATIENCE = 3  # searches in a row that may find nothing new


@dataclass(frozen=True)
class Anchor:
    """One round at one layer. Its gradient is `loadings @ basis`, and an image whose features are
    `row @ basis` gives the layer the outputs `outputs @ row`."""

    basis: Tensor
    loadings: Tensor
    outputs: Tensor


def unmix(
    anchor: Anchor, guesses: Tensor, known: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor] | None:
    """A row of coordinates per dimension of the anchor, and whether each is exact.

    `known` rows are exact, and `guesses` may be near. None if there are too few features to try.
    """
    cone, rank = Cone(anchor.basis), len(anchor.basis)
    if not cone.is_searchable:
        return None
    found = _extend(known[:0], torch.cat([known, cone.edges(guesses)]))
    rest, failures = found[:0], 0
    while len(found) < rank and failures < PATIENCE:
        span, inside = _peel(anchor, found)
        smaller = Cone(span @ anchor.basis)
        rest = smaller.widest(found[inside] @ span.T, generator)
        before = len(found)
        found, rest = _extend(found, smaller.edges(rest) @ span), rest @ span
        failures = 0 if len(found) > before else failures + 1
    count = len(found)
    rows = _extend(found, rest)
    exact = torch.arange(len(rows), device=rows.device) < count
    return rows / (rows @ anchor.basis[:, -1])[:, None], exact


def _extend(found: Tensor, candidates: Tensor) -> Tensor:
    """Append the candidates that are independent of the rows so far."""
    for row in candidates[candidates.isfinite().all(1)]:
        joined = torch.cat([found, row[None] / row.norm()])
        if len(joined) <= len(row) and torch.linalg.svdvals(joined)[-1] > 1e-4:
            found = joined
    return found


def _peel(anchor: Anchor, found: Tensor) -> tuple[Tensor, Tensor]:
    """A basis of a span that holds the missing rows, and which found rows are still in it.

    Row m's v is `loadings @ dual`, where the dual is orthogonal to every other row, found or not.
    """
    free = torch.linalg.qr(found.T, mode="complete").Q[:, len(found) :]
    outputs = found @ anchor.outputs.T
    off = outputs < -1e-4 * outputs.abs().amax(1, keepdim=True)
    columns, scale = torch.linalg.qr(anchor.loadings @ free)
    duals = torch.linalg.pinv(found).T
    v = duals @ anchor.loadings.T
    masked = off[..., None] * columns
    normal = masked.mT @ masked
    determined = torch.linalg.eigvalsh(normal)[:, 0] > 1e-5
    ridge = 1e-12 * torch.eye(len(scale)).to(scale)
    shift = torch.linalg.solve(normal + ridge, -masked.mT @ v[..., None])[..., 0]
    v, duals = v + shift @ columns.T, duals + shift @ (free @ torch.linalg.pinv(scale)).T
    peeled = determined & ((v * off).norm(dim=1) < 1e-3 * v.norm(dim=1))
    span = torch.linalg.qr(duals[peeled].T, mode="complete").Q[:, int(peeled.sum()) :]
    return span.T, ~peeled
