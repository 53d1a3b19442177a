"""The prior on images: few of a small block's cosine coefficients are large, fewest in colour."""

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor

from vfl_repro.federation.layouts import Shape

BLOCK = 4


class Denoiser:
    """Shrinks the coefficients of overlapping blocks, each by its own Wiener factor."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.mix = torch.from_numpy(_cosines(shape[0])).float().to(device)
        self.blocks = [min(BLOCK, size) for size in shape[1:]]
        (self.down, self.up), (self.across, self.back) = (
            [torch.from_numpy(one).float().to(device) for one in _transforms(size, block)]
            for size, block in zip(shape[1:], self.blocks, strict=True)
        )

    def __call__(self, parts: Tensor, threshold: Tensor, colour: Tensor) -> Tensor:
        """Removes detail below each part's `threshold`, and in colour below `colour` times that."""
        unit = torch.outer(threshold * colour, threshold.new_ones(parts.shape[1]))
        unit[:, 0] = threshold
        unit = unit.clamp(min=1e-9)[..., None]
        mixed = (self.mix @ parts.flatten(2) / unit).view(parts.shape)
        terms = self.down @ mixed @ self.across.T
        # What is removed, rather than what is kept, so that a faint prior adds no rounding.
        terms /= torch.addcmul(terms.new_ones(()), terms, terms)
        terms[..., :: self.blocks[0], :: self.blocks[1]] = 0  # each block keeps its mean
        removed = (self.up @ (terms @ self.back.T)).flatten(2)
        return parts - (self.mix.T @ (removed * unit)).view(parts.shape)


def _cosines(size: int) -> np.ndarray:
    return dct(np.eye(size), norm="ortho", axis=0)


def _transforms(size: int, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis: from pixels to every block's coefficients, and back."""
    padded = np.pad(np.eye(size), ((block // 2, block // 2), (0, 0)), mode="symmetric")
    starts = range(len(padded) - block + 1)
    forward = np.vstack([_cosines(block) @ padded[start : start + block] for start in starts])
    return forward, np.linalg.pinv(forward)
