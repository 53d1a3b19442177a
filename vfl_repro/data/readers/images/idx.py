"""The IDX format of MNIST and its successors."""

import math
import struct
from pathlib import Path

import numpy as np

from vfl_repro.data.readers.streams import read_bytes
from vfl_repro.errors import UserError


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
