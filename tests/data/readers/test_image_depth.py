import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from vfl_repro.data import ImageFolder
from vfl_repro.errors import UserError

RAMP = np.linspace(0, 1, 64).reshape(8, 8)
LEVELS = np.round(np.stack([RAMP / 2, RAMP]) * 255)  # the first image is the darker one


def saved(pixels, form):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, form)
    return file.getvalue()


def colour_png(pixels):
    """16 bits a channel, which Pillow cannot write."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = b"IHDR" + struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND"))
    )


@pytest.fixture
def load(write, tmp_path):
    def load(*files):
        for number, content in enumerate(files):
            write(content, f"scans/{number}/scan.png")
        return ImageFolder(path=tmp_path / "scans").load_images()

    return load


@pytest.mark.parametrize(
    ("black", "white", "dtype", "form"),
    [
        (0, 255, np.uint16, "PNG"),
        (0, 2**12 - 1, np.uint16, "PNG"),
        (0, 2**16 - 1, np.uint16, "TIFF"),
        (30_000, 32_000, np.uint16, "PNG"),
        (0, 2**24 - 1, np.int32, "TIFF"),
        (-1024, 3071, np.int32, "TIFF"),
        (0, 1, np.float32, "TIFF"),
    ],
)
def test_deep_images_keep_their_contrast_on_one_scale(load, black, white, dtype, form):
    values = black + LEVELS / 255 * (white - black)
    found = load(*(saved(image.astype(dtype), form) for image in values))
    np.testing.assert_array_equal(found.images[:, 0], LEVELS)
    assert f"{black:,} as black and {white:,} as white" in found.notes[0]


def test_deep_colour_keeps_its_low_bits(load):
    colours = np.stack([LEVELS, LEVELS[:, ::-1], 255 - LEVELS], axis=-1)
    found = load(*(colour_png(image / 255 * 4095) for image in colours))
    np.testing.assert_array_equal(found.images, colours.transpose(0, 3, 1, 2))


def test_contrast_lost_to_a_stray_pixel_is_named(load):
    pixels = np.tile(RAMP * 1000, (5, 5)).astype(np.uint16)
    pixels[0, 0] = 65_535
    assert "little contrast" in load(*[saved(pixels, "PNG")] * 2).notes[1]


def test_nan_is_refused(load):
    with pytest.raises(UserError, match="NaN"):
        load(*[saved(np.full((8, 8), np.nan, np.float32), "TIFF")] * 2)
