"""What the attacker wants and may do."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from vfl_repro.errors import UserError, require_choice, require_flag, require_int, require_number
from vfl_repro.evasion.reach import Box, ClampedBox

if TYPE_CHECKING:
    from torch import Tensor

MAX_QUERIES = 10**9
DRAWN_CLASSES = 9  # the E-TS authors' code never draws the tenth


@dataclass(frozen=True)
class Threat:
    """`corrupt` clients may each move their embedding by `beta` times its range, per value.

    `target` is a class's number, or None for a seeded wrong class per sample. Each query is sent
    `repeats` times and its replies are averaged; every copy counts against `queries`.
    The later fields are where the E-TS authors' code departs from that: see docs/protocols.md.
    """

    goal: str = "untargeted"
    corrupt: int = 2
    beta: float = 0.3
    queries: int = 2000
    target: int | None = None
    repeats: int = 1
    one_target: bool = False
    range: str = "sample"
    bound_on: str = "rows"
    clamp: bool = False
    success: str = "any_row"

    def __post_init__(self) -> None:
        require_choice("threat.goal", self.goal, ("targeted", "untargeted"))
        require_choice("threat.range", self.range, ("sample", "batch", "pool", "auto"))
        require_choice("threat.bound_on", self.bound_on, ("rows", "offsets"))
        require_choice("threat.success", self.success, ("any_row", "steps"))
        require_flag("threat.one_target", self.one_target)
        require_flag("threat.clamp", self.clamp)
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

    def range_over(self, pool: int | None) -> str:
        """Whose values give the range: the `sample`'s, the `batch`'s or the `pool`'s."""
        return self.range if self.range != "auto" else "batch" if pool is None else "pool"

    def allowance(self, own: "Tensor", company: "Tensor | None" = None) -> Box:
        """What the corrupted clients may send, given their (samples, columns) clean values.

        `company` has those of the whole batch or pool, if `own` is only a part of it.
        """
        shared = None if self.range == "sample" else own if company is None else company
        box = (ClampedBox if self.clamp else Box)(own, self.beta, shared)
        if self.bound_on == "offsets":
            box.probe_limit = 2  # within the bound of a point that is within the bound
        return box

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
        if self.one_target:
            drawn = np.random.default_rng([seed, 2]).integers(min(classes, DRAWN_CLASSES))
            return np.full_like(labels, drawn)
        shifts = np.random.default_rng([seed, 1]).integers(1, classes, len(labels))
        return (labels + shifts) % classes
