"""What every image dataset does once it has its pixels.

The 1,797 handwritten digits of 8×8 pixels that ship with scikit-learn.

FashionMNIST (Xiao, Rasul and Vollgraf 2017).

CIFAR-10 and CIFAR-100 (Krizhevsky 2009).

Datasets of image files: the user's own, and Linnaeus 5 (Chaladze and Kalatozishvili 2017).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from vfl_repro.data.datasets.base import OwnTask, PublishedTask, Task
from vfl_repro.data.downloads import Remote, fetch
from vfl_repro.data.readers.images import Batches, Pictures, read_batches, read_idx, read_npz
from vfl_repro.data.shares import LAYOUTS, cut_images, image_shares, run_client
from vfl_repro.data.splits import TRAIN_SHARE, VALIDATION_SHARE, split_rows
from vfl_repro.data.types import ImageSet, Split, VerticalData
from vfl_repro.errors import UserError, require_choice, require_int
from vfl_repro.records.notes import STAND_IN, Note
from vfl_repro.support.cache import digest


@dataclass(kw_only=True)
class ImageTask(Task, ABC):
    clients: int = 8
    layout: str = "columns"

    name: ClassVar[str]
    validation_share: ClassVar[float] = 0.1  # of the training images

    def __post_init__(self) -> None:
        super().__post_init__()
        self.clients = require_int("dataset.clients", self.clients, low=1)
        self.layout = require_choice("dataset.layout", self.layout, LAYOUTS)

    @abstractmethod
    def read(self) -> Pictures: ...

    def load_images(self) -> ImageSet:
        read = self.read()
        kept, sampled = self.subsample(read.labels, read.is_train)
        arrays = read.images[kept], read.labels[kept], read.is_train[kept]
        return ImageSet(self.name, *arrays, read.class_names, digest(*arrays), read.notes + sampled)

    def load(self) -> VerticalData:
        whole = self.load_images()
        height, width = whole.images.shape[2:]
        runs = image_shares(height, width, self.layout, self.clients)
        groups, notes = self.groups(whole.images)
        if groups is not None and not whole.is_train.all():
            seen = np.isin(groups[~whole.is_train], groups[whole.is_train]).sum()
            note = f"{seen:,} test images repeat a training image, which raises the accuracy."
            notes = (note,) if seen else ()
        splits = []
        for rows in split_rows(
            whole.labels, self.split_seed, whole.is_train, self.validation_share, groups
        ):
            images = whole.images[rows]
            shares = tuple(cut_images(images, self.layout, run) for run in runs)
            splits.append(Split(shares, whole.labels[rows]))
        train, validation, test = splits
        clients = tuple(run_client(self.layout, run) for run in runs)
        about = whole.class_names, whole.checksum, whole.notes + notes
        return VerticalData(whole.name, train, validation, test, clients, *about)


DARKEST = 16


@dataclass(kw_only=True)
class Digits(ImageTask):
    name = "digits"
    validation_share = VALIDATION_SHARE / (TRAIN_SHARE + VALIDATION_SHARE)

    def read(self) -> Pictures:
        from sklearn.datasets import load_digits

        bundle = load_digits()
        images = np.round(bundle.images[:, None] * (255 / DARKEST)).astype(np.uint8)
        labels = bundle.target.astype(np.int64)
        is_train = np.ones(len(labels), dtype=bool)
        is_train[split_rows(labels, self.split_seed).test] = False
        names = tuple(str(digit) for digit in range(10))
        return Pictures(images, labels, is_train, names)


DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # apt's dataset-fashion-mnist
MIRRORS = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
)
SHA256 = {
    "train-images-idx3-ubyte": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3-ubyte": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}
CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


@dataclass(kw_only=True)
class FashionMnist(ImageTask, PublishedTask):
    clients: int = 7

    name = "fashion_mnist"
    validation_share = 5_000 / 60_000
    folders = ("fashion_mnist", "fashion-mnist", "FashionMNIST/raw", "raw")
    files = ("train-images-idx3-ubyte.gz", "train-images-idx3-ubyte")

    def download(self) -> Path:
        if installed := self.find_under(DEBIAN_FOLDER):
            return installed
        for file, sha256 in SHA256.items():
            path = fetch(*(Remote(f"{mirror}{file}.gz", sha256) for mirror in MIRRORS))
        return path

    def read(self) -> Pictures:
        found = self.locate()
        folder = found if found.is_dir() else found.parent
        train = _read_part(folder, "train")
        test = _read_part(folder, "t10k")
        images = np.concatenate([train[0], test[0]])[:, None]
        labels = np.concatenate([train[1], test[1]]).astype(np.int64)
        is_train = np.arange(len(labels)) < len(train[1])
        pictures = Pictures(images, labels, is_train, CLASSES)
        return pictures.noting_size("FashionMNIST", 60_000, 10_000)


def _read_part(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(_file(folder, f"{part}-images-idx3-ubyte"), dimensions=3)
    labels = read_idx(_file(folder, f"{part}-labels-idx1-ubyte"), dimensions=1)
    if images.shape != (len(labels), 28, 28) or labels.max(initial=0) >= len(CLASSES):
        raise UserError(
            f"The {part} files in {folder} are not FashionMNIST's: each image of 28×28 pixels "
            "needs one label from 0 to 9. Download them again."
        )
    return images, labels


def _file(folder: Path, name: str) -> Path:
    for path in (folder / f"{name}.gz", folder / name):
        if path.exists():
            return path
    raise UserError(f"{folder} has no {name}.gz. Give the folder with FashionMNIST's four files.")


SITE = "https://www.cs.toronto.edu/~kriz/"


@dataclass(kw_only=True)
class _Cifar(ImageTask, PublishedTask):
    layout: str = "rows"

    batches: ClassVar[Batches]

    def read(self) -> Pictures:
        path = self.locate()
        is_npz = path.suffix.lower() == ".npz"
        pictures = read_npz(path) if is_npz else read_batches(path, self.batches)
        title = f"CIFAR-{self.batches.classes}"
        if len(pictures.class_names) != self.batches.classes:
            raise UserError(
                f"{path} has {len(pictures.class_names)} classes, so it is not {title}. "
                "Check dataset and dataset.path."
            )
        return pictures.noting_size(title, 50_000, 10_000)


@dataclass(kw_only=True)
class Cifar10(_Cifar):
    name = "cifar10"
    folders = ("cifar10", "cifar-10")
    files = ("cifar-10-batches-bin", "cifar-10-binary.tar.gz", "cifar10_subset.npz")
    remotes = (
        Remote(
            f"{SITE}cifar-10-binary.tar.gz",
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
    )
    batches = Batches(
        train=tuple(f"data_batch_{number}.bin" for number in range(1, 6)),
        test="test_batch.bin",
        names="batches.meta.txt",
        label_bytes=1,
        classes=10,
    )


@dataclass(kw_only=True)
class Cifar100(_Cifar):
    name = "cifar100"
    folders = ("cifar100", "cifar-100")
    files = ("cifar-100-binary", "cifar-100-binary.tar.gz", "cifar100_subset.npz")
    remotes = (
        Remote(
            f"{SITE}cifar-100-binary.tar.gz",
            "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ),
    )
    batches = Batches(
        ("train.bin",), "test.bin", "fine_label_names.txt", label_bytes=2, classes=100
    )


LARGEST_SIDE = 4096
LINNAEUS_CLASSES = ("berry", "bird", "dog", "flower", "other")


@dataclass(kw_only=True)
class _ImageFiles(ImageTask):
    size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is not None:
            self.size = require_int("dataset.size", self.size, low=1, high=LARGEST_SIDE)

    def read_files(self, path: Path) -> Pictures:
        from vfl_repro.data.readers.image_files import read_image_files

        return read_image_files(path, self.size)


@dataclass(kw_only=True)
class ImageFolder(_ImageFiles, OwnTask):
    clients: int = 4

    name = "image_folder"

    def read(self) -> Pictures:
        return self.read_files(self.locate())


@dataclass(kw_only=True)
class Linnaeus5(_ImageFiles, PublishedTask):
    layout: str = "rows"
    size: int | None = 32

    name = "linnaeus5"
    files = (*(f"Linnaeus 5 {side}X{side}" for side in (32, 64, 128, 256)), "linnaeus5")
    folders = ("linnaeus5",)

    def download(self) -> Path:
        raise UserError(
            "Linnaeus 5 is published as a RAR archive, which cannot be read here. Get it from "
            "https://chaladze.com/l5/, unpack it, and give the folder with dataset.path=FOLDER."
        )

    def read(self) -> Pictures:
        pictures = self.read_files(self.locate())
        if pictures.class_names == LINNAEUS_CLASSES:
            return pictures.noting_size("Linnaeus 5", 6_000, 2_000)
        note = Note(
            f"A stand-in, not Linnaeus 5: {len(pictures.labels):,} images of the classes "
            f"{', '.join(pictures.class_names[:10])}.",
            STAND_IN,
            replaces="Linnaeus 5",
            name="Stand-in images",
        )
        return pictures._replace(notes=(*pictures.notes, note))
