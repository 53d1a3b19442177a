"""Image files sorted into a folder for each class.

Images of more than 8 bits, brought to 8 on one scale for the whole dataset.
"""

import io
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from vfl_repro.data import limits
from vfl_repro.data.readers.archives import members, reading
from vfl_repro.data.readers.images import Pictures
from vfl_repro.errors import UserError

BITS, PLANES, SAMPLE_FORMAT = 258, 284, 339  # TIFF tags
SEPARATE = 2
UNSIGNED = 1
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


class Scale(NamedTuple):
    """The values that become black and white."""

    black: float
    white: float

    def to_8_bits(self, values: np.ndarray) -> np.ndarray:
        levels = (values - self.black) * (255 / (self.white - self.black))
        return np.round(levels).clip(0, 255).astype(np.uint8)


def find_scale(images: Iterable[np.ndarray]) -> Scale:
    """From 0 to the largest value of the bits in use, since a file does not say how many those are.

    Where that would leave little contrast, or values are negative, from the least to the largest.
    """
    ends = np.array([(image.min(), image.max()) for image in images])
    low = float(ends.min())
    high = float(ends.max())
    white = 1 if high <= 1 else 2 ** int(np.ceil(high)).bit_length() - 1
    if low == high:
        return Scale(min(low, 0), white)
    return Scale(0, white) if low >= 0 and high - low >= white / 4 else Scale(low, high)


def deep_values(image: Image.Image, content: bytes, source: Path) -> np.ndarray | None:
    """The upright pixels of a just opened image, without alpha, if it has more than 8 bits."""
    tags = getattr(image, "tag_v2", None)
    if image.mode.startswith(("I", "F")):
        unsigned = tags is not None and np.all(
            np.equal(tags.get(SAMPLE_FORMAT, UNSIGNED), UNSIGNED)
        )
        values = _upright(image)
        # Pillow has only signed integers of 32 bits.
        return (values.view(np.uint32) if unsigned and image.mode == "I" else values).astype(float)
    if tags and tags.get(PLANES) == SEPARATE and np.max(tags.get(BITS, 1)) > 8:
        raise UserError(  # Pillow would return noise
            f"{source} has its 16-bit colours in separate planes. Save it interleaved, or as PNG."
        )
    tiles: list[Any] = getattr(image, "tile", [])
    if not tiles or not DEEP_COLOUR.fullmatch(str(np.array(tiles[0][3], object).flat[0])):
        return None
    # Of 16-bit colour Pillow keeps the high byte. Told the other byte order, it keeps the low one.
    low: Any = Image.open(io.BytesIO(content), formats=[str(image.format)])
    low.tile = [_other_byte_order(tile) for tile in tiles]
    return (256.0 * _upright(image) + _upright(low))[..., :3]


def to_image(values: np.ndarray, scale: Scale, image: Image.Image) -> Image.Image:
    """The `values` in 8 bits, as transparent as the upright `image` that they came from."""
    result = Image.fromarray(scale.to_8_bits(values))
    if image.mode == "RGBA":
        alpha = np.asarray(image.getchannel("A"))  # its high byte, which ends at 15 for 12 bits
        opaque = 2 ** int(alpha.max()).bit_length() - 1 or 1
        result.putalpha(Image.fromarray(Scale(0, opaque).to_8_bits(alpha)))
    return result


def _upright(image: Image.Image) -> np.ndarray:
    return np.asarray(ImageOps.exif_transpose(image))


def _other_byte_order(tile: Any) -> Any:
    mode, *rest = [tile[3]] if isinstance(tile[3], str) else tile[3]
    little = mode[-1] == "L" or (mode[-1] == "N" and sys.byteorder == "little")
    fields = (*tile[:3], (mode[:-1] + ("B" if little else "L"), *rest))
    # Before Pillow 11 a tile is a plain tuple.
    return tile._make(fields) if hasattr(tile, "_make") else fields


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
    def scale() -> Scale:
        """Costs a second pass over the files, so it waits for the first image that needs it."""
        files = members(path, lambda name: name.suffix.lower() in SUFFIXES)
        found = (_open(content, path / name)[1] for name, content in files)
        return find_scale(values for values in found if values is not None)

    images: dict[PurePosixPath, np.ndarray] = {}
    resized = 0
    channels = 1
    for name, content in members(path, is_image):
        image, was_resized = _decode(content, path / name, size, scale)
        first_name, first = next(iter(images.items()), (name, image))
        if image.shape[1:] != first.shape[1:]:
            raise UserError(
                f"The images in {path} have mixed sizes: {name} is {_size(image)} and {first_name} "
                f"is {_size(first)}. Give them one size, for example with dataset.size=32."
            )
        images[name] = image
        resized = resized + was_resized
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
    if scale.cache_info().currsize:
        notes.append(
            f"Images of more than 8 bits were brought to 8, with {scale().black:,.8g} as black and "
            f"{scale().white:,.8g} as white."
        )
    darkest, lightest = np.percentile(stack[:: max(1, len(stack) // 100)], [0.1, 99.9])
    if lightest - darkest < LEAST_CONTRAST:
        notes.append(
            f"The images have little contrast: nearly all values lie from {darkest:.0f} to "
            f"{lightest:.0f} of 255. Check them for stray pixels or mixed bit depths."
        )
    return Pictures(
        stack, labels.astype(np.int64), is_train, tuple(class_names.tolist()), tuple(notes)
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
    content: bytes, source: Path, size: int | None, scale: Callable[[], Scale]
) -> tuple[np.ndarray, bool]:
    """The pixels as a viewer shows them, (channels, height, width), and if they were resized."""
    image, values = _open(content, source)
    with reading(source, "an image"):
        image = ImageOps.exif_transpose(image) or image
        if values is not None:
            image = to_image(values, scale(), image)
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
    for name, place in zip(names, places, strict=True):
        if len(place) <= has_splits or (
            has_splits and place[0].lower() not in TRAIN | VALIDATION | TEST
        ):
            raise UserError(
                f"{name} in {path} is in no class's folder, or there is only one class. Lay out "
                "two or more classes as <class>/*.png, or as {train,test}/<class>/*.png."
            )
    classes = [unicodedata.normalize("NFC", place[has_splits]) for place in places]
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
