"""What every inversion implements, and what it hands back."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vfl_repro.errors import UserError
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.support.checkpoint import State as State


class Diverged(UserError):
    """Training or an inversion produced numbers that are not finite."""


@dataclass(frozen=True)
class Recovery:
    """`images` is (N, channels, height, width) in [0, 1]. If `ordered`, row n claims to be image n.

    `findings` has a sentence for each of the method's conditions that failed.
    """

    images: Tensor
    ordered: bool
    labels: Tensor | None = None
    findings: tuple[str, ...] = ()
    metrics: dict[str, float] = field(default_factory=dict)


class Inversion(ABC):
    """The caller runs `check`, `start`, `observe` for each round, then `refine` until it is done.

    Whatever must survive a kill goes in the dictionaries of `states`.
    """

    notes: tuple[str, ...] = ()  # a sentence for each departure from the method's paper
    setting: Setting
    model: Federation
    rounds: int
    state: State

    @abstractmethod
    def default_rounds(self, setting: Setting) -> int: ...

    def check(self, setting: Setting, model: Federation, rounds: int) -> int:
        """Refuse what cannot work, and estimate the bytes needed. `model` has no weights yet."""
        return 0

    def start(self, setting: Setting, model: Federation, rounds: int) -> None:
        """`model` is the live federation: it holds each round's parameters. Do not change it."""
        self.setting = setting
        self.model = model
        self.rounds = rounds
        self.state = {}

    def watched(self) -> Collection[str] | None:
        """The parameters whose gradients it reads, or None for all. Others may be left out."""
        return None

    @abstractmethod
    def observe(self, observation: Observation) -> None: ...

    def has_seen_enough(self) -> bool:
        """Whether the remaining rounds may be skipped."""
        return False

    def refine(self) -> bool:
        """Do a few seconds of the work that follows the last round. False if none was left."""
        return False

    def share_refined(self) -> float:
        """How much of that work is done, from 0 to 1."""
        return 1.0

    @abstractmethod
    def recovery(self) -> Recovery: ...

    def states(self) -> dict[str, State]:
        return {"inversion": self.state}


def require_finite(values: Tensor, fix: str) -> None:
    if not torch.isfinite(values).all():
        raise Diverged(f"The inversion diverged: its values are no longer finite. {fix}")
