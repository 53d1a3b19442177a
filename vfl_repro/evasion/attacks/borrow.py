"""An attack that needs no slope: it sends what other real samples have."""

import torch
from torch import Tensor

from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.oracle import Oracle

TOGETHER = 8  # donors in one call


class Borrow(Attack):
    """Moves each value as far towards a donor's as the threat allows.

    It reaches the inside of the box, where trees have their other leaves and no corner lies.

    Args:
        donors: (donors, joint width), in the units of `oracle.embeddings`. So the attack does not
            fit the paper's bound.
        room: Each test sample's bound in those units.
        within_range: Whether a value must also stay between 0 and 1.
    """

    independent = True

    def __init__(self, donors: Tensor, room: Tensor, within_range: bool) -> None:
        self.donors = donors
        self.room = room
        self.within_range = within_range

    def run(self, oracle: Oracle, generator: torch.Generator) -> Tensor:
        for donors in self.donors[:, oracle.columns].split(TOGETHER):
            if not len(samples := oracle.active(len(donors))):
                break
            own = oracle.embeddings[samples].unsqueeze(1)
            gaps = donors - own
            room = self.room[oracle.keys[samples]].view(-1, 1, 1)
            if self.within_range:
                room = room.minimum(torch.where(gaps > 0, 1 - own, own))
            oracle.query(samples, (gaps / room.clamp_min(1e-6)).clamp(-1, 1))
        return torch.zeros_like(oracle.embeddings)
