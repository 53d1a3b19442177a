"""What is audited. The command and the Python call each supply a subject."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from vfl_repro.auditing.leaks import Training
from vfl_repro.data.types import Client, Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.evasion.defenses.hardening import Hardening
from vfl_repro.evasion.top import Top
from vfl_repro.evasion.victim import Victim, make_victim
from vfl_repro.evasion.worst_case import UnsoundError
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.exchange import Exchange
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.inference.trial import defenders_seed
from vfl_repro.support.runtime import full_precision

Defense = TrainingDefense | None


@dataclass(frozen=True)
class Fix:
    """A defence as a user would ask for it: its `name` in the config, or its `kind` in Python."""

    name: str
    kind: type
    advice: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    def make(self) -> Any:
        return self.kind(**self.settings)

    @property
    def overrides(self) -> list[str]:
        return [f"defense={self.name}", *(f"defense.{k}={v}" for k, v in self.settings.items())]


def auditable(defense: object) -> Defense:
    if defense is None or (isinstance(defense, TrainingDefense) and defense.can_be_audited):
        return defense
    raise UserError(
        f"An audit cannot take the defence {type(defense).__name__}. It takes those that change "
        "the trained model and add no noise to its answers, such as certified_training, "
        "bounded_vote, no_gradients, narrow or clipped_noise. Measure this one in its own "
        "study: evasion, inference or leakage."
    )


def reason_for(error: UserError | RuntimeError) -> str:
    """Why a part cannot be done. torch raises the second for a model that predicts but cannot
    train, which must not cost the other parts.
    """
    if isinstance(error, UnsoundError):
        raise error
    first_line = str(error).strip().partition("\n")[0]
    return str(error) if isinstance(error, UserError) else f"It failed in torch: {first_line}"


class Subject(ABC):
    """`notes` gathers what making its models brings up."""

    clients: tuple[Client, ...]
    class_names: tuple[str, ...]
    device: torch.device
    notes: list[str]
    architecture: dict[str, Any] | None = None  # of a built-in model, for its export

    @abstractmethod
    def victim(self, defense: Hardening | None, fix: Fix | None = None) -> Victim:
        """The model on the test samples. With a `fix`, as the command for that would train it."""

    @abstractmethod
    def validation(self) -> Split:
        """Samples on which to choose a defence. Raises `UserError` if none can be trained."""

    @abstractmethod
    def trainable(self) -> tuple[TrainedModel, VerticalData]:
        """What a listener can hear being trained. Raises `UserError` if nothing can."""

    @abstractmethod
    def command(self, fix: Fix, threat: Mapping[str, Any]) -> str:
        """How to audit again with this defence, and these changes to the threat."""

    def defended(self, defense: Defense, seed: int) -> Victim:
        if defense is None or isinstance(defense, Hardening):
            return self.victim(defense)
        model, data = self.trainable()
        trained = model.federation(
            data, self.device, Exchange([defense], seed=defenders_seed(seed))
        )
        self.notes += model.notes()
        with full_precision():
            bottoms = list(trained.bottoms)
            top = Top(trained.top)
            return make_victim(
                bottoms, top, data.test, data.train.features, data.clients, self.device
            )

    def training_under(self, defense: Defense) -> Training:
        model, data = self.trainable()
        defense = defense or TrainingDefense()
        return defense.scheduled(model, data), data, defense
