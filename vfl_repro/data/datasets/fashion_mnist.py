"""FashionMNIST (Xiao, Rasul and Vollgraf 2017)."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vfl_repro.data.downloads import Remote, fetch
from vfl_repro.data.readers.images.idx import read_idx
from vfl_repro.data.readers.images.pictures import Pictures
from vfl_repro.data.tasks.base import PublishedTask
from vfl_repro.data.tasks.images import ImageTask
from vfl_repro.errors import UserError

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
        train, test = _read_part(folder, "train"), _read_part(folder, "t10k")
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
