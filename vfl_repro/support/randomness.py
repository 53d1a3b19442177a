"""A random stream per purpose and step, so that a resumed run needs no generator's state."""

import zlib

import numpy as np
import torch

from vfl_repro.support.cache import digest

# A seed from here up is a secret one. No other gets so large.
LEAST_SECRET_SEED = 2**256
# The Mersenne Twister's words in the state of torch's CPU generator, read as 64-bit integers.
TWISTER = slice(3, 3 + 624)


def numpy_stream(seed: int, purpose: str, *steps: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(purpose.encode()), *steps, seed])


def stream_seed(seed: int, purpose: str, *steps: int) -> int:
    return int(numpy_stream(seed, purpose, *steps).integers(2**63))


def torch_stream(seed: int, purpose: str, *steps: int) -> torch.Generator:
    """Always on the CPU, so that every device gets the same draws."""
    if seed < LEAST_SECRET_SEED:
        return torch.Generator().manual_seed(stream_seed(seed, purpose, *steps))
    # manual_seed keeps only 32 bits. They can be counted through, and two of 80,000 steps are
    # likely to share them. So a secret seed fills the whole state.
    generator = torch.Generator()
    state = generator.get_state()
    words = numpy_stream(seed, purpose, *steps).integers(2**32, size=TWISTER.stop - TWISTER.start)
    state.view(torch.int64)[TWISTER] = torch.from_numpy(words)
    return generator.set_state(state)


def secret_seed(seed: int, *private: object) -> int:
    """A seed that follows from `seed`, but that nobody can find without the `private` arrays."""
    return LEAST_SECRET_SEED + int(digest("secret seed", seed, *private), 16)
