"""Published images in binary formats: MNIST's IDX files, CIFAR's batches and NumPy archives."""

import io
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vfl_repro.data import limits
from vfl_repro.data.readers.archives import checked_zip, members, read_bytes, reading
from vfl_repro.errors import UserError
from vfl_repro.records.notes import PARTIAL_DATA, Note

CIFAR_SHAPE = (3, 32, 32)
NPZ_KEYS = ("images", "labels", "class_names", "is_train")


class Pictures(NamedTuple):
    """`images` is uint8, (samples, channels, height, width)."""

    images: np.ndarray
    labels: np.ndarray
    is_train: np.ndarray
    class_names: tuple[str, ...]
    notes: tuple[str, ...] = ()

    def noting_size(self, title: str, train: int, test: int) -> "Pictures":
        """With a note, if these are not as many images as the published dataset has."""
        found_train = int(self.is_train.sum())
        found_test = len(self.is_train) - found_train
        if found_train == train and found_test == test:
            return self
        note = Note(
            f"Not the complete {title}: a sample of {found_train:,} training and {found_test:,} "
            f"test images, where it has {train:,} and {test:,}.",
            PARTIAL_DATA,
        )
        return self._replace(notes=(*self.notes, note))


class Batches(NamedTuple):
    """The files of one CIFAR dataset. The last of a record's label bytes is the one used."""

    train: tuple[str, ...]
    test: str
    names: str
    label_bytes: int
    classes: int


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """An array of unsigned bytes."""
    content = read_bytes(path)
    start = 4 + 4 * dimensions
    if len(content) < start or content[:4] != bytes([0, 0, 8, dimensions]):
        raise UserError(f"{path} is not an IDX file of {dimensions} dimensions. Download it again.")
    shape = struct.unpack(f">{dimensions}I", content[4:start])
    if len(content) - start != math.prod(shape):
        raise UserError(
            f"{path} is truncated or damaged: it has {len(content) - start:,} values and should "
            f"have {math.prod(shape):,}. Download it again."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def read_batches(path: Path, layout: Batches) -> Pictures:
    """From the archive as published, or the folder it unpacks to."""
    needed = (*layout.train, layout.test)
    found = members(path, lambda name: name.name in (*needed, layout.names))
    files = {name.name: content for name, content in found}
    width = layout.label_bytes + int(np.prod(CIFAR_SHAPE))
    for name in needed:
        if name not in files:
            raise UserError(
                f"{path} has no {name}. Use this dataset's binary version: the Python version "
                "is made of pickles, which can run code and are never loaded."
            )
        if not files[name] or len(files[name]) % width:
            raise UserError(f"{name} in {path} is truncated. Download it again.")
    records = np.frombuffer(b"".join(files[name] for name in needed), np.uint8).reshape(-1, width)
    labels = records[:, layout.label_bytes - 1].astype(np.int64)
    if labels.max() >= layout.classes:
        raise UserError(f"{path} is damaged: it has the label {labels.max()}. Download it again.")
    names = files.get(layout.names, b"").decode(errors="replace").split()
    if len(names) != layout.classes:
        names = [str(label) for label in range(layout.classes)]
    is_train = np.arange(len(records)) < len(records) - len(files[layout.test]) // width
    images = records[:, layout.label_bytes :].reshape(-1, *CIFAR_SHAPE).copy()
    return Pictures(images, labels, is_train, tuple(names))


def read_npz(path: Path) -> Pictures:
    """An archive of NPZ_KEYS, with uint8 images as (samples, height, width, channels)."""
    content = read_bytes(path)
    with reading(path, "a NumPy archive without pickles"):
        checked_zip(content, path)
        archive = np.load(io.BytesIO(content), allow_pickle=False)
        if missing := [key for key in NPZ_KEYS if key not in archive]:
            raise UserError(f"{path} has no {missing[0]!r}. It needs {', '.join(NPZ_KEYS)}.")
        images, labels, names, is_train = (archive[key] for key in NPZ_KEYS)
    limits.require_values(images.size, path)
    if images.dtype != np.uint8 or images.shape[1:] != (*CIFAR_SHAPE[1:], CIFAR_SHAPE[0]):
        raise UserError(
            f"'images' in {path} is {images.dtype} of shape {images.shape}. "
            "Save it as uint8 of shape (samples, 32, 32, 3)."
        )
    fits = labels.shape == is_train.shape == images.shape[:1] and names.ndim == 1
    if (
        not fits
        or not np.isin(labels, range(len(names))).all()
        or not np.isin(is_train, (0, 1)).all()
    ):
        raise UserError(
            f"{path} is inconsistent. Each image needs a true or false in 'is_train', and in "
            "'labels' the place of its class in 'class_names', counted from 0."
        )
    images = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
    class_names = tuple(names.astype(str).tolist())
    return Pictures(images, labels.astype(np.int64), is_train.astype(bool), class_names)
