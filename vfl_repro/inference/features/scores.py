"""How near rebuilt features are to the true ones, in numbers and in a picture."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torchmetrics.functional.image import structural_similarity_index_measure

from vfl_repro.data.types import Client
from vfl_repro.leakage.scores import psnr

CONSTANT = 1e-20  # a column whose squared deviations sum to less has no R²
RESAMPLES = 400
SSIM_WINDOW = 7
SHOWN_ROWS = 16
SHOWN_PIXELS = 112  # a strip is enlarged to about this length


@dataclass(frozen=True)
class Scorer:
    """Holds a client's `true` features. They and the rebuilt ones are flat: (rows, features)."""

    client: Client
    true: Tensor
    shape: tuple[int, ...]
    pixel_range: tuple[float, float] | None

    def overall(self, rebuilt: Tensor) -> dict[str, float]:
        """The columns' mean R², and for images the PSNR and the SSIM."""
        found = {"r2": float(self.by_column(rebuilt)["r2"].mean())}
        if self.pixel_range:
            guessed_images = self._as_images(rebuilt)
            true_images = self._as_images(self.true)
            # The median: a blank strip is rebuilt exactly, and would swamp a mean of decibels.
            found["psnr"] = float(psnr(guessed_images, true_images).median())
            if min(self.shape[1:]) >= 3:
                found["ssim"] = _ssim(guessed_images, true_images)
        return found

    def by_column(self, rebuilt: Tensor) -> pd.DataFrame:
        """R², which a constant column lacks, and for categories the accuracy."""
        names, widths = zip(*self._columns(), strict=True)
        true_columns = self.true.double().split(widths, dim=1)
        guessed_columns = rebuilt.double().split(widths, dim=1)
        rows = []
        for name, true, guess in zip(names, true_columns, guessed_columns, strict=True):
            total = float((true - true.mean(0)).square().sum())
            error = float((guess - true).square().sum())
            r2 = 1 - error / total if total > CONSTANT else np.nan
            accuracy = np.nan
            if name in self.client.categorical:
                accuracy = float((_categories(guess) == _categories(true)).double().mean())
            rows.append((name, r2, accuracy))
        return pd.DataFrame(rows, columns=["column", "r2", "accuracy"])

    def r2_interval(self, rebuilt: Tensor) -> tuple[float, float]:
        """Of the mean R²: 95% of resamplings of the rows lie within it."""
        true = self.true.double()
        errors = self._squares_by_column(rebuilt - true)
        totals = self._squares_by_column(true - true.mean(0))
        varies = totals.sum(0) > CONSTANT
        count = len(true)
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        r2 = 1 - (draws @ errors[:, varies]) / (draws @ totals[:, varies])
        low, high = np.quantile(r2.mean(1), [0.025, 0.975])
        return float(low), float(high)

    def picture(self, rebuilt: list[Tensor]) -> np.ndarray:
        """A block for each of the first rows: the true strip, and beside it each reconstruction."""
        _, height, width = self.shape
        strips = [self._as_images(values[:SHOWN_ROWS]) for values in (self.true, *rebuilt)]
        tiles = torch.stack(strips, dim=1).expand(-1, -1, 3, -1, -1)
        zoom = max(1, SHOWN_PIXELS // max(height, width))
        tiles = tiles.repeat_interleave(zoom, dim=3).repeat_interleave(zoom, dim=4)
        blocks = torch.cat(_framed(tiles, 2).unbind(1), dim=3 if height >= width else 2)
        blocks = _framed(blocks, 8)
        if len(blocks) % 2:
            blocks = torch.cat([blocks, torch.ones_like(blocks[:1])])
        lines = [torch.cat(list(half), dim=2) for half in blocks.chunk(2)]
        pixels = (255 * torch.cat(lines, dim=1)).round().byte()
        return pixels.permute(1, 2, 0).contiguous().numpy()

    def _columns(self) -> list[tuple[str, int]]:
        """Each column's name and number of features. A view or a strip is one column."""
        names = self.client.holds
        count = self.true.shape[1]
        widths = self.client.widths or [1] * len(names)
        if sum(widths) == count:
            return list(zip(names, widths, strict=True))
        return [(self.client.name, count)]

    def _squares_by_column(self, values: Tensor) -> np.ndarray:
        """(rows, columns)."""
        widths = [width for _, width in self._columns()]
        columns = values.square().split(widths, dim=1)
        return torch.stack([column.sum(1) for column in columns], dim=1).numpy()

    def _as_images(self, values: Tensor) -> Tensor:
        """From 0 to 1."""
        assert self.pixel_range is not None
        low, high = self.pixel_range
        return ((values - low) / (high - low)).clamp(0, 1).unflatten(1, self.shape)


def _categories(one_hot: Tensor) -> Tensor:
    """A missing cell, which is all zeros, is a category too."""
    missing = 1 - one_hot.sum(1, keepdim=True)
    return torch.cat([one_hot, missing], dim=1).argmax(1)


def _ssim(rebuilt: Tensor, true: Tensor) -> float:
    # A flat window of odd size that fits the strip, which may be narrower than the usual 11 pixels.
    side = min(true.shape[2:])
    window = min(SSIM_WINDOW, side if side % 2 else side - 1)
    value = structural_similarity_index_measure(
        rebuilt, true, gaussian_kernel=False, kernel_size=window, data_range=1.0
    )
    return float(torch.as_tensor(value))


def _framed(images: Tensor, margin: int) -> Tensor:
    return nn.functional.pad(images, (margin, margin, margin, margin), value=1.0)
