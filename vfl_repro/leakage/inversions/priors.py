"""Penalties that natural images keep low. Each takes (images, channels, height, width)."""

from torch import Tensor


def total_variation(images: Tensor) -> Tensor:
    """Per image, the sum of absolute differences between neighbouring pixels."""
    return images.diff(dim=2).abs().sum((1, 2, 3)) + images.diff(dim=3).abs().sum((1, 2, 3))


def colour_variation(images: Tensor) -> Tensor:
    """The total variation of colour alone, which changes far more slowly than brightness."""
    return total_variation(images - images.mean(1, keepdim=True))
