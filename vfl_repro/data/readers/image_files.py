"""Image files sorted into a folder for each class."""

import io
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from vfl_repro.data import limits
from vfl_repro.data.names import listing, words
from vfl_repro.data.readers.archives import members, reading
from vfl_repro.data.readers.deep_images import Levels, deep_values, find_levels, to_image
from vfl_repro.data.readers.images import Pictures
from vfl_repro.errors import UserError

# Formats that Pillow decodes itself. For some others it would start another program.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
)
# Among the words of a folder's name, as in training_set or seg_test.
SPLIT_WORDS = {
    "train": re.compile(r"(?<![a-z])train(ing)?(set|data|images)?(?![a-z])"),
    "test": re.compile(r"(?<![a-z])test(ing)?(set|data|images)?(?![a-z])"),
    "validation": re.compile(r"(?<![a-z])(val|valid|validation|dev|eval)(set|data)?(?![a-z])"),
}
LAYOUT = "Lay out two or more classes as <class>/*.png, or as {train,test}/<class>/*.png."
LEAST_CONTRAST = 16
SHRINK = "Use fewer images, or make them smaller with dataset.size=32."


class Place(NamedTuple):
    """What an image's folders say about it."""

    label: str
    is_train: bool = True


Folders = dict[PurePosixPath, tuple[str, ...]]  # the folders that each image lies in


def read_image_files(path: Path, size: int | None) -> Pictures:
    """Read `<class>/*.png` or `{train,test}/<class>/*.png`, from a folder or an archive."""
    skipped: list[PurePosixPath] = []

    def is_image(name: PurePosixPath) -> bool:
        if name.suffix.lower() not in SUFFIXES:
            skipped.append(name)
        return name.suffix.lower() in SUFFIXES

    @cache
    def levels() -> Levels:
        """Costs a second pass over the files, so it waits for the first image that needs it."""
        files = members(path, lambda name: name.suffix.lower() in SUFFIXES)
        found = (_open(content, path / name)[1] for name, content in files)
        return find_levels(values for values in found if values is not None)

    images: dict[PurePosixPath, np.ndarray] = {}
    resized = 0
    channels = 1
    for name, content in members(path, is_image):
        image, was_resized = _decode(content, path / name, size, levels)
        first_name, first = next(iter(images.items()), (name, image))
        if image.shape[1:] != first.shape[1:]:
            raise UserError(
                f"The images in {path} have mixed sizes: {name} is {_size(image)} and {first_name} "
                f"is {_size(first)}. Give them one size, for example with dataset.size=32."
            )
        images[name] = image
        resized += was_resized
        channels = max(channels, len(image))
        limits.require_values(len(images) * channels * image[0].size, path, SHRINK)
    if not images:
        raise UserError(f"{path} holds no images. Use a folder of <class>/*.png or *.jpg files.")

    places, notes = _find_places(sorted(images), path)
    names = sorted(places)
    is_train = np.array([places[name].is_train for name in names])
    class_names, labels = np.unique([places[name].label for name in names], return_inverse=True)
    if resized:
        notes.append(f"{resized:,} images were cropped to a square and resized to {size}×{size}.")
    if skipped:
        notes.append(f"Left out {len(skipped):,} files that are no images, such as {skipped[0]}.")
    shape = (channels, *images[names[0]].shape[1:])
    stack = np.stack([np.broadcast_to(images[name], shape) for name in names])
    if levels.cache_info().currsize:
        notes.append(
            f"Images of more than 8 bits were brought to 8, with {levels().black:,.8g} as black "
            f"and {levels().white:,.8g} as white."
        )
    darkest, lightest = np.percentile(stack[:: max(1, len(stack) // 100)], [0.1, 99.9])
    if lightest - darkest < LEAST_CONTRAST:
        notes.append(
            f"The images have little contrast: nearly all values lie from {darkest:.0f} to "
            f"{lightest:.0f} of 255. Check them for stray pixels or mixed bit depths."
        )
    return Pictures(
        images=stack,
        labels=labels.astype(np.int64),
        is_train=is_train,
        class_names=tuple(class_names.tolist()),
        notes=tuple(notes),
    )


def _size(image: np.ndarray) -> str:
    return f"{image.shape[2]}×{image.shape[1]}"


def _open(content: bytes, source: Path) -> tuple[Image.Image, np.ndarray | None]:
    """The image, and its values if they have more than 8 bits."""
    with reading(source, "an image"), warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        try:
            image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        except Image.UnidentifiedImageError:
            raise UserError(f"{source} is not a readable image. Replace or remove it.") from None
        except (Image.DecompressionBombWarning, Image.DecompressionBombError):
            limit = f"{Image.MAX_IMAGE_PIXELS:,} pixels"
            raise UserError(f"{source} is past the size limit of {limit}. Shrink it.") from None
        values = deep_values(image, content, source)
    if values is not None and not np.isfinite(values).all():
        raise UserError(f"{source} has NaN or infinite pixels. Replace them with numbers.")
    return image, values


def _decode(
    content: bytes, source: Path, size: int | None, levels: Callable[[], Levels]
) -> tuple[np.ndarray, bool]:
    """The pixels as a viewer shows them, (channels, height, width), and if they were resized."""
    image, values = _open(content, source)
    with reading(source, "an image"):
        image = ImageOps.exif_transpose(image) or image
        if values is not None:
            image = to_image(values, levels(), image)
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert(mode)
        resize = size is not None and image.size != (size, size)
        if size is not None and resize:
            image = ImageOps.fit(image, (size, size), Image.Resampling.LANCZOS)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), resize


def _find_places(
    names: list[PurePosixPath], path: Path
) -> tuple[dict[PurePosixPath, Place], list[str]]:
    """The place of each image that has a class, and notes."""
    folders = _unwrapped({name: name.parts[:-1] for name in names})
    _require_folders(folders, path)
    by_top: dict[str, Folders] = {}
    for name, place in folders.items():
        by_top.setdefault(place[0], {})[name] = place[1:]
    splits = {top: _split_of(top) for top in by_top}
    roles = set(splits.values())
    are_split_names = "train" in roles and bool(roles & {"test", "validation"})
    is_nested = any(below for images in by_top.values() for below in images.values())
    # Classes may be called "train" and "test tube".
    if not are_split_names or (None in roles and not is_nested):
        _require_no_other_splits(by_top, path)
        return {name: Place(_class_name(place)) for name, place in folders.items()}, []

    held_out = "test" if "test" in roles else "validation"
    places = {}
    notes = []
    for top, images in by_top.items():
        below = _unwrapped(images)
        has_classes = any(below.values())
        if splits[top] is None and not has_classes:
            notes.append(f"Left out the {len(below):,} images in {top!r}, which have no class.")
            continue
        if splits[top] is None:
            raise UserError(f"{top!r} in {path} lies beside the splits, but is none. {LAYOUT}")
        if not has_classes:  # the folders that all share end in their one class
            below = {name: place[-1:] for name, place in images.items()}
        _require_folders(below, path)
        for name, place in below.items():
            places[name] = Place(_class_name(place), is_train=splits[top] != held_out)
    trained = {place.label for place in places.values() if place.is_train}
    if unseen := sorted({place.label for place in places.values()} - trained):
        raise UserError(
            f"The class {unseen[0]!r} in {path} has test images but no training images. "
            "Give its folder the same name in both splits."
        )
    if "validation" in roles:
        role = "training" if held_out == "test" else "test"
        notes.append(f"The images of the validation folder count as {role} images.")
    return places, notes


def _unwrapped(folders: Folders) -> Folders:
    """Without the outer folders that all the images share."""
    levels = zip(*folders.values(), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return {name: place[shared:] for name, place in folders.items()}


def _split_of(folder: str) -> str | None:
    found = [split for split, pattern in SPLIT_WORDS.items() if pattern.search(words(folder))]
    return found[0] if len(found) == 1 else None


def _class_name(place: tuple[str, ...]) -> str:
    return unicodedata.normalize("NFC", place[0])


def _require_folders(folders: Folders, path: Path) -> None:
    for name, place in folders.items():
        if not place:
            raise UserError(
                f"{name} in {path} is in no class's folder, or there is only one class. {LAYOUT}"
            )


def _require_no_other_splits(by_top: dict[str, Folders], path: Path) -> None:
    """Folders that hold the same subfolders may be splits under names that are not known here."""
    holders: Counter[str] = Counter()
    for images in by_top.values():
        holders.update({place[0] for place in _unwrapped(images).values() if place})
    everywhere = sorted(name for name, count in holders.items() if count == len(by_top))
    if len(everywhere) > 1:
        raise UserError(
            f"Each of {listing(list(by_top))} in {path} holds the folders {listing(everywhere)}, "
            f"so either could be the classes. {LAYOUT}"
        )
