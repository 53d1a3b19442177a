"""What every bandit implements."""

from abc import ABC, abstractmethod
from numbers import Integral

import numpy as np

from vfl_repro.bandits.arms import Arms
from vfl_repro.errors import UserError


class Bandit(ABC):
    """Chooses an arm each round and learns from its reward, which lies in [0, 1]."""

    arms: Arms
    rng: np.random.Generator

    def start(self, arms: Arms, rng: np.random.Generator) -> None:
        """Begin a run, forgetting any earlier one. An override calls this first."""
        self.arms, self.rng = arms, rng

    @abstractmethod
    def choose(self) -> int:
        """The number of the arm to play."""

    def observe(self, arm: int, reward: float) -> None:  # noqa: B027
        """Learn from a round. Not called for a round in which no sample could be attacked."""

    def status(self) -> dict[str, float]:
        """Extra columns of `rounds.csv`, describing the last choice."""
        return {}


def checked_choice(bandit: Bandit) -> int:
    arm = bandit.choose()
    if not isinstance(arm, Integral) or not 0 <= arm < bandit.arms.count:
        raise UserError(
            f"{type(bandit).__name__}.choose returned {arm!r}. "
            f"It must return an arm's number, from 0 to {bandit.arms.count - 1}."
        )
    return int(arm)
