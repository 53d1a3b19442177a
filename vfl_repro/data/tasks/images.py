"""What every image dataset does once it has its pixels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from vfl_repro.data.readers.images.pictures import Pictures
from vfl_repro.data.tasks.base import Task
from vfl_repro.data.tasks.layouts import LAYOUTS, cut_images, image_shares, run_client
from vfl_repro.data.tasks.splits import split_rows
from vfl_repro.data.types import ImageSet, Split, VerticalData
from vfl_repro.errors import require_choice, require_int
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
