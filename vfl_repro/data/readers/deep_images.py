"""Images of more than 8 bits, brought to 8 on one scale for the whole dataset.

They may have 12, 16 or 32 bits, and be grey or colour. White is the largest value of the bits in
use (4,095 if no pixel exceeds it), or 1 for floats up to 1. If values are negative, or span under
a quarter of that range, the scale runs from the least to the largest value. TIFF files with 64-bit
or colour floats, or with 16-bit colours in separate planes, are refused.
"""

import io
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from vfl_repro.errors import UserError

# TIFF tags
BITS = 258
PLANES = 284
SAMPLE_FORMAT = 339
# and values of theirs
SEPARATE = 2
UNSIGNED = 1
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


class Levels(NamedTuple):
    """The values that become black and white."""

    black: float
    white: float

    def to_8_bits(self, values: np.ndarray) -> np.ndarray:
        shades = (values - self.black) * (255 / (self.white - self.black))
        return np.round(shades).clip(0, 255).astype(np.uint8)


def find_levels(images: Iterable[np.ndarray]) -> Levels:
    """From 0 to the largest value of the bits in use, since a file does not say how many those are.

    Where that would leave little contrast, or values are negative, from the least to the largest.
    """
    ends = np.array([(image.min(), image.max()) for image in images])
    low = float(ends.min())
    high = float(ends.max())
    white = 1 if high <= 1 else 2 ** int(np.ceil(high)).bit_length() - 1
    if low == high:
        return Levels(min(low, 0), white)
    return Levels(0, white) if low >= 0 and high - low >= white / 4 else Levels(low, high)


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


def to_image(values: np.ndarray, levels: Levels, image: Image.Image) -> Image.Image:
    """The `values` in 8 bits, as transparent as the upright `image` that they came from."""
    result = Image.fromarray(levels.to_8_bits(values))
    if image.mode == "RGBA":
        alpha = np.asarray(image.getchannel("A"))  # its high byte, which ends at 15 for 12 bits
        opaque = 2 ** int(alpha.max()).bit_length() - 1 or 1
        result.putalpha(Image.fromarray(Levels(0, opaque).to_8_bits(alpha)))
    return result


def _upright(image: Image.Image) -> np.ndarray:
    return np.asarray(ImageOps.exif_transpose(image))


def _other_byte_order(tile: Any) -> Any:
    mode, *rest = [tile[3]] if isinstance(tile[3], str) else tile[3]
    little = mode[-1] == "L" or (mode[-1] == "N" and sys.byteorder == "little")
    fields = (*tile[:3], (mode[:-1] + ("B" if little else "L"), *rest))
    # Before Pillow 11 a tile is a plain tuple.
    return tile._make(fields) if hasattr(tile, "_make") else fields
