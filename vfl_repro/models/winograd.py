"""A 3×3 convolution that takes a quarter of the multiplications on small maps.

Winograd's minimal filtering (Lavin and Gray, CVPR 2016) turns the convolution into a few large
matrix products. cuDNN does this by itself; torch's CPU kernels do not.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

# Interpolation points that keep float32 rounding lower than the usual 0, ±1, ±2.
POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)
SIDES = (2, 4)  # of the maps that it is for
# A term's roundings besides the sum over channels: in the three transforms, and of their factors.
EXTRA_TERMS = 16 + 9 + 36 + 4


class SmallMapConv(nn.Conv2d):
    """`nn.Conv2d(inputs, outputs, 3, padding=1)`, faster on a CPU for 2×2 and 4×4 maps."""

    derived_attributes = ("_frozen",)  # no part of the layer's identity

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)
        self._frozen: tuple[tuple[int, ...], Tensor] | None = None

    def forward(self, maps: Tensor) -> Tensor:
        batch, channels, height, width = maps.shape
        if maps.device.type != "cpu" or height != width or width not in SIDES:
            return super().forward(maps)
        spread, filters, gather = (
            torch.as_tensor(matrix, dtype=maps.dtype) for matrix in _transforms(width)
        )
        if self.weight.requires_grad:
            # With the batch last, the weights' gradient needs no transposing, which would dominate.
            terms = spread @ maps.permute(2, 3, 1, 0).reshape(height * width, -1)
            products = torch.bmm(
                self._transformed(filters), terms.view(len(terms), channels, batch)
            )
            result = (gather @ products.flatten(1)).view(height, width, self.out_channels, batch).mT
        else:
            terms = spread @ maps.permute(2, 3, 0, 1).reshape(height * width, -1)
            products = torch.bmm(terms.view(len(terms), batch, channels), self._kept(filters))
            result = (gather @ products.flatten(1)).view(height, width, batch, self.out_channels)
        if self.bias is not None:
            result = result + self.bias
        return result.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)

    def _transformed(self, filters: Tensor) -> Tensor:
        """The weights as (terms, outputs, inputs)."""
        taps = self.weight.reshape(-1, 9).T.contiguous()
        return (filters @ taps).view(-1, self.out_channels, self.in_channels)

    def _kept(self, filters: Tensor) -> Tensor:
        """Frozen weights as (terms, inputs, outputs), transformed once."""
        state = (self.weight.data_ptr(), self.weight._version, len(filters))
        if self._frozen is not None and self._frozen[0] == state:
            return self._frozen[1]
        weights = self._transformed(filters).mT.contiguous()
        if not torch.is_inference_mode_enabled():
            self._frozen = (state, weights)
        return weights


@cache
def amplification(size: int) -> np.ndarray:
    """(outputs, inputs, taps): the total factor on an input times a tap, if nothing cancelled."""
    spread, filters, gather = map(np.abs, _transforms(size))
    return np.asarray(np.einsum("pk,ki,kt->pit", gather, spread, filters))


@cache
def _transforms(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Matrices with conv(x, w) = gather @ ((spread @ x) * (filters @ w)) on flattened maps."""
    if size == 2:
        spread = np.array([[1.0, 1], [0, 1], [1, 0]])
        filters = np.array([[0.0, 1, 0], [0, -1, 1], [1, -1, 0]])
        gather = np.array([[1.0, 1, 0], [1, 0, 1]])
    else:
        # The first and last inputs are the zero padding, so their columns are dropped.
        spread = np.linalg.inv(_evaluation(6)).T[:, 1:-1]
        filters = _evaluation(3)
        gather = _evaluation(4).T
    return np.kron(spread, spread), np.kron(filters, filters), np.kron(gather, gather)


def _evaluation(coefficients: int) -> np.ndarray:
    """Evaluates a polynomial at POINTS and at infinity."""
    finite = np.vander(POINTS, coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]])
