"""The cone of non-negative vectors in one round's row space. The batch's features are its edges.

Behind a ReLU each row of H is non-negative and has hundreds of exact zeros, far more than the
K − 1 that any vector of the span can be given. No second round is used, so drift does not matter.
"""

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor

from vfl_repro.leakage.inversions.row_spaces import whitener

ZERO = 2e-4  # relative to a row's mean entry
PENALTIES = (10.0, 70.0, 500.0, 3000.0)
VOLUME_STEPS = 50
SHARPEN_STEPS = 10


class Cone:
    """The non-negative vectors in the span of `basis`, (rank, features + 1).

    Methods take and return rows of coordinates in that basis.
    """

    def __init__(self, basis: Tensor) -> None:
        self.rank = len(basis)
        sizes = basis[:, :-1].norm(dim=0)
        live = basis[:, :-1][:, sizes >= 1e-3 * sizes.max()]
        self.identity = self.turn = torch.eye(self.rank).to(basis)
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
        free, walls = rest.cpu().numpy(), self.walls.cpu().numpy()
        centre, single = walls.mean(1), walls.astype(np.float32)
        rows = torch.randn(free.shape[1], self.rank, generator=generator).numpy() / self.rank**0.5
        axis = centre / max(np.linalg.norm(centre), 1e-30)
        rows = rows + np.outer(1 - rows @ axis, axis)

        def objective(flat: np.ndarray, weight: float) -> tuple[float, np.ndarray]:
            now = flat.reshape(rows.shape)
            outside = np.minimum(now.astype(np.float32) @ single, 0)
            sign, volume = np.linalg.slogdet(now @ free)
            if not sign:
                return np.inf, flat
            slope = (
                centre + 2 * weight * (outside @ single.T) - (free @ np.linalg.inv(now @ free)).T
            )
            return (now @ centre).sum() + weight * np.vdot(outside, outside) - volume, slope.ravel()

        options = {"maxiter": VOLUME_STEPS, "maxcor": 6}
        # A cone that is open on one side has no largest volume. Threads slow such small products.
        with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
            for penalty in PENALTIES:
                weight = (penalty / walls.shape[1],)
                best = minimize(objective, rows.ravel(), weight, "L-BFGS-B", True, options=options)
                rows = best.x.reshape(rows.shape)
        return _unit(torch.from_numpy(rows).to(self.turn) @ self.turn, 1)

    def edges(self, rows: Tensor) -> Tensor:
        """Pull each row's smallest entries to zero, and keep the rows that prove exact."""
        rows = _unit(rows[rows.isfinite().all(1)] @ self.back, 1)
        centre, count = self.walls.mean(1), self.walls.shape[1]
        for _ in range(SHARPEN_STEPS):
            values = rows @ self.walls
            scale = values.abs().kthvalue(min(3 * self.rank, count), 1, keepdim=True).values
            ratio = values / (scale + 1e-12)
            weights = (1 + ratio**2) ** -2 + 0.5 * (ratio < 0) / (1 + ratio.abs())
            weights, nearest = weights.topk(min(10 * self.rank, count), dim=1, sorted=False)
            walls = self.walls.T[nearest]
            normal = (walls * weights[..., None]).mT @ walls + 1e-10 * self.identity
            rows = _unit(
                torch.linalg.solve_ex(normal, centre.expand_as(rows)[..., None]).result[..., 0], 1
            )
        exact = [self._is_edge(row) for row in rows]
        return _unit(rows @ self.turn, 1)[torch.tensor(exact, dtype=torch.bool, device=rows.device)]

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
