"""Attacks coming rounds together with the present one, through an arm that is played on and on.

Where each batch has a range of its own, no outcome can be stored for a later round. A step of an
attack on one small batch is then mostly overhead, which several rounds can share.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from vfl_repro.evasion.oracle import Outcomes
from vfl_repro.evasion.rounds.attacker import Attacker


@dataclass
class _Round:
    batch: np.ndarray
    outcomes_by_arm: dict[int, Outcomes] = field(default_factory=dict)


class Lookahead:
    """Gives the outcomes of one round after the other. The bandit never sees a coming round's."""

    def __init__(self, attacker: Attacker, batches: Iterator[np.ndarray]) -> None:
        self.attacker = attacker
        self._later = map(_Round, batches)
        self._coming = deque(islice(self._later, attacker.rounds_at_once))
        self._last_arms: deque[int] = deque(maxlen=attacker.rounds_at_once)

    def next_round(self, arm: int) -> Outcomes:
        """What this arm does to the attackable samples of the next batch."""
        self._last_arms.append(arm)
        present = self._coming[0]
        if arm not in present.outcomes_by_arm:
            # As many rounds as the arm had lately, so that a bandit which explores wastes few.
            rounds = list(islice(self._coming, self._last_arms.count(arm)))
            found = self.attacker.outcomes_of_rounds(arm, [coming.batch for coming in rounds])
            for coming, outcomes in zip(rounds, found, strict=True):
                coming.outcomes_by_arm[arm] = outcomes
        self._coming.popleft()
        self._coming.extend(islice(self._later, 1))
        return present.outcomes_by_arm[arm]
