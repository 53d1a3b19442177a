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
class Client:
    """How reports speak of a client: a short name, and the columns, views or pixels it holds.

    For a table, `widths` has each column's number of features, and `categorical` the one-hot ones.
    """

    name: str
    holds: tuple[str, ...] = ()
    widths: tuple[int, ...] = ()
    categorical: tuple[str, ...] = ()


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
