"""A random stream per purpose and step, so that a resumed run needs no generator's state."""

import zlib

import numpy as np
import torch


def numpy_stream(seed: int, purpose: str, *steps: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(purpose.encode()), *steps, seed])


def stream_seed(seed: int, purpose: str, *steps: int) -> int:
    return int(numpy_stream(seed, purpose, *steps).integers(2**63))


def torch_stream(seed: int, purpose: str, *steps: int) -> torch.Generator:
    """Always on the CPU, so that every device gets the same draws."""
    return torch.Generator().manual_seed(stream_seed(seed, purpose, *steps))
