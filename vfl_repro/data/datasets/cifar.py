"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009)."""

from dataclasses import dataclass
from typing import ClassVar

from vfl_repro.data.downloads import Remote
from vfl_repro.data.readers.images.cifar import Batches, read_batches, read_npz
from vfl_repro.data.readers.images.pictures import Pictures
from vfl_repro.data.tasks.base import PublishedTask
from vfl_repro.data.tasks.images import ImageTask
from vfl_repro.errors import UserError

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
