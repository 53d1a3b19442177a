"""Finding a batch's features from one round's gradient alone, so that drift does not matter.

Behind a ReLU each row of H is non-negative and has hundreds of exact zeros, far more than the
K − 1 that any vector of the span can be given. So most rows show as edges of the cone of
non-negative vectors in the round's row space.

Each row found tells which of the layer's units it switches off, and so where its row of V is zero.
That takes it out of the gradient, and shrinks the cone.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor

from vfl_repro.leakage.regression import whitener

ZERO = 2e-4  # relative to a row's mean entry
PENALTIES = (10.0, 70.0, 500.0, 3000.0)  # on leaving the cone, raised in turn
VOLUME_STEPS = 50
SHARPEN_STEPS = 10
MOST_FAILURES = 3  # searches in a row that may find nothing new


@dataclass(frozen=True)
class Anchor:
    """One round at one layer, whose gradient is `loadings @ basis`.

    An image whose features are `row @ basis` gives the layer the outputs `outputs @ row`.
    """

    basis: Tensor
    loadings: Tensor
    outputs: Tensor


def unmix(
    anchor: Anchor, guesses: Tensor, known: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor] | None:
    """A row of coordinates per dimension of the anchor, and whether each is exact.

    `known` rows are exact, and `guesses` may be near. None if there are too few features to try.
    """
    cone = Cone(anchor.basis)
    rank = len(anchor.basis)
    if not cone.is_searchable:
        return None
    found = _extend(known[:0], torch.cat([known, cone.edges(guesses)]))
    rest = found[:0]
    failures = 0
    while len(found) < rank and failures < MOST_FAILURES:
        span, inside = _peel(anchor, found)
        smaller = Cone(span @ anchor.basis)
        rest = smaller.widest(found[inside] @ span.T, generator)
        before = len(found)
        found = _extend(found, smaller.edges(rest) @ span)
        rest = rest @ span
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
    v = v + shift @ columns.T
    duals = duals + shift @ (free @ torch.linalg.pinv(scale)).T
    peeled = determined & ((v * off).norm(dim=1) < 1e-3 * v.norm(dim=1))
    span = torch.linalg.qr(duals[peeled].T, mode="complete").Q[:, int(peeled.sum()) :]
    return span.T, ~peeled


class Cone:
    """The non-negative vectors in the span of `basis`, (rank, features + 1).

    Methods take and return rows of coordinates in that basis. Each feature is one of the cone's
    `walls`, which are kept in whitened coordinates: `turn` leads from those, and `back` to them.
    """

    def __init__(self, basis: Tensor) -> None:
        self.rank = len(basis)
        sizes = basis[:, :-1].norm(dim=0)
        live = basis[:, :-1][:, sizes >= 1e-3 * sizes.max()]
        self.identity = torch.eye(self.rank).to(basis)
        self.turn = self.identity
        # Only the features' signs matter. Spreading them evenly conditions the searches.
        for _ in range(4):
            self.turn = whitener(_unit(self.turn @ live, 0)) @ self.turn
        self.walls = _unit(self.turn @ live, 0) * self.rank**0.5
        self.back = torch.linalg.inv(self.turn)

    @property
    def is_searchable(self) -> bool:
        return self.walls.shape[1] >= 8 * self.rank

    def widest(self, found: Tensor, generator: torch.Generator) -> Tensor:
        """The rows that complete `found` to the largest volume inside the cone (Craig 1994)."""
        rest = torch.linalg.qr((found @ self.back).T, mode="complete").Q[:, len(found) :]
        free = rest.cpu().numpy()
        walls = self.walls.cpu().numpy()
        centre = walls.mean(1)
        single_walls = walls.astype(np.float32)
        rows = torch.randn(free.shape[1], self.rank, generator=generator).numpy() / self.rank**0.5
        axis = centre / max(np.linalg.norm(centre), 1e-30)
        rows = rows + np.outer(1 - rows @ axis, axis)

        def objective(flat: np.ndarray, weight: float) -> tuple[float, np.ndarray]:
            tried = flat.reshape(rows.shape)
            outside = np.minimum(tried.astype(np.float32) @ single_walls, 0)
            sign, log_volume = np.linalg.slogdet(tried @ free)
            if not sign:
                return np.inf, flat
            value = (tried @ centre).sum() + weight * np.vdot(outside, outside) - log_volume
            volume_slope = (free @ np.linalg.inv(tried @ free)).T
            slope = centre + 2 * weight * (outside @ single_walls.T) - volume_slope
            return value, slope.ravel()

        options = {"maxiter": VOLUME_STEPS, "maxcor": 6}
        # A cone that is open on one side has no largest volume. Threads slow such small products.
        with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
            for penalty in PENALTIES:
                best = minimize(
                    objective,
                    rows.ravel(),
                    args=(penalty / walls.shape[1],),
                    method="L-BFGS-B",
                    jac=True,
                    options=options,
                )
                rows = best.x.reshape(rows.shape)
        return _unit(torch.from_numpy(rows).to(self.turn) @ self.turn, 1)

    def edges(self, rows: Tensor) -> Tensor:
        """Pull each row's smallest entries to zero, and keep the rows that prove exact."""
        rows = _unit(rows[rows.isfinite().all(1)] @ self.back, 1)
        centre = self.walls.mean(1)
        count = self.walls.shape[1]
        for _ in range(SHARPEN_STEPS):
            values = rows @ self.walls
            scale = values.abs().kthvalue(min(3 * self.rank, count), 1, keepdim=True).values
            ratio = values / (scale + 1e-12)
            weights = (1 + ratio**2) ** -2 + 0.5 * (ratio < 0) / (1 + ratio.abs())
            weights, nearest = weights.topk(min(10 * self.rank, count), dim=1, sorted=False)
            walls = self.walls.T[nearest]
            normal = (walls * weights[..., None]).mT @ walls + 1e-10 * self.identity
            solved = torch.linalg.solve_ex(normal, centre.expand_as(rows)[..., None]).result
            rows = _unit(solved[..., 0], 1)
        exact = rows.new_tensor([self._is_edge(row) for row in rows], dtype=torch.bool)
        return _unit(rows @ self.turn, 1)[exact]

    def _is_edge(self, row: Tensor) -> bool:
        """Whether the row is non-negative, and its zeros still pin it down with any one removed."""
        values = row @ self.walls
        tolerance = ZERO * values.mean()
        if not values.min() > -20 * tolerance:
            return False
        zeros = self.walls[:, values.abs() < tolerance]
        power, turn = torch.linalg.eigh(zeros @ zeros.T + torch.outer(row, row))
        leverage = ((turn.T @ zeros).square() / power[:, None]).sum(0)
        return bool(power[0] > 1e-5 and (leverage < 0.9999).all())


def _unit(vectors: Tensor, dim: int) -> Tensor:
    return vectors / vectors.norm(dim=dim, keepdim=True).clamp(min=1e-30)
