"""What a dataset hands to the rest of the package."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

import numpy as np
from scipy import sparse

if TYPE_CHECKING:
    from vfl_repro.data.splits import SplitRows
    from vfl_repro.data.tables.schema import Drift, Schema

Features: TypeAlias = np.ndarray | sparse.csr_matrix


@dataclass(frozen=True)
class Split:
    """The training, validation or test samples.

    Args:
        features: Each client's share: float32, (samples, ...), dense or CSR. A strip of an image
            is (samples, channels, height, width).
        labels: Each sample's class, numbered from 0.
    """

    features: tuple[Features, ...]
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Coding:
    """How a table's column became features.

    Args:
        categories: The values that have a 0/1 feature each. Empty for a column of numbers.
        mean: What was taken from each number.
        spread: What the number was then divided by.
        whole: Whether the column holds only whole numbers.
        codes: Where the numbers are the codes of categories, the name of each.
    """

    categories: tuple[str, ...] = ()
    mean: float = 0.0
    spread: float = 1.0
    whole: bool = False
    codes: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.categories) or 1

    def cells(self, features: np.ndarray) -> np.ndarray:
        """The cells nearest to (rows, width) features. A missing category is the empty text."""
        if self.categories:
            missing = 1 - features.sum(1, keepdims=True)
            nearest = np.hstack([features, missing]).argmax(1)
            return np.array([*self.categories, ""])[nearest]
        if self.codes:
            is_known = (features[:, 0] >= 0) & (features[:, 0] < len(self.codes))
            return np.array([*self.codes, ""])[np.where(is_known, features[:, 0], -1).astype(int)]
        numbers = self.mean + self.spread * features[:, 0].astype(np.float64)
        return numbers.round() + 0.0 if self.whole else numbers  # adding 0 turns -0 into 0


@dataclass(frozen=True)
class Client:
    """A client as reports speak of it.

    Args:
        name: A short name.
        holds: The columns, views or pixels that it holds.
        widths: For a table, each column's number of features.
        categorical: The columns of categories.
        codings: For each column, the way from its features back to the file's cells.
    """

    name: str
    holds: tuple[str, ...] = ()
    widths: tuple[int, ...] = ()
    categorical: tuple[str, ...] = ()
    codings: tuple[Coding, ...] = ()

    def cells(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Each column's cells, from (rows, features). Empty if the client holds no table."""
        ends = np.cumsum([coding.width for coding in self.codings])
        parts = np.split(features, ends[:-1], axis=1)
        columns = zip(self.holds, self.codings, parts, strict=False)
        return {name: coding.cells(part) for name, coding, part in columns}


@dataclass(frozen=True)
class Cells:
    """A table as it was read, before it was scaled and its missing cells were filled in.

    Args:
        values: By party and column: numbers, or places among its categories. NaN is missing.
        categories: By party, those of each column that has any.
        labels: Each row's class.
        rows: Those of each split.
    """

    values: Mapping[str, Mapping[str, np.ndarray]]
    categories: Mapping[str, Mapping[str, tuple[str, ...]]]
    labels: np.ndarray
    rows: "SplitRows"


@dataclass(frozen=True)
class VerticalData:
    """A classification task, scaled and shared among clients.

    Args:
        name: The dataset's name in reports.
        train: The training samples.
        validation: The samples that choose among epochs.
        test: The samples that are scored and attacked.
        clients: The clients, in the order of their shares.
        class_names: A name for each class.
        checksum: Names the content as read, whatever its file format.
        notes: A sentence for each departure from the published dataset: a sample, a stand-in, a
            dropped column.
        label_holder: The name of the client whose file holds the label, if one does.
        largest_group: The most rows that belong together, as one person's rows or as copies do.
        schema: How a table's columns became these features. None for other data.
        drift: What is unlike the training rows of a schema that was fitted on another file.
        cells: A table's own, if the model reads those and not these features.
        dropped: The parties that the dataset has, and that the model does without.
    """

    name: str
    train: Split
    validation: Split
    test: Split
    clients: tuple[Client, ...]
    class_names: tuple[str, ...]
    checksum: str
    notes: tuple[str, ...] = ()
    label_holder: str | None = None
    largest_group: int = 1
    schema: "Schema | None" = None
    drift: "tuple[Drift, ...]" = ()
    cells: Cells | None = None
    dropped: tuple[str, ...] = ()


@dataclass(frozen=True)
class ImageSet:
    """Whole images, as the leakage study takes them.

    Args:
        name: The dataset's name in reports.
        images: uint8, (samples, channels, height, width).
        labels: Each image's class, numbered from 0.
        is_train: True for each training image.
        class_names: A name for each class.
        checksum: Names the content as read, whatever its file format.
        notes: A sentence for each departure from the published dataset.
        largest_group: The most images that belong together, as copies do.
    """

    name: str
    images: np.ndarray
    labels: np.ndarray
    is_train: np.ndarray
    class_names: tuple[str, ...]
    checksum: str
    notes: tuple[str, ...] = ()
    largest_group: int = 1


@runtime_checkable
class Dataset(Protocol):
    """What the `_target_` of a dataset's YAML file builds. Its constructor reads no file."""

    def load(self) -> VerticalData: ...


@runtime_checkable
class ImageDataset(Protocol):
    """A dataset that the leakage study can use."""

    def load_images(self) -> ImageSet: ...
