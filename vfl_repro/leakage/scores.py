"""How near recovered images are to the private ones. Images are (N, channels, height, width)."""

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchmetrics.functional.image import structural_similarity_index_measure

from vfl_repro.leakage.inversion import Recovery, require_finite
from vfl_repro.leakage.sample import as_bytes

MAX_PSNR = 100.0
SHOWN = 12  # images in a picture
SHOWN_SIDE = 64  # pixels to which smaller images are enlarged there
SSIM_BATCH = 64
SSIM_SMALLEST = 6  # its 11×11 window is padded by reflection


def psnr(recovered: Tensor, true: Tensor) -> Tensor:
    """Per image, with a peak of 1."""
    return _decibels((recovered - true).square().mean((1, 2, 3)))


def paper_psnr(recovered: Tensor, true: Tensor) -> Tensor:
    """CAFE's form: the mean over channels, each with its true maximum as the peak."""
    peak = true.amax((2, 3)).clamp(min=1 / 255)
    return _decibels((recovered - true).square().mean((2, 3)) / peak**2).mean(1)


def _decibels(error: Tensor) -> Tensor:
    return (-10 * error.double().log10()).clamp(max=MAX_PSNR)


def pairing(recovery: Recovery, true: Tensor) -> Tensor:
    """For each true image, the row of the recovery that stands for it."""
    require_finite(recovery.images, "Its images cannot be scored.")
    if recovery.ordered:
        return torch.arange(len(true))
    distances = torch.cdist(true.flatten(1), recovery.images.cpu().flatten(1))
    # The sum of these logarithms is lowest where the mean PSNR is highest.
    _, order = linear_sum_assignment(distances.clamp(min=1e-3).log().numpy())
    return torch.from_numpy(order)


def score_images(recovery: Recovery, images: Tensor, labels: Tensor) -> tuple[pd.DataFrame, Tensor]:
    """A table of scores with a row for each image, and the recoveries in that order, as uint8.

    Args:
        recovery: What an inversion returned.
        images: The true ones, as uint8 or as floats in [0, 1].
        labels: Their class numbers.
    """
    images = as_bytes(images).cpu()
    labels = labels.cpu()
    true = images / 255
    order = pairing(recovery, true)
    recovered = recovery.images.cpu()[order].clamp(0, 1)
    rounded = (recovered * 255).round().to(torch.uint8)
    columns = {
        "image": torch.arange(len(true)),
        "psnr": psnr(recovered, true),
        "psnr_paper": paper_psnr(recovered, true),
        "exact": (rounded == images).flatten(1).all(1),
        "label": labels,
    }
    if min(true.shape[2:]) >= SSIM_SMALLEST:
        batches = map(_ssim, recovered.split(SSIM_BATCH), true.split(SSIM_BATCH))
        columns["ssim"] = torch.cat(list(batches))
    if recovery.labels is not None:
        columns["recovered_label"] = recovery.labels.cpu()[order]
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()}), rounded


def _ssim(recovered: Tensor, true: Tensor) -> Tensor:
    values = structural_similarity_index_measure(recovered, true, data_range=1.0, reduction="none")
    return torch.as_tensor(values).reshape(-1)


def summarise(scores: pd.DataFrame) -> dict[str, float]:
    """A run's metrics: the mean scores, and the worst PSNR.

    Args:
        scores: The table that `score_images` returns.
    """
    metrics = {
        "psnr": scores["psnr"].mean(),
        "psnr_min": scores["psnr"].min(),
        "psnr_paper": scores["psnr_paper"].mean(),
        "exact_share": scores["exact"].mean(),
    }
    if "ssim" in scores:
        metrics["ssim"] = scores["ssim"].mean()
    if "recovered_label" in scores:
        metrics["label_accuracy"] = (scores["recovered_label"] == scores["label"]).mean()
    return {name: float(value) for name, value in metrics.items()}


def pictures(images: Tensor, recovered: Tensor, scores: pd.DataFrame) -> dict[str, np.ndarray]:
    """The first and the worst images above their recoveries."""
    worst = scores.nsmallest(SHOWN, "psnr").index.tolist()
    shown = {"first": list(range(min(SHOWN, len(images)))), "worst": worst}
    true = as_bytes(images)
    return {name: side_by_side(true[rows], recovered[rows]) for name, rows in shown.items()}


def side_by_side(true: Tensor, recovered: Tensor) -> np.ndarray:
    """A uint8 picture with the true images above their recoveries, enlarged without smoothing."""
    tiles = torch.stack([true, recovered]).expand(-1, -1, 3, -1, -1)
    zoom = max(1, SHOWN_SIDE // max(true.shape[2:]))
    tiles = tiles.repeat_interleave(zoom, dim=3).repeat_interleave(zoom, dim=4)
    tiles = torch.nn.functional.pad(tiles, (1, 1, 1, 1), value=255)
    grid = tiles.permute(0, 3, 1, 4, 2)  # (true or recovered, height, image, width, colour)
    return grid.flatten(2, 3).flatten(0, 1).contiguous().numpy()
