"""Datasets of images, which the clients share as strips or as runs of pixels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from vfl_repro.data.datasets.base import OwnTask, PublishedTask, Task
from vfl_repro.data.downloads import Remote, fetch
from vfl_repro.data.readers.images import Batches, Pictures, read_batches, read_idx, read_npz
from vfl_repro.data.shares import Layout, cut_images, image_shares, run_client
from vfl_repro.data.splits import TRAIN_SHARE, VALIDATION_SHARE, split_rows
from vfl_repro.data.types import ImageSet, Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.records.notes import STAND_IN, Note
from vfl_repro.support.cache import digest
from vfl_repro.support.settings import Count

Side = Annotated[int, Field(ge=1, le=4096)]

DARKEST_DIGIT = 16
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # apt's dataset-fashion-mnist
FASHION_MIRRORS = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
)
FASHION_SHA256 = {
    "train-images-idx3-ubyte": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3-ubyte": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}
FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
CIFAR_SITE = "https://www.cs.toronto.edu/~kriz/"
LINNAEUS_CLASSES = ("berry", "bird", "dog", "flower", "other")


@dataclass(kw_only=True)
class ImageTask(Task, ABC):
    """What every image dataset does once it has read its pixels."""

    clients: Count = 8
    layout: Layout = "columns"

    name: ClassVar[str]
    validation_share: ClassVar[float] = 0.1  # of the training images

    @abstractmethod
    def read(self) -> Pictures: ...

    def load_images(self) -> ImageSet:
        pictures = self.read()
        kept, sampled = self.subsample(pictures.labels, pictures.is_train)
        images = pictures.images[kept]
        labels = pictures.labels[kept]
        is_train = pictures.is_train[kept]
        return ImageSet(
            name=self.name,
            images=images,
            labels=labels,
            is_train=is_train,
            class_names=pictures.class_names,
            checksum=digest(images, labels, is_train),
            notes=pictures.notes + sampled,
            largest_group=self.find_groups(images).largest,
        )

    def load(self) -> VerticalData:
        whole = self.load_images()
        height, width = whole.images.shape[2:]
        runs = image_shares(height, width, self.layout, self.clients)
        groups = self.find_groups(whole.images)
        notes = groups.notes
        if groups.numbers is not None and not whole.is_train.all():
            seen = np.isin(groups.numbers[~whole.is_train], groups.numbers[whole.is_train]).sum()
            note = f"{seen:,} test images repeat a training image, which raises the accuracy."
            notes = (note,) if seen else ()
        rows = split_rows(
            whole.labels,
            self.split_seed,
            is_train=whole.is_train,
            validation_share=self.validation_share,
            groups=groups.numbers,
        )

        def split(chosen: np.ndarray) -> Split:
            images = whole.images[chosen]
            shares = tuple(cut_images(images, self.layout, run) for run in runs)
            return Split(shares, whole.labels[chosen])

        return VerticalData(
            name=whole.name,
            train=split(rows.train),
            validation=split(rows.validation),
            test=split(rows.test),
            clients=tuple(run_client(self.layout, run) for run in runs),
            class_names=whole.class_names,
            checksum=whole.checksum,
            notes=whole.notes + notes,
            largest_group=groups.largest,
        )


@dataclass(kw_only=True)
class Digits(ImageTask):
    """The 1,797 handwritten digits of 8×8 pixels that ship with scikit-learn.

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        clients: How many clients share each image.
        layout: A client holds a strip of "columns" or "rows", or a run of "pixels".
    """

    name = "digits"
    validation_share = VALIDATION_SHARE / (TRAIN_SHARE + VALIDATION_SHARE)

    def read(self) -> Pictures:
        from sklearn.datasets import load_digits

        bundle = load_digits()
        images = np.round(bundle.images[:, None] * (255 / DARKEST_DIGIT)).astype(np.uint8)
        labels = bundle.target.astype(np.int64)
        is_train = np.ones(len(labels), dtype=bool)
        is_train[split_rows(labels, self.split_seed).test] = False
        names = tuple(str(digit) for digit in range(10))
        return Pictures(images, labels, is_train, names)


@dataclass(kw_only=True)
class FashionMnist(ImageTask, PublishedTask):
    """FashionMNIST (Xiao, Rasul and Vollgraf 2017).

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: The folder with the four IDX files. None looks under `root`, and then downloads it.
        root: The folder to search when there is no `path`.
        clients: How many clients share each image.
        layout: A client holds a strip of "columns" or "rows", or a run of "pixels".
    """

    clients: Count = 7

    name = "fashion_mnist"
    validation_share = 5_000 / 60_000
    folders = ("fashion_mnist", "fashion-mnist", "FashionMNIST/raw", "raw")
    files = ("train-images-idx3-ubyte.gz", "train-images-idx3-ubyte")

    def download(self) -> Path:
        if installed := self.find_under(DEBIAN_FOLDER):
            return installed
        for file, sha256 in FASHION_SHA256.items():
            path = fetch(*(Remote(f"{mirror}{file}.gz", sha256) for mirror in FASHION_MIRRORS))
        return path

    def read(self) -> Pictures:
        found = self.locate()
        folder = found if found.is_dir() else found.parent
        train_images, train_labels = _read_part(folder, "train")
        test_images, test_labels = _read_part(folder, "t10k")
        images = np.concatenate([train_images, test_images])[:, None]
        labels = np.concatenate([train_labels, test_labels]).astype(np.int64)
        is_train = np.arange(len(labels)) < len(train_labels)
        pictures = Pictures(images, labels, is_train, FASHION_CLASSES)
        return pictures.noting_size("FashionMNIST", 60_000, 10_000)


def _read_part(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(_file(folder, f"{part}-images-idx3-ubyte"), dimensions=3)
    labels = read_idx(_file(folder, f"{part}-labels-idx1-ubyte"), dimensions=1)
    if images.shape != (len(labels), 28, 28) or labels.max(initial=0) >= len(FASHION_CLASSES):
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


@dataclass(kw_only=True)
class _Cifar(ImageTask, PublishedTask):
    layout: Layout = "rows"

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
    """CIFAR-10 (Krizhevsky 2009).

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: The binary version, or an .npz file. None looks under `root`, and then downloads it.
        root: The folder to search when there is no `path`.
        clients: How many clients share each image.
        layout: A client holds a strip of "columns" or "rows", or a run of "pixels".
    """

    name = "cifar10"
    folders = ("cifar10", "cifar-10")
    files = ("cifar-10-batches-bin", "cifar-10-binary.tar.gz", "cifar10_subset.npz")
    remotes = (
        Remote(
            f"{CIFAR_SITE}cifar-10-binary.tar.gz",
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
    """CIFAR-100 (Krizhevsky 2009).

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: The binary version, or an .npz file. None looks under `root`, and then downloads it.
        root: The folder to search when there is no `path`.
        clients: How many clients share each image.
        layout: A client holds a strip of "columns" or "rows", or a run of "pixels".
    """

    name = "cifar100"
    folders = ("cifar100", "cifar-100")
    files = ("cifar-100-binary", "cifar-100-binary.tar.gz", "cifar100_subset.npz")
    remotes = (
        Remote(
            f"{CIFAR_SITE}cifar-100-binary.tar.gz",
            "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ),
    )
    batches = Batches(
        train=("train.bin",),
        test="test.bin",
        names="fine_label_names.txt",
        label_bytes=2,
        classes=100,
    )


@dataclass(kw_only=True)
class _ImageFiles(ImageTask):
    size: Side | None = None

    def read_files(self, path: Path) -> Pictures:
        from vfl_repro.data.readers.image_files import read_image_files

        return read_image_files(path, self.size)


@dataclass(kw_only=True)
class ImageFolder(_ImageFiles, OwnTask):
    """The user's own images, as `<class>/*.png` or `{train,test}/<class>/*.png`.

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: A folder, or a zip or tar archive of one.
        clients: How many clients share each image.
        layout: A client holds a strip of "columns" or "rows", or a run of "pixels".
        size: Crop and resize to this many pixels a side. None keeps the files' size.
    """

    clients: Count = 4

    name = "image_folder"

    def read(self) -> Pictures:
        return self.read_files(self.locate())


@dataclass(kw_only=True)
class Linnaeus5(_ImageFiles, PublishedTask):
    """Linnaeus 5 (Chaladze and Kalatozishvili 2017).

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: The folder with `train` and `test`. None looks under `root`.
        root: The folder to search when there is no `path`.
        clients: How many clients share each image.
        layout: A client holds a strip of "columns" or "rows", or a run of "pixels".
        size: Crop and resize to this many pixels a side. None keeps the files' size.
    """

    layout: Layout = "rows"
    size: Side | None = 32

    name = "linnaeus5"
    files = (
        "Linnaeus 5 32X32",
        "Linnaeus 5 64X64",
        "Linnaeus 5 128X128",
        "Linnaeus 5 256X256",
        "linnaeus5",
    )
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
