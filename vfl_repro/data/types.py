"""What a dataset hands to the rest of the package."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
from scipy import sparse

Features: TypeAlias = np.ndarray | sparse.csr_matrix


@dataclass(frozen=True)
class Split:
    """`features[m]` is client m's share: float32, (samples, ...), dense or CSR. Labels run from 0.

    A strip of an image is (samples, channels, height, width).
    """

    features: tuple[Features, ...]
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Coding:
    """How a table's column became features: one for each of its `categories`, or else one for its
    number, less `mean` and divided by `spread`."""

    categories: tuple[str, ...] = ()
    mean: float = 0.0
    spread: float = 1.0
    whole: bool = False

    @property
    def width(self) -> int:
        return len(self.categories) or 1

    def cells(self, features: np.ndarray) -> np.ndarray:
        """The cells nearest to (rows, width) features. A missing category is the empty text."""
        if self.categories:
            missing = 1 - features.sum(1, keepdims=True)
            return np.array([*self.categories, ""])[np.hstack([features, missing]).argmax(1)]
        numbers = self.mean + self.spread * features[:, 0].astype(np.float64)
        return numbers.round() + 0.0 if self.whole else numbers


@dataclass(frozen=True)
class Client:
    """How reports speak of a client: a short name, and the columns, views or pixels it holds.

    For a table, `widths` has each column's number of features, and `categorical` the one-hot ones.
    `codings` leads from those features back to the file's cells.
    """

    name: str
    holds: tuple[str, ...] = ()
    widths: tuple[int, ...] = ()
    categorical: tuple[str, ...] = ()
    codings: tuple[Coding, ...] = ()

    def cells(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Each column's cells, from (rows, features). Empty if the client holds no table."""
        parts = np.split(features, np.cumsum([one.width for one in self.codings])[:-1], axis=1)
        columns = zip(self.holds, self.codings, parts, strict=False)
        return {name: coding.cells(part) for name, coding, part in columns}


@dataclass(frozen=True)
class VerticalData:
    """A classification task, scaled and shared among clients.

    `checksum` names the content as read, whatever its file format. `notes` has a sentence for
    each departure from the published dataset: a sample, a stand-in, a dropped column.
    """

    name: str
    train: Split
    validation: Split
    test: Split
    clients: tuple[Client, ...]
    class_names: tuple[str, ...]
    checksum: str
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ImageSet:
    """Whole images: uint8, (samples, channels, height, width). `is_train` is a boolean mask."""

    name: str
    images: np.ndarray
    labels: np.ndarray
    is_train: np.ndarray
    class_names: tuple[str, ...]
    checksum: str
    notes: tuple[str, ...] = ()


@runtime_checkable
class Dataset(Protocol):
    """What the `_target_` of a dataset's YAML file builds. Its constructor reads no file."""

    def load(self) -> VerticalData: ...


@runtime_checkable
class ImageDataset(Protocol):
    """A dataset that the leakage study can use."""

    def load_images(self) -> ImageSet: ...
