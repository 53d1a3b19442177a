"""Image files sorted into a folder for each class."""

import io
import unicodedata
import warnings
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from vfl_repro.data import limits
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
TRAIN = {"train", "training"}
VALIDATION = {"val", "valid", "validation"}
TEST = {"test", "testing"}
LEAST_CONTRAST = 16
SHRINK = "Use fewer images, or make them smaller with dataset.size=32."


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

    names = sorted(images)
    classes, is_train, notes = _places(names, path)
    class_names, labels = np.unique(classes, return_inverse=True)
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


def _places(names: list[PurePosixPath], path: Path) -> tuple[list[str], np.ndarray, list[str]]:
    """Each image's class, whether it is a training image, and notes."""
    levels = zip(*(name.parts[:-1] for name in names), strict=False)
    wrappers = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    places = [name.parts[wrappers:-1] for name in names]
    tops = {place[0].lower() for place in places if place}
    has_splits = bool(tops & TRAIN) and bool(tops & (TEST | VALIDATION))
    class_level = 1 if has_splits else 0
    for name, place in zip(names, places, strict=True):
        has_class = len(place) > class_level
        if not has_class or (has_splits and place[0].lower() not in TRAIN | VALIDATION | TEST):
            raise UserError(
                f"{name} in {path} is in no class's folder, or there is only one class. Lay out "
                "two or more classes as <class>/*.png, or as {train,test}/<class>/*.png."
            )
    classes = [unicodedata.normalize("NFC", place[class_level]) for place in places]
    held_out = (TEST if tops & TEST else VALIDATION) if has_splits else set()
    is_train = np.array([place[0].lower() not in held_out for place in places])
    trained = {label for label, train in zip(classes, is_train, strict=True) if train}
    if unseen := sorted(set(classes) - trained):
        raise UserError(
            f"The class {unseen[0]!r} in {path} has test images but no training images. "
            "Give its folder the same name in both splits."
        )
    notes = []
    if has_splits and tops & VALIDATION:
        role = "training" if tops & TEST else "test"
        notes.append(f"The images of the validation folder count as {role} images.")
    return classes, is_train, notes
