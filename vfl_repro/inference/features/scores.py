"""How near rebuilt features are to the true ones. Both are flat: (rows, features)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torchmetrics.functional.image import structural_similarity_index_measure

from vfl_repro.data.types import Client
from vfl_repro.leakage.scores import psnr

SSIM_WINDOW = 7
RESAMPLES = 400


@dataclass(frozen=True)
class Scorer:
    client: Client
    true: Tensor
    shape: tuple[int, ...]
    pixel_range: tuple[float, float] | None

    def _columns(self) -> list[tuple[str, int]]:
        """Each column's name and number of features. A view or a strip is one column."""
        holds, count = self.client.holds, self.true.shape[1]
        widths = self.client.widths or [1] * len(holds)
        if sum(widths) == count:
            return list(zip(holds, widths, strict=True))
        return [(self.client.name, count)]

    def by_column(self, rebuilt: Tensor) -> pd.DataFrame:
        """R², which a constant column lacks, and for categories the accuracy."""
        names, widths = zip(*self._columns(), strict=True)
        parts = (values.double().split(widths, dim=1) for values in (self.true, rebuilt))
        rows = []
        for name, true, guess in zip(names, *parts, strict=True):
            total = float((true - true.mean(0)).square().sum())
            r2 = 1 - float((guess - true).square().sum()) / total if total > 1e-20 else np.nan
            one_hot = name in self.client.categorical
            rows.append((name, r2, _accuracy(guess, true) if one_hot else np.nan))
        return pd.DataFrame(rows, columns=["column", "r2", "accuracy"])

    def r2_interval(self, rebuilt: Tensor) -> tuple[float, float]:
        """Of the mean R²: 95% of resamplings of the rows lie within it."""
        widths = [width for _, width in self._columns()]
        true = self.true.double()
        errors, totals = (
            torch.stack([part.sum(1) for part in values.square().split(widths, dim=1)], 1).numpy()
            for values in (rebuilt - true, true - true.mean(0))
        )
        varies, count = totals.sum(0) > 1e-20, len(true)
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        r2 = 1 - (draws @ errors[:, varies]) / (draws @ totals[:, varies])
        low, high = np.quantile(r2.mean(1), [0.025, 0.975])
        return float(low), float(high)

    def overall(self, rebuilt: Tensor) -> dict[str, float]:
        found = {"r2": float(self.by_column(rebuilt)["r2"].mean())}
        if self.pixel_range:
            images = self.as_images(rebuilt), self.as_images(self.true)
            # The median: a blank strip is rebuilt exactly, and would swamp a mean of decibels.
            found["psnr"] = float(psnr(*images).median())
            if (side := min(self.shape[1:])) >= 3:
                window = min(SSIM_WINDOW, side - 1 + side % 2)
                found["ssim"] = _ssim(*images, window)
        return found

    def as_images(self, values: Tensor) -> Tensor:
        """From 0 to 1."""
        assert self.pixel_range is not None
        low, high = self.pixel_range
        return ((values - low) / (high - low)).clamp(0, 1).unflatten(1, self.shape)


def _accuracy(guess: Tensor, true: Tensor) -> float:
    """A missing cell, which is all zeros, is a category too."""
    guessed, real = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1).argmax(1) for x in (guess, true))
    return float((guessed == real).double().mean())


def _ssim(rebuilt: Tensor, true: Tensor, window: int) -> float:
    # A flat window that fits the strip, which may be narrower than the usual 11 pixels.
    value = structural_similarity_index_measure(
        rebuilt, true, gaussian_kernel=False, kernel_size=window, data_range=1.0
    )
    return float(torch.as_tensor(value))
