"""Baselines: a random arm, a fixed arm, UCB1, and greedy selection of clients."""

import math
from collections.abc import Sequence

import numpy as np

from vfl_repro.bandits.base import Arms, Bandit
from vfl_repro.errors import UserError, require_int, require_number


class RandomArm(Bandit):
    def choose(self) -> int:
        return self.arms.random(self.rng)


class FixedArm(Bandit):
    """Always plays `clients`, numbered from 1, if they are given, and else `arm`."""

    def __init__(self, arm: int = 0, clients: Sequence[int] | None = None) -> None:
        self.arm = arm
        self.clients = clients

    def start(self, arms: Arms, rng: np.random.Generator) -> None:
        super().start(arms, rng)
        if self.clients is None:
            self._arm = require_int("bandit.arm", self.arm, 0, arms.count - 1)
            return
        given = self.clients if isinstance(self.clients, Sequence) else [self.clients]
        members = {require_int("bandit.clients", client, 1, arms.clients) - 1 for client in given}
        if len(members) != arms.corrupt or len(given) != arms.corrupt:
            raise UserError(
                f"bandit.clients={list(given)} must name {arms.corrupt} different clients, "
                "as many as threat.corrupt."
            )
        self._arm = arms.number(members)

    def choose(self) -> int:
        return self._arm


class Ucb(Bandit):
    """UCB1 (Auer, Cesa-Bianchi and Fischer 2002). `scale` multiplies its bonus."""

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = require_number("bandit.scale", scale)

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


class Greedy(Bandit):
    """Adds one client at a time: the best after `trials` plays each with random partners."""

    def __init__(self, trials: int = 5) -> None:
        self.trials = require_int("bandit.trials", trials, 1)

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
