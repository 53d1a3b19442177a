"""The Square attack (Andriushchenko et al., ECCV 2020), adapted to embeddings."""

import torch
from torch import Tensor

from vfl_repro.evasion.attacks.base import Attack, Incumbents, random_signs
from vfl_repro.evasion.oracle import Oracle
from vfl_repro.evasion.settings import SquareSettings

# The original's schedule for 10,000 queries. Not rescaled, so that no step depends on the budget.
HALVED_AFTER = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class Square(SquareSettings, Attack):
    """Random search over corners.

    Embeddings have no neighbourhoods, so a "square" is a random set of columns. They are flipped,
    so that no query repeats the current point.

    Args:
        share: The share of the columns that a query flips at first. It halves again and again.
    """

    independent = True

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        best = Incumbents(oracle)
        width = len(oracle.columns)
        samples = oracle.active()
        best.offer(samples, random_signs(generator, oracle.device, width).expand(len(samples), -1))
        step = 0
        untried = torch.arange(0)
        while len(samples := oracle.active()):
            step += 1
            halvings = sum(step > limit for limit in HALVED_AFTER)
            size = max(1, round(width * self.share / 2**halvings))
            if len(untried) < size:
                untried = torch.randperm(width, generator=generator)
            columns = untried[:size].to(oracle.device, non_blocking=True)
            untried = untried[size:]
            points = best.points[samples]
            points[:, columns] *= -1
            best.offer(samples, points)
        return best.points
