"""SignHunter (Al-Dujaili and O'Reilly, ICLR 2020)."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from vfl_repro.evasion.attacks.base import Attack, Incumbents
from vfl_repro.evasion.oracle import Oracle
from vfl_repro.evasion.settings import SignHunterSettings


class SignHunter(SignHunterSettings, Attack):
    """Flips all of a corner, then each half, each quarter … and keeps what helps.

    It takes no arguments, and draws nothing at random.
    """

    independent = True

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        best = Incumbents(oracle)
        samples = oracle.active()
        best.offer(samples, torch.ones_like(best.points[samples]))
        blocks = _halvings(len(oracle.columns))
        while len(samples := oracle.active()):
            points = best.points[samples]
            points[:, next(blocks)].neg_()
            best.offer(samples, points)
        return best.points


def _halvings(width: int) -> Iterator[slice]:
    """All the columns, then each half, each quarter … down to single ones, and then anew."""
    while True:
        for depth in range((width - 1).bit_length() + 1):
            size = math.ceil(width / 2**depth)
            yield from (slice(start, start + size) for start in range(0, width, size))
