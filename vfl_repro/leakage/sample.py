"""Which of a dataset's images are private, which train the model and which test it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vfl_repro.data.types import ImageSet
from vfl_repro.errors import UserError
from vfl_repro.support.randomness import numpy_stream

MAX_TEST_IMAGES = 2000

Labelled = tuple[Tensor, Tensor]  # samples and their labels


@dataclass(frozen=True)
class Sample:
    """A dataset's images as a leakage run uses them. Each part is (images, labels).

    Args:
        private: Those to recover. They are the start of `train`.
        train: All the training images, shuffled.
        test: Up to 2,000 test images, or None if the dataset has none.
        indices: The private images' rows in the dataset.
    """

    private: Labelled
    train: Labelled
    test: Labelled | None
    indices: np.ndarray


def draw_sample(data: ImageSet, count: int, seed: int) -> Sample:
    """Choose the private images among a dataset's training images.

    Args:
        data: What a dataset's `load_images` returns.
        count: How many are private.
        seed: Draws them. The test images are the same for every seed.
    """
    train = numpy_stream(seed, "images").permutation(np.flatnonzero(data.is_train))
    if count > len(train):
        raise UserError(
            f"images={count}, but {data.name} has only {len(train):,} training images. Use fewer."
        )
    test = numpy_stream(0, "test").permutation(np.flatnonzero(~data.is_train))[:MAX_TEST_IMAGES]

    def rows(chosen: np.ndarray) -> Labelled:
        return torch.from_numpy(data.images[chosen]), torch.from_numpy(data.labels[chosen]).long()

    return Sample(
        private=rows(train[:count]),
        train=rows(train),
        test=rows(test) if len(test) else None,
        indices=train[:count],
    )


def as_bytes(images: Tensor) -> Tensor:
    """Images as uint8, from whole numbers up to 255 or from floats in [0, 1]."""
    if images.dtype == torch.uint8:
        return images
    values = images.detach().double()
    low = float(values.min())
    high = float(values.max())
    if low >= 0 and high <= 1 and (images.is_floating_point() or images.dtype == torch.bool):
        return (values * 255).round().to(torch.uint8)
    if low >= 0 and high <= 255 and values.equal(values.round()):
        return values.to(torch.uint8)
    raise UserError(
        f"The images' values run from {low:g} to {high:g}. Give uint8 images, or floats in [0, 1]: "
        "undo any normalisation first."
    )
