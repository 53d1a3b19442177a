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
MAX_ROWS = 4096
KNOWN_VALUES = 4_000_000
KNOWN_ROWS = 4000
FEWEST_KNOWN = 16


@dataclass(frozen=True)
class Column:
    """`features` are its places in a row. It is `spread` wide among the training rows."""

    party: str
    name: str
    features: slice
    coding: Coding
    spread: float


class Population:
    """The first `count` of the shuffled training rows are private.

    Clients' strips of an image are joined into a picture. Anything else is a table's row.
    """

    def __init__(self, data: VerticalData, count: int, seed: int, groups: int = 1) -> None:
        shares = data.train.features
        _require_fit(data, count)
        self.data = data
        self.count = count
        self.seed = seed
        self.order = numpy_stream(seed, "images").permutation(len(data.train))
        shapes = [share.shape[1:] for share in shares]
        picture = _picture(shapes)
        self.is_table = picture is None
        self.shape, self.axis = picture or ((1, 1, sum(map(math.prod, shapes))), 3)
        if self.is_table:
            ends = [self._joined([end(x, 0)[None] for x in shares]) for end in (np.min, np.max)]
        else:
            ends = [
                end([end(x, (0, 2, 3)) for x in shares], 0).astype(np.float64).reshape(1, -1, 1, 1)
                for end in (np.min, np.max)
            ]
        self.columns = self._columns() if self.is_table else []
        for run in self.categories:
            ends[0][..., run] = 0
            ends[1][..., run] = 1
        low = torch.from_numpy(ends[0])
        span = torch.from_numpy(ends[1] - ends[0])
        self.layout = Shares(shapes, self.axis, low, torch.where(span > 0, span, 1), groups)

    @property
    def categories(self) -> tuple[slice, ...]:
        return tuple(column.features for column in self.columns if column.coding.categories)

    def training(self, count: int) -> Labelled:
        """The private rows come first."""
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
        known = self._labelled(self.data.train, rows)[0].flatten(1).float().numpy()
        generator = numpy_stream(self.seed, "marginals")
        shuffled = generator.permuted(known, axis=0)
        for run in self.categories:
            shuffled[:, run] = generator.permutation(known[:, run])
        what = "column's type and range" if self.is_table else "pixel's range"
        sentence = (
            f"Side knowledge: the server knows each {what}, and its distribution in {len(rows):,} "
            f"{source}, but not how they go together. The baseline uses the same."
        )
        return Knowledge(torch.from_numpy(shuffled), self.categories, self.is_table), sentence

    def _joined(self, shares: list[np.ndarray]) -> np.ndarray:
        if self.is_table:
            shares = [share.reshape(len(share), 1, 1, -1) for share in shares]
        return np.concatenate(shares, self.axis, dtype=np.float64)

    def _labelled(self, split: Split, rows: np.ndarray) -> Labelled:
        features = torch.from_numpy(self._joined([share[rows] for share in split.features]))
        labels = torch.from_numpy(split.labels[rows]).long()
        return (features - self.layout.low) / self.layout.span, labels

    def _columns(self) -> list[Column]:
        columns = []
        start = 0
        for client, share in zip(self.data.clients, self.data.train.features, strict=True):
            flat = share.reshape(len(share), -1)
            first = start
            for name, coding in _codings(client, flat.shape[1]):
                spread = float(flat[:, start - first].std(dtype=np.float64)) * coding.spread
                run = slice(start, start := start + coding.width)
                columns.append(Column(client.name, name, run, coding, spread))
        return columns


def _codings(client: Client, width: int) -> list[tuple[str, Coding]]:
    if client.codings:
        return list(zip(client.holds, client.codings, strict=True))
    numbered = [f"feature {number}" for number in range(1, width + 1)]
    return [(name, Coding()) for name in (client.holds if len(client.holds) == width else numbered)]


def _require_fit(data: VerticalData, count: int) -> None:
    if any(map(sparse.issparse, data.train.features)):
        raise UserError(
            f"Gradient leakage does not take sparse features, as in {data.name}: nearly all cells "
            "are zero, so the share of right cells would say nothing. Use a dense table or images."
        )
    if (size := sum(math.prod(share.shape[1:]) for share in data.train.features)) > MAX_FEATURES:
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
    if any(len(shape) != 3 for shape in shapes) or {one[0] for one in shapes} not in ({1}, {3}):
        return None
    channels, heights, widths = zip(*shapes, strict=True)
    ways = []
    if len(set(widths)) == 1:
        ways.append(((channels[0], sum(heights), widths[0]), 2))
    if len(set(heights)) == 1:
        ways.append(((channels[0], heights[0], sum(widths)), 3))
    return min(ways, key=lambda way: max(way[0][1:]), default=None)
