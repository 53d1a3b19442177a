"""Sets up the command's own process for speed. A Python call leaves its caller's as it is."""

import ctypes
import gc
import platform
from functools import cache
from importlib import import_module

# glibc's numbers for its two thresholds, and their new values in bytes.
TRIM_THRESHOLD = (-1, 256 * 2**20)
MMAP_THRESHOLD = (-3, 32 * 2**20)


@cache
def load_torch() -> None:
    """With Lightning. Their objects live to the end, so the garbage collector skips them."""
    keep_freed_memory()
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        import_module("pytorch_lightning")
    finally:
        gc.freeze()
        if was_collecting:
            gc.enable()


def keep_freed_memory() -> None:
    """glibc would hand each large tensor's pages back, and fault them in again for the next."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(*TRIM_THRESHOLD)
        library.mallopt(*MMAP_THRESHOLD)
