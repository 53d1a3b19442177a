"""What runs only with VFL_REPRO_SOAK=1, so that the usual run takes minutes."""

import itertools
import os

import pytest

IS_ON = bool(os.environ.get("VFL_REPRO_SOAK"))
only = pytest.mark.skipif(not IS_ON, reason="slow: set VFL_REPRO_SOAK=1")


def size(usual, soaked):
    return soaked if IS_ON else usual


def also(*cases):
    """Further cases, to unpack into a list of parameters."""
    return cases if IS_ON else ()


def crossed(*choices):
    """Every combination in a soak. Usually just enough of them to have each choice once."""
    if IS_ON:
        return list(itertools.product(*choices))
    endless = zip(*map(itertools.cycle, choices), strict=True)
    return list(itertools.islice(endless, max(map(len, choices))))
