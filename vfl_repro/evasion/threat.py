"""What the attacker wants and may do."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from vfl_repro.errors import UserError, require_choice, require_int, require_number
from vfl_repro.evasion.reach import Box

if TYPE_CHECKING:
    from torch import Tensor

MAX_QUERIES = 10**9


@dataclass(frozen=True)
class Threat:
    """`corrupt` clients may each move their embedding by `beta` times its range, per value.

    `target` is a class's number, or None for a seeded wrong class per sample. Each query is sent
    `repeats` times and its replies are averaged; every copy counts against `queries`.
    """

    goal: str = "untargeted"
    corrupt: int = 2
    beta: float = 0.3
    queries: int = 2000
    target: int | None = None
    repeats: int = 1

    def __post_init__(self) -> None:
        require_choice("threat.goal", self.goal, ("targeted", "untargeted"))
        checked = {
            "corrupt": require_int("threat.corrupt", self.corrupt, 1),
            "beta": require_number("threat.beta", self.beta),
            "queries": require_int("threat.queries", self.queries, 1, MAX_QUERIES),
            "repeats": require_int("threat.repeats", self.repeats, 1),
        }
        if self.target is not None:
            checked["target"] = require_int("threat.target", self.target)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def targeted(self) -> bool:
        return self.goal == "targeted"

    def allowance(self, own: "Tensor") -> Box:
        """What the corrupted clients may send, given their (samples, columns) clean values."""
        return Box(own, self.beta)

    def check_target(self, classes: int) -> None:
        if self.target is None:
            return
        if self.target >= classes:
            raise UserError(
                f"threat.target={self.target} is not a class. Use a number from 0 to {classes - 1}."
            )
        if not self.targeted:
            raise UserError(
                "threat.target needs threat.goal=targeted. Add that, or drop the target."
            )

    def goals(self, labels: np.ndarray, classes: int, seed: int) -> np.ndarray:
        """Per sample, the class to reach if targeted, or else the class to leave."""
        if not self.targeted:
            return labels
        if self.target is not None:
            return np.full_like(labels, self.target)
        shifts = np.random.default_rng([seed, 1]).integers(1, classes, len(labels))
        return (labels + shifts) % classes
