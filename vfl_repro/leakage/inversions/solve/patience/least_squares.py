"""Streaming least squares for many small systems, with one unknown for each image in each."""

import torch
from torch import Tensor

from vfl_repro.leakage.inversion import State

CHUNK_VALUES = 2**23
MOST_BYTES = 2**31  # for the systems of one kind, over all workers


class Systems:
    """Normal equations, kept in `state` under `name`. They share a matrix, or each has its own."""

    def __init__(self, state: State, name: str, images: int) -> None:
        self.state, self.images = state, images
        self._normal, self._sums = f"{name}/normal", f"{name}/sums"

    def __bool__(self) -> bool:
        return self._sums in self.state

    def add(self, batch: Tensor, factors: Tensor, values: Tensor, weights: Tensor) -> None:
        """The equations `factors.T @ unknowns[batch] = values`.

        `factors` is (batch, equations), `values` (equations, systems), and `weights` has the shape
        of `values` or one column.
        """
        if not self:
            kind = torch.float64 if weights.shape[1] == 1 else torch.float32
            pairs = self.images * (self.images + 1) // 2
            self.state[self._normal] = values.new_zeros(pairs, weights.shape[1], dtype=kind)
            self.state[self._sums] = values.new_zeros(self.images, values.shape[1], dtype=kind)
        normal, sums = self.state[self._normal], self.state[self._sums]
        first, second = torch.tril_indices(len(batch), len(batch), device=batch.device)
        if weights.shape[1] == 1:
            weighted = factors * weights.T
            products, moments = (weighted @ factors.T)[first, second, None], weighted @ values
        else:
            products = (factors[first] * factors[second]) @ weights
            moments = factors @ (weights * values)
        normal.index_add_(0, _place(batch[first], batch[second]), products.to(normal))
        sums.index_add_(0, batch, moments.to(sums))

    def separate(self) -> None:
        """Give each system a matrix of its own from now on."""
        normal, sums = self.state[self._normal].float(), self.state[self._sums].float()
        self.state[self._normal] = normal.expand(-1, sums.shape[1]).contiguous()
        self.state[self._sums] = sums

    def has_all(self) -> bool:
        """Whether every system has had an equation."""
        return bool(self.state[self._normal].any(0).all())

    def solve(self, ridge: float, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The unknowns (images, systems), and the share of each that the equations leave open.

        `ridge` is relative to each unknown's weight. `hidden` projects on directions that no
        equation can see, which are set to zero.
        """
        normal, sums = self.state[self._normal], self.state[self._sums].double()
        numbers = torch.arange(self.images, device=sums.device)
        places = _place(numbers[:, None], numbers)
        size = max(1, CHUNK_VALUES // self.images**2)
        wanted = [sums[None]] if normal.shape[1] == 1 else sums.T[..., None].split(size)
        values, open_shares = [], []
        for packed, right in zip(normal.T.split(size), wanted, strict=True):
            matrix = packed[:, places].double()
            weight = matrix.diagonal(dim1=1, dim2=2).clone()
            if hidden is not None:
                matrix += weight.mean(1)[:, None, None] * hidden
            # A factor that is zero but for rounding must not pass for an equation.
            weight = weight + 0.1 * weight.mean(1, keepdim=True)
            scale = torch.where(weight > 0, weight, 1).rsqrt()[..., None]
            matrix = matrix * scale * scale.mT
            matrix.diagonal(dim1=1, dim2=2).add_(ridge)
            inverse = torch.linalg.inv_ex(matrix).inverse
            values.append((scale * (inverse @ (scale * right))).mT.flatten(0, 1))
            open_shares.append(ridge * inverse.diagonal(dim1=1, dim2=2).abs())
        return torch.cat(values).T, torch.cat(open_shares).T.expand_as(sums)


def _place(first: Tensor, second: Tensor) -> Tensor:
    """Of a pair of images in a packed lower triangle."""
    high, low = torch.maximum(first, second), torch.minimum(first, second)
    return high * (high + 1) // 2 + low
