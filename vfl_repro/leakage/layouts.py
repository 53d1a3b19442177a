"""How workers share the images, and which indices make up each round's batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vfl_repro.errors import UserError
from vfl_repro.leakage.settings import HorizontalSettings, LayoutSettings, VerticalSettings

Shape = tuple[int, int, int]


class Layout(LayoutSettings, ABC):
    """A federation's shape. A *part* is what one bottom model sees of an image.

    Args:
        workers: How many share the images.
    """

    peak = 255  # what the workers store for a value of 1

    @property
    @abstractmethod
    def grid(self) -> tuple[int, int]:
        """The rows and columns of parts in an image."""

    @property
    @abstractmethod
    def groups(self) -> int:
        """Every batch takes equally many indices from each of this many runs of indices."""

    @property
    def parts(self) -> int:
        return math.prod(self.grid)

    def part_shape(self, shape: Shape) -> Shape:
        channels, height, width = shape
        rows, columns = self.grid
        if height % rows or width % columns:
            raise UserError(
                f"{self.workers} workers cannot share images of {height}×{width} pixels, because "
                f"each holds one tile of a {rows}×{columns} grid. Resize or crop the images, "
                "change federation.workers, or use federation=horizontal."
            )
        return channels, height // rows, width // columns

    def split(self, images: Tensor) -> list[Tensor]:
        """What each bottom takes, from images in [0, 1]."""
        return self.cut(images)

    def cut(self, images: Tensor) -> list[Tensor]:
        rows, columns = self.grid
        return [tile for band in images.chunk(rows, dim=2) for tile in band.chunk(columns, dim=3)]

    def join(self, parts: Tensor) -> Tensor:
        """(parts, images, channels, height, width) to whole images."""
        bands = [torch.cat(list(band), dim=3) for band in parts.chunk(self.grid[0])]
        return torch.cat(bands, dim=2)

    def check(self, images: int, batch_size: int) -> None:
        if batch_size > images:
            raise UserError(
                f"batch_size={batch_size} is larger than images={images}. "
                "Lower batch_size, or use more images."
            )
        for name, count in (("images", images), ("batch_size", batch_size)):
            if count % self.groups:
                raise UserError(
                    f"{self.workers} workers cannot share {name}={count} equally. "
                    f"Use a multiple of {self.workers}, or change federation.workers."
                )

    def epoch(self, images: int, batch_size: int, generator: np.random.Generator) -> Tensor:
        """Batches that cover every index, (rounds, batch_size). The last is filled up at random."""
        own = images // self.groups
        share = batch_size // self.groups
        columns = []
        for group in range(self.groups):
            order = generator.permutation(own)
            in_full_batches = order[: own - own % share]
            filler = generator.choice(in_full_batches, -own % share, replace=False)
            columns.append(np.concatenate([order, filler]).reshape(-1, share) + group * own)
        return torch.from_numpy(np.hstack(columns))


class Vertical(VerticalSettings, Layout):
    """Each worker holds one tile of every image, in the squarest grid: quadrants for four.

    Args:
        workers: The number of tiles, each with a bottom model of its own.
    """

    @property
    def grid(self) -> tuple[int, int]:
        candidates = range(1, math.isqrt(self.workers) + 1)
        rows = max(rows for rows in candidates if self.workers % rows == 0)
        return rows, self.workers // rows

    @property
    def groups(self) -> int:
        return 1


class Horizontal(HorizontalSettings, Layout):
    """Each worker holds its own whole images. The server sees the mean of their gradients.

    Args:
        workers: How many share the images, and every batch, equally.
    """

    @property
    def grid(self) -> tuple[int, int]:
        return 1, 1

    @property
    def groups(self) -> int:
        return self.workers


class Shares(Layout):
    """Clients' features of any sizes, which lie side by side along `axis` of a sample.

    A table's row is a sample of shape (1, 1, features). A value of 0 stands for the feature `low`,
    and 1 for `low + span`. With one client, `groups` workers may share the samples horizontally.
    """

    peak = 1

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], axis: int, low: Tensor, span: Tensor, groups: int
    ) -> None:
        self.shapes = list(shapes)
        self.axis = axis
        self.low = low
        self.span = span
        self.workers = groups

    @property
    def grid(self) -> tuple[int, int]:
        return (len(self.shapes), 1) if self.axis == 2 else (1, len(self.shapes))

    @property
    def groups(self) -> int:
        return self.workers

    def part_shape(self, shape: Shape) -> Shape:
        """No part is larger than this."""
        return shape

    def split(self, images: Tensor) -> list[Tensor]:
        features = (self.low.to(images) + self.span.to(images) * images).float()
        return self.cut(features)

    def cut(self, images: Tensor) -> list[Tensor]:
        across = math.prod(images.shape[1:]) // images.shape[self.axis]
        lengths = [math.prod(shape) // across for shape in self.shapes]
        parts = images.split(lengths, self.axis)
        pairs = zip(parts, self.shapes, strict=True)
        return [part.reshape(len(images), *shape) for part, shape in pairs]
