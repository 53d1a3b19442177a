"""V, up to a scale for each image, from a few columns of each image's own gradient."""

import torch
from torch import Tensor

STEPS = 12
STEPS_WITH_OFFSETS = 40
FAINT = 1e-4  # share of an image's strongest column below which a unit is not seen for it


def left_factors(columns: Tensor, known: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Fit `columns[n] = outer(v[n], h[n])` where `known`. Returns v, and the units that it covers.

    `columns` is (images, units, columns) and `known` (units, columns). `hidden` projects on the
    offsets between images that `columns` lack, and that the fit therefore leaves free.
    """
    mask = known.to(columns)
    columns = columns * mask
    h = columns.new_zeros(len(columns), columns.shape[2])
    h[:, columns.square().sum((0, 1)).argmax()] = 1
    for step in range(STEPS + STEPS_WITH_OFFSETS * bool(hidden.any())):
        free = hidden if step >= STEPS else None
        h = _fit(columns, _fit(columns.mT, h, mask.T, free), mask, free)
        h = h / h.norm(dim=1, keepdim=True).clamp(min=1e-300)
    covered = (h.square() @ mask.T > FAINT).all(0)
    if free is not None:
        covered &= known.all(1)
    return _fit(columns.mT, h, mask.T, free), covered


def _fit(products: Tensor, left: Tensor, mask: Tensor, free: Tensor | None) -> Tensor:
    """The `right` for which `products[n]` is nearest to `outer(left[n], right[n])` on the mask."""
    sums = (left[:, None] @ products)[:, 0]
    if free is None:
        return sums / (left.square() @ mask).clamp(min=1e-300)
    right, identity = torch.empty_like(sums), torch.eye(len(left)).to(left)
    patterns, kinds = mask.T.unique(dim=0, return_inverse=True)
    for kind, pattern in enumerate(patterns):
        normal = ((left * pattern) @ left.T) * (identity - free)
        normal += (1e-10 * normal.diagonal().mean() + 1e-300) * identity
        right[:, kinds == kind] = torch.linalg.solve_ex(normal, sums[:, kinds == kind]).result
    return right
