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
    """What an inversion has made of the rounds so far.

    Args:
        images: (N, channels, height, width), in [0, 1].
        ordered: Whether row n claims to be image n. If not, the scoring pairs them.
        labels: Each row's class, if the inversion recovers it.
        findings: A sentence for each of the method's conditions that failed.
        metrics: The method's own figures, for the record.
    """

    images: Tensor
    ordered: bool
    labels: Tensor | None = None
    findings: tuple[str, ...] = ()
    metrics: dict[str, float] = field(default_factory=dict)


class Inversion(ABC):
    """An attack that rebuilds the private samples from the gradients that the server sees.

    The caller runs `check`, `start`, `observe` for each round, then `refine` until it is done.
    Whatever must survive a kill goes in the dictionaries of `states`.

    Attributes:
        notes: A sentence for each departure from the method's paper.
    """

    notes: tuple[str, ...] = ()
    setting: Setting
    model: Federation
    rounds: int
    state: State

    @abstractmethod
    def default_rounds(self, setting: Setting) -> int:
        """How many rounds to watch, unless the user says."""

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
    def observe(self, observation: Observation) -> None:
        """Take in one round, before the model is updated."""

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
    def recovery(self) -> Recovery:
        """The best answer so far. It is asked for after every epoch, too."""

    def states(self) -> dict[str, State]:
        """What a checkpoint saves. On resuming, these dictionaries are refilled in place."""
        return {"inversion": self.state}


def require_finite(values: Tensor, fix: str) -> None:
    if not torch.isfinite(values).all():
        raise Diverged(f"The inversion diverged: its values are no longer finite. {fix}")
