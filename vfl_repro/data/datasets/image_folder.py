"""Datasets of image files: the user's own, and Linnaeus 5 (Chaladze and Kalatozishvili 2017)."""

from dataclasses import dataclass
from pathlib import Path

from vfl_repro.data.readers.images.pictures import Pictures
from vfl_repro.data.tasks.base import OwnTask, PublishedTask
from vfl_repro.data.tasks.images import ImageTask
from vfl_repro.errors import UserError, require_int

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
        from vfl_repro.data.readers.images.image_files import read_image_files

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
        note = (
            f"A stand-in, not Linnaeus 5: {len(pictures.labels):,} images of the classes "
            f"{', '.join(pictures.class_names[:10])}."
        )
        return pictures._replace(notes=(*pictures.notes, note))
