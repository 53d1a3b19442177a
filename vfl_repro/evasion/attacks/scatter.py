"""An attack that needs no signal at all: it tries points without reading the replies."""

import torch
from torch import Tensor

from vfl_repro.evasion.attacks.base import Attack, random_signs
from vfl_repro.evasion.oracle import Oracle

MOST_LISTED = 8  # columns, up to which every corner is tried
TOGETHER = 32  # points in one call


class Scatter(Attack):
    """Tries corners of the box, each with its opposite, and then some points inside it.

    Args:
        corners: How many to draw, unless the box is small enough to try them all.
    """

    def __init__(self, corners: int) -> None:
        self.corners = corners

    @property
    def most_queries(self) -> int:
        return max(self.corners, 2**MOST_LISTED) + self.corners // 2

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        width = len(oracle.columns)
        if width <= MOST_LISTED:
            bits = torch.arange(2**width).unsqueeze(1) // 2 ** torch.arange(width) % 2
            corners = 2.0 * bits - 1
        else:
            signs = random_signs(generator, torch.device("cpu"), self.corners // 2, width)
            corners = torch.cat([signs, -signs])
        inside = 2 * torch.rand(self.corners // 2, width, generator=generator) - 1
        for points in torch.cat([corners, inside]).to(oracle.device).split(TOGETHER):
            if not len(samples := oracle.active(len(points))):
                break
            for some in samples.split(max(1, oracle.chunk // TOGETHER)):
                oracle.query(some, points.expand(len(some), -1, -1))
        return torch.zeros_like(oracle.embeddings)
