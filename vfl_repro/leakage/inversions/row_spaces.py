"""A linear layer's gradient is Vᵀ·[H | 1] / K, so its rows span the batch's features.

An image's features are therefore the one vector that lies in the row space of every round that
held it. V drops out, and with it the labels, the workers' offsets and all later layers.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

SKETCH_EXTRA = 8
# Relative to the largest singular value, float32 rounding lies near 3e-8.
ROUNDING = 1.5e-7
# Squared sine of the angle that rounding alone puts between two rounds' copies of a vector.
SAME_VECTOR = 2e-8
SEPARATED = 1e-4


def factorise(gradient: Tensor, batch_size: int) -> tuple[Tensor, Tensor, float]:
    """Orthonormal bases of the columns (width, rank) and the rows (rank, features + 1), and noise.

    The noise is the singular value after the K-th, relative to the first.
    """
    sketch = _sketch(batch_size + SKETCH_EXTRA, len(gradient)).to(gradient)
    columns = torch.linalg.qr(gradient @ (sketch @ gradient).T).Q
    turn, rows, noise = _leading(columns.T @ gradient, batch_size)
    return columns @ turn, rows, noise


def row_space(gradient: Tensor, batch_size: int) -> tuple[Tensor, float]:
    """The rows and noise of `factorise` in a third of the time, from a gradient in float32."""
    sketch = _sketch(gradient.shape[1], batch_size + SKETCH_EXTRA).to(gradient)
    return _leading((torch.linalg.qr(gradient @ sketch).Q.T @ gradient).double(), batch_size)[1:]


def _leading(rows: Tensor, batch_size: int) -> tuple[Tensor, Tensor, float]:
    power, turn = torch.linalg.eigh(rows @ rows.T)
    values, turn = power.flip(0).clamp(min=0).sqrt(), turn.flip(1)
    values = values / values[0].clamp(min=1e-300)
    noise = float(values[batch_size]) if len(values) > batch_size else 0.0
    turn = turn[:, : int((values[:batch_size] > ROUNDING).sum())]
    rows = turn.T @ rows
    return turn, orthonormalise(rows / rows.norm(dim=1, keepdim=True)), noise


@lru_cache(maxsize=4)
def _sketch(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def orthonormalise(rows: Tensor) -> Tensor:
    return whitener(rows) @ rows


def whitener(rows: Tensor) -> Tensor:
    """The matrix that makes `rows` orthonormal."""
    power, turn = torch.linalg.eigh(rows @ rows.T)
    return (turn / power.clamp(min=1e-14).sqrt()) @ turn.T


def gaps(anchor: Tensor, others: Sequence[Tensor]) -> Tensor:
    """(rounds, rank, rank): aᵀ·gap·a is the squared distance of a·anchor from that round's span."""
    identity = torch.eye(len(anchor)).to(anchor)
    result = anchor.new_empty(len(others), *identity.shape)
    for number, other in enumerate(others):
        cosines = anchor @ other.to(anchor).T
        result[number] = identity - cosines @ cosines.T
    return result


def intersect(anchor: Tensor, gap: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's coordinates in `anchor`, and whether they are exact.

    `held[n, t]` says whether round t of `gap` held the anchor's n-th image. A round counts for
    less the further the model has drifted, which shows in the vectors that it should share.
    """
    rank, ones = len(anchor), anchor[:, -1]
    shared = held.sum(0).clamp(1, rank)
    drift = torch.linalg.eigvalsh(gap).abs().cumsum(1).gather(1, shared[:, None] - 1)[:, 0] / shared
    weighted = torch.einsum("nt,tij->nij", held / (drift + SAME_VECTOR), gap)
    ridge = 2 * torch.eye(rank).to(anchor)
    rows = torch.linalg.solve(weighted + ridge, ones.expand(len(held), -1)[..., None])[..., 0]
    rows = rows / (rows @ ones)[:, None]

    summed = torch.einsum("nt,tij->nij", held.to(gap), gap)
    distance = torch.einsum("ni,nij,nj->n", rows, summed, rows) / rows.square().sum(1)
    alone = (torch.linalg.eigvalsh(summed)[:, 1:] > SEPARATED).all(1)
    return rows, (distance < SAME_VECTOR * held.sum(1)) & alone


def attendance(rows: Tensor, gap: Tensor) -> Tensor:
    """(rows, rounds): high where a round's span comes unusually near to that row's vector."""
    unit = rows / rows.norm(dim=1, keepdim=True)
    nearness = -torch.einsum("ni,tij,nj->nt", unit, gap, unit).clamp(min=SAME_VECTOR).log()
    nearness = nearness.nan_to_num()
    nearness = nearness - nearness.mean(0)
    return nearness - nearness.mean(1, keepdim=True)
