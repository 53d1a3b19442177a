"""A dataset as leakage takes it: the private rows, and what the server knows of others."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from vfl_repro.data.types import Client, Coding, Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.leakage.layouts import Shape, Shares
from vfl_repro.leakage.sample import MAX_TEST_IMAGES, Labelled
from vfl_repro.leakage.server import Knowledge
from vfl_repro.support.randomness import numpy_stream

MAX_FEATURES = 50_000
MAX_ROWS = 4096  # that are private
# The server's side knowledge comes from at most so many cells and rows.
KNOWN_VALUES = 4_000_000
KNOWN_ROWS = 4000
FEWEST_KNOWN = 16  # with fewer other rows, it comes from the private ones too


@dataclass(frozen=True)
class ScoredColumn:
    """A column of a table, as it is in the file.

    Args:
        party: The client that holds it.
        name: Its header.
        features: Its places in a row of the model's features. A category has several.
        coding: How its cells became those features.
        spread: Its standard deviation among the training rows.
    """

    party: str
    name: str
    features: slice
    coding: Coding
    spread: float


class Population:
    """The first `count` of the shuffled training rows are private.

    Clients' strips of an image are joined into a picture. Anything else is a table's row. Either
    is scaled to [0, 1], and `layout` turns it back into each client's features.
    """

    def __init__(self, data: VerticalData, count: int, seed: int, groups: int = 1) -> None:
        _require_fit(data, count)
        self.data = data
        self.count = count
        self.seed = seed
        self.order = numpy_stream(seed, "images").permutation(len(data.train))
        self.private_rows = self.order[:count]
        shapes = [share.shape[1:] for share in data.train.features]
        picture = _picture(shapes)
        self.is_table = picture is None
        row = (1, 1, sum(map(math.prod, shapes)))
        self.shape, self.axis = picture or (row, 3)
        self.columns = self._columns() if self.is_table else []
        low, high = self._limits()
        span = torch.where(high > low, high - low, 1)
        self.layout = Shares(shapes, self.axis, low=low, span=span, groups=groups)

    @property
    def categories(self) -> tuple[slice, ...]:
        """The features of each one-hot column."""
        return tuple(column.features for column in self.columns if column.coding.categories)

    def training(self, count: int) -> Labelled:
        """Up to `count` training rows. The private ones come first."""
        return self._labelled(self.data.train, self.order[:count])

    def test(self) -> Labelled | None:
        rows = numpy_stream(0, "test").permutation(len(self.data.test))[:MAX_TEST_IMAGES]
        return self._labelled(self.data.test, rows) if len(rows) else None

    def features(self, samples: Tensor) -> np.ndarray:
        """Samples in [0, 1] as rows of the model's features."""
        return (self.layout.low + self.layout.span * samples.cpu()).flatten(1).numpy()

    def knowledge(self) -> tuple[Knowledge, str]:
        """From rows that are not private, and the sentence that says so."""
        most = min(KNOWN_ROWS, KNOWN_VALUES // math.prod(self.shape))
        rows = self.order[self.count :][:most]
        source = "other training rows"
        if len(rows) < FEWEST_KNOWN:
            rows = self.order
            source = "training rows, the private ones among them"
        samples, _ = self._labelled(self.data.train, rows)
        known = samples.flatten(1).float().numpy()
        generator = numpy_stream(self.seed, "marginals")
        shuffled = generator.permuted(known, axis=0)
        for one_hot in self.categories:
            shuffled[:, one_hot] = generator.permutation(known[:, one_hot])
        what = "column's type and range" if self.is_table else "pixel's range"
        sentence = (
            f"Side knowledge: the server knows each {what}, and its distribution in {len(rows):,} "
            f"{source}, but not how they go together. The baseline uses the same."
        )
        return Knowledge(torch.from_numpy(shuffled), self.categories, self.is_table), sentence

    def _limits(self) -> tuple[Tensor, Tensor]:
        """The least and greatest training value of each feature, or of a picture's channels."""
        shares = self.data.train.features
        if self.is_table:
            low = self._joined([np.min(share, axis=0, keepdims=True) for share in shares])
            high = self._joined([np.max(share, axis=0, keepdims=True) for share in shares])
            for one_hot in self.categories:
                low[..., one_hot] = 0
                high[..., one_hot] = 1
        else:
            pixels = (0, 2, 3)
            low = np.min([np.min(share, pixels, keepdims=True) for share in shares], axis=0)
            high = np.max([np.max(share, pixels, keepdims=True) for share in shares], axis=0)
        return torch.from_numpy(low.astype(np.float64)), torch.from_numpy(high.astype(np.float64))

    def _joined(self, shares: list[np.ndarray]) -> np.ndarray:
        if self.is_table:
            shares = [share.reshape(len(share), 1, 1, -1) for share in shares]
        return np.concatenate(shares, self.axis, dtype=np.float64)

    def _labelled(self, split: Split, rows: np.ndarray) -> Labelled:
        features = torch.from_numpy(self._joined([share[rows] for share in split.features]))
        labels = torch.from_numpy(split.labels[rows]).long()
        return (features - self.layout.low) / self.layout.span, labels

    def _columns(self) -> list[ScoredColumn]:
        columns = []
        start = 0
        for client, share in zip(self.data.clients, self.data.train.features, strict=True):
            flat = share.reshape(len(share), -1)
            clients_start = start
            for name, coding in _codings(client, flat.shape[1]):
                values = flat[:, start - clients_start]
                column = ScoredColumn(
                    party=client.name,
                    name=name,
                    features=slice(start, start + coding.width),
                    coding=coding,
                    spread=float(values.std(dtype=np.float64)) * coding.spread,
                )
                columns.append(column)
                start += coding.width
        return columns


def _codings(client: Client, width: int) -> list[tuple[str, Coding]]:
    if client.codings:
        return list(zip(client.holds, client.codings, strict=True))
    if len(client.holds) == width:
        return [(name, Coding()) for name in client.holds]
    return [(f"feature {number}", Coding()) for number in range(1, width + 1)]


def _require_fit(data: VerticalData, count: int) -> None:
    if any(map(sparse.issparse, data.train.features)):
        raise UserError(
            f"Gradient leakage does not take sparse features, as in {data.name}: nearly all cells "
            "are zero, so the share of right cells would say nothing. Use a dense table or images."
        )
    size = sum(math.prod(share.shape[1:]) for share in data.train.features)
    if size > MAX_FEATURES:
        raise UserError(
            f"A sample has {size:,} features, past the limit of {MAX_FEATURES:,} for gradient "
            "leakage with this model. Use smaller images or fewer columns."
        )
    if count > min(len(data.train), MAX_ROWS):
        raise UserError(
            f"images={count}, but {data.name} has only {len(data.train):,} training samples, and "
            f"the limit is {MAX_ROWS:,}. Use fewer."
        )
    if len(np.unique(data.train.labels)) < 2:
        raise UserError("The training rows are all of one class. Use data with two or more.")


def _picture(shapes: list[tuple[int, ...]]) -> tuple[Shape, int] | None:
    """The squarest picture that grey or colour strips make, and the axis along which they lie."""
    if any(len(shape) != 3 for shape in shapes):
        return None
    channels, heights, widths = zip(*shapes, strict=True)
    if set(channels) not in ({1}, {3}):
        return None
    ways = []
    if len(set(widths)) == 1:
        ways.append(((channels[0], sum(heights), widths[0]), 2))
    if len(set(heights)) == 1:
        ways.append(((channels[0], heights[0], sum(widths)), 3))
    return min(ways, key=lambda way: max(way[0][1:]), default=None)
