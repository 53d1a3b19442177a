"""What every bandit implements, and the arms among which it chooses."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import comb
from numbers import Integral

import numpy as np

from vfl_repro.errors import UserError

MAX_LISTED_ARMS = 1_000_000
MAX_ARMS = 2**62  # an arm's number must fit a 64-bit column


@dataclass(frozen=True)
class Arms:
    """Every set of `corrupt` clients, numbered from 0 in lexicographic order, but never listed.

    Args:
        clients: How many clients there are. Here they are counted from 0.
        corrupt: How many of them an arm corrupts.
    """

    clients: int
    corrupt: int

    def __post_init__(self) -> None:
        if not 1 <= self.corrupt <= self.clients:
            raise UserError(
                f"threat.corrupt={self.corrupt} is not possible with {self.clients} clients. "
                f"Use a number from 1 to {self.clients}."
            )
        if self.count > MAX_ARMS:
            raise UserError(
                f"{self.corrupt} of {self.clients} clients make more than 2^62 arms, which is the "
                "limit. Use fewer clients, or corrupt fewer."
            )

    @cached_property
    def count(self) -> int:
        return comb(self.clients, self.corrupt)

    def listed(self, lister: str) -> int:
        """The number of arms, for a `lister` that keeps something for each."""
        if self.count > MAX_LISTED_ARMS:
            raise UserError(
                f"{lister} lists every arm, and {self.count:,} arms are more than the limit of "
                f"{MAX_LISTED_ARMS:,}. Use fewer arms, or in evasion bandit=linear_ts or greedy."
            )
        return self.count

    def members(self, arm: int) -> tuple[int, ...]:
        """The clients of an arm."""
        if self.corrupt == 1:
            return (arm,)
        chosen: list[int] = []
        for client in range(self.clients):
            if len(chosen) == self.corrupt:
                break
            with_client = comb(self.clients - client - 1, self.corrupt - len(chosen) - 1)
            if arm < with_client:
                chosen.append(client)
            else:
                arm -= with_client
        return tuple(chosen)

    def number(self, members: Iterable[int]) -> int:
        """The arm of these clients."""
        ranked = enumerate(sorted(members))
        later = sum(comb(self.clients - 1 - client, self.corrupt - rank) for rank, client in ranked)
        return self.count - 1 - later

    def random(self, rng: np.random.Generator) -> int:
        """An arm drawn uniformly."""
        return int(rng.integers(self.count))


class Bandit(ABC):
    """Chooses an arm each round and learns from its reward, which lies in [0, 1].

    A subclass implements `choose`, and to learn also `observe`. Once `start` has been called, it
    has the `arms`, and draws from `rng` so that a run can be repeated.
    """

    arms: Arms
    rng: np.random.Generator

    def start(self, arms: Arms, rng: np.random.Generator) -> None:
        """Begin a run, forgetting any earlier one. An override calls this first."""
        self.arms = arms
        self.rng = rng

    @abstractmethod
    def choose(self) -> int:
        """The number of the arm to play."""

    def observe(self, arm: int, reward: float) -> None:  # noqa: B027
        """Learn from a round. Not called for a round in which no sample could be attacked."""

    def status(self) -> dict[str, float]:
        """Extra columns of `rounds.csv`, describing the last choice."""
        return {}


def checked_choice(bandit: Bandit) -> int:
    """The bandit's next arm, which a user's own bandit may get wrong."""
    arm = bandit.choose()
    if not isinstance(arm, Integral) or not 0 <= arm < bandit.arms.count:
        raise UserError(
            f"{type(bandit).__name__}.choose returned {arm!r}. "
            f"It must return an arm's number, from 0 to {bandit.arms.count - 1}."
        )
    return int(arm)
