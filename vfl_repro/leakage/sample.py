"""Which of a dataset's images are private, which train the model and which test it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vfl_repro.data.types import ImageSet
from vfl_repro.errors import UserError
from vfl_repro.support.randomness import numpy_stream

MAX_TEST_IMAGES = 2000
Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Sample:
    """`private` is the start of `train`, and `indices` its rows in the dataset."""

    private: Labelled
    train: Labelled
    test: Labelled | None
    indices: np.ndarray


def draw_sample(data: ImageSet, count: int, seed: int) -> Sample:
    train = numpy_stream(seed, "images").permutation(np.flatnonzero(data.is_train))
    if count > len(train):
        raise UserError(
            f"images={count}, but {data.name} has only {len(train):,} training images. Use fewer."
        )
    test = numpy_stream(0, "test").permutation(np.flatnonzero(~data.is_train))[:MAX_TEST_IMAGES]

    def rows(chosen: np.ndarray) -> Labelled:
        return torch.from_numpy(data.images[chosen]), torch.from_numpy(data.labels[chosen]).long()

    return Sample(
        rows(train[:count]), rows(train), rows(test) if len(test) else None, train[:count]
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
