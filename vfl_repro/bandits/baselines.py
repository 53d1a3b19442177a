"""Baselines: a random arm, a fixed arm, UCB1, and greedy selection of clients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from vfl_repro.bandits.base import Arms, Bandit
from vfl_repro.errors import UserError
from vfl_repro.support.settings import Count, Natural, NonNegative, Settings, whole_number


@dataclass(eq=False)
class RandomArm(Settings, Bandit):
    """Plays an arm drawn uniformly in every round. It has no arguments."""

    group = "bandit"

    def choose(self) -> int:
        return self.arms.random(self.rng)


@dataclass(eq=False)
class FixedArm(Settings, Bandit):
    """Plays the same arm in every round.

    Args:
        arm: Its number, from 0.
        clients: Its clients, numbered from 1. If they are given, `arm` plays no part.
    """

    group = "bandit"

    arm: Natural = 0
    clients: Sequence[Count] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.clients, Integral):
            self.clients = [self.clients]
        super().__post_init__()

    def start(self, arms: Arms, rng: np.random.Generator) -> None:
        super().start(arms, rng)
        if self.clients is None:
            self._arm = whole_number("bandit.arm", self.arm, 0, arms.count - 1)
            return
        members = {
            whole_number("bandit.clients", client, 1, arms.clients) - 1 for client in self.clients
        }
        if len(members) != arms.corrupt or len(self.clients) != arms.corrupt:
            raise UserError(
                f"bandit.clients={list(self.clients)} must name {arms.corrupt} different clients, "
                "as many as threat.corrupt."
            )
        self._arm = arms.number(members)

    def choose(self) -> int:
        return self._arm


@dataclass(eq=False)
class Ucb(Settings, Bandit):
    """UCB1 (Auer, Cesa-Bianchi and Fischer 2002): the arm with the best mean plus a bonus.

    Args:
        scale: Multiplies the bonus.
    """

    group = "bandit"

    scale: NonNegative = 1.0

    def start(self, arms: Arms, rng: np.random.Generator) -> None:
        super().start(arms, rng)
        self._untried = rng.permutation(arms.listed("UCB1")).tolist()
        self._pulls = np.zeros(arms.count)
        self._sums = np.zeros(arms.count)

    def choose(self) -> int:
        while self._untried and self._pulls[self._untried[-1]]:
            self._untried.pop()
        if self._untried:
            return self._untried[-1]
        bonus = np.sqrt(2 * math.log(self._pulls.sum()) / self._pulls)
        return int((self._sums / self._pulls + self.scale * bonus).argmax())

    def observe(self, arm: int, reward: float) -> None:
        self._pulls[arm] += 1
        self._sums[arm] += reward


@dataclass(eq=False)
class Greedy(Settings, Bandit):
    """Adds one client at a time: the one that did best with random partners.

    Args:
        trials: How often each candidate is played before a client is added.
    """

    group = "bandit"

    trials: Count = 5

    def start(self, arms: Arms, rng: np.random.Generator) -> None:
        super().start(arms, rng)
        self._kept: list[int] = []
        self._begin_stage()

    def _begin_stage(self) -> None:
        self._free = [client for client in range(self.arms.clients) if client not in self._kept]
        self._sums = np.zeros(len(self._free))
        self._plays = 0

    def choose(self) -> int:
        missing = self.arms.corrupt - len(self._kept)
        if not missing:
            return self.arms.number(self._kept)
        candidate = self._free[self._plays % len(self._free)]
        others = [client for client in self._free if client != candidate]
        fill = self.rng.permutation(others)[: missing - 1].tolist()
        return self.arms.number([*self._kept, candidate, *fill])

    def observe(self, arm: int, reward: float) -> None:
        if len(self._kept) == self.arms.corrupt:
            return
        self._sums[self._plays % len(self._free)] += reward
        self._plays += 1
        if self._plays == self.trials * len(self._free):
            self._kept.append(self._free[self._sums.argmax()])
            self._begin_stage()
