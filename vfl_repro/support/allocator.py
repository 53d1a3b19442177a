"""Keeps glibc from returning memory that the next batch of queries would ask for again."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Spares a page fault per 4 kB of every temporary tensor, up to a third of an attack's time.

    It holds for the whole process, so only the command line and the benchmarks call it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 256 * 2**20)
