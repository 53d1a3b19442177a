"""A wide convolution that is about three times faster on a CPU, for maps up to 32×32.

It multiplies in the Fourier domain. Every step is a real matrix product, so autograd can
differentiate it twice, which gradient matching needs. cuDNN picks such algorithms by itself.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

# Beyond these the transforms cost more than they save.
LARGEST_MAP = 32
FEWEST_INPUTS = 16


class FourierConv(nn.Conv2d):
    """`nn.Conv2d(inputs, outputs, size, padding=size // 2)` for an odd `size`."""

    derived_attributes = ("_frozen",)  # no part of the layer's identity

    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__(inputs, outputs, size, padding=size // 2)
        self._frozen: tuple[tuple[int, ...], Tensor] | None = None

    def forward(self, maps: Tensor) -> Tensor:
        batch, channels, height, width = maps.shape
        if (
            maps.device.type != "cpu"
            or max(height, width) > LARGEST_MAP
            or channels < FEWEST_INPUTS
        ):
            return super().forward(maps.contiguous(memory_format=torch.channels_last))
        down, taps_down, up = _transforms_like(maps, height, self.size)
        across, taps_across, back = _transforms_like(maps, width, self.size)
        rows = len(down)
        terms = (down @ maps.permute(2, 3, 0, 1).reshape(height, -1)).view(rows, width, -1)
        terms = torch.bmm(across.expand(rows, -1, -1), terms).view(-1, batch, channels)
        terms = torch.bmm(terms, self._spectrum(taps_down, taps_across))
        terms = torch.bmm(back.expand(rows, -1, -1), terms.view(rows, len(across), -1))
        result = (up @ terms.view(rows, -1)).view(height, width, batch, self.out_channels)
        if self.bias is not None:
            result = result + self.bias
        return result.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)

    @property
    def size(self) -> int:
        return self.kernel_size[0]

    def _spectrum(self, down: Tensor, across: Tensor) -> Tensor:
        """The weights as (terms, inputs, outputs), kept for as long as they are frozen."""
        constant = not (self.weight.requires_grad or torch.is_inference_mode_enabled())
        state = (self.weight.data_ptr(), self.weight._version, len(down), len(across))
        if constant and self._frozen is not None and self._frozen[0] == state:
            return self._frozen[1]
        taps = self.weight.permute(2, 3, 1, 0).reshape(self.size**2, -1)
        spectrum = (torch.kron(down, across) @ taps).view(-1, self.in_channels, self.out_channels)
        self._frozen = (state, spectrum) if constant else None
        return spectrum


def _transforms_like(maps: Tensor, length: int, size: int) -> list[Tensor]:
    return [torch.as_tensor(matrix, dtype=maps.dtype) for matrix in _transforms(length, size)]


@cache
def _transforms(length: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Matrices with conv1d(x, w) = result @ ((signal @ x) * (taps @ w)).

    A period of `length + size // 2` lets the padding of both ends overlap. Each complex product
    is taken as Gauss's three real ones.
    """
    period = length + size // 2
    signal = []
    taps = []
    result = []
    for frequency in range(period // 2 + 1):
        turn = -2j * np.pi * frequency / period
        wave = np.exp(turn * np.arange(length))
        tap_wave = np.exp(turn * (size // 2 - np.arange(size)))
        if 2 * frequency % period == 0:  # the wave is real
            signal.append(wave.real)
            taps.append(tap_wave.real)
            result.append(wave.real)
        else:
            signal += [wave.real, wave.imag, wave.real + wave.imag]
            taps += [tap_wave.real, tap_wave.imag, tap_wave.real + tap_wave.imag]
            result += [2 * (wave.real - wave.imag), -2 * (wave.real + wave.imag), 2 * wave.imag]
    return np.array(signal), np.array(taps), np.array(result).T.copy() / period
