"""What a party can do to protect itself in training: change a message, a loss or the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Generator, Tensor, nn

from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.decision import Decision
from vfl_repro.federation.modules import Federation

if TYPE_CHECKING:
    from vfl_repro.federation.trained import TrainedModel

Gradients = dict[str, Tensor]
ABSTAIN = -1  # in the place of a class


@dataclass(frozen=True)
class Plan:
    """A training about to start. `rounds` counts all epochs' batches."""

    data: VerticalData
    epochs: int
    rounds: int
    widths: tuple[int, ...]


@dataclass(frozen=True)
class Received:
    """What the server holds in a round, numbered from 0: an embedding from each client."""

    round: int
    embeddings: Sequence[Tensor]
    labels: Tensor


@dataclass(frozen=True)
class Guarantee:
    """Differential privacy for one row's secret, over the whole training.

    Args:
        epsilon: The privacy loss, or None if there is no guarantee.
        terms: What it covers, or why there is none.
        delta: The chance that the bound on the loss fails.
    """

    epsilon: float | None
    terms: str
    delta: float = 0.0


class Stage(IntEnum):
    """The order in which the parts of a combination act. Each builds on those before it."""

    PARTIES = 0
    BOTTOMS = 1
    HEADS = 2
    MESSAGES = 3
    TOP = 4
    TRAINING = 5
    CLIP = 6
    FILTER = 7


class TrainingDefense:
    """The base of every defence that acts in training. It changes nothing.

    Clients are numbered from 0. A subclass draws only from `generator`, which no listener can
    replay. What it learns from round to round belongs in the federation (see `adapt`), or a
    resumed training would lose it.

    Attributes:
        suits: What it can be measured on: "decisions", "labels", "features", "gradients" or
            "backdoor".
        protects: Which of those it is meant for, if it is meant for one.
        notes: Sentences for the record of each run under it.
        stage: When it acts among the parts of a combination.
        loss_is_optional: Whether its loss gives way to another part's.
        keeps_clients_apart: Whether nothing that one client sends reaches another's model by it.
    """

    suits: ClassVar[tuple[str, ...]] = ("labels", "features")
    protects: str | None = None
    notes: tuple[str, ...] = ()
    hides_indices = False
    sends_gradients = True
    # By default the epoch with the best validation accuracy is kept.
    keeps_last_epoch = False
    abstains = False  # if so, a party that cheats can take away the answer of a proved row
    stops_early = False  # if so, the best epoch is kept whatever another part prefers
    replaces_top = False
    needs_attacker = False  # whether it trains against the parties that are not trusted
    stage = Stage.MESSAGES
    loss_is_optional = False
    keeps_clients_apart = False

    @property
    def parts(self) -> tuple["TrainingDefense", ...]:
        """The single defences that it is made of."""
        return (self,)

    @property
    def title(self) -> str:
        return type(self).__name__

    def clash_with(self, other: "TrainingDefense") -> str | None:
        """Why the two cannot be combined, if it knows a reason."""
        return None

    def keeps_promise_with(self, other: "TrainingDefense") -> bool:
        """Whether its ε or its proof still holds in a combination with `other`."""
        return False

    def aimed_at(self, asset: str) -> Self:
        """The defence as it acts for one of `suits`."""
        return self

    def against(self, threat: Any, names: Sequence[str]) -> Self:
        """The defence as it acts against an evasion `Threat`, among clients with these names."""
        return self

    def deciding(self, decision: Decision) -> Self:
        """The defence as it trains a model that will decide in this way."""
        if decision.threshold is not None and self.overrides("answers"):
            raise UserError(
                f"The defence {type(self).__name__} decides by a rule of its own, which takes no "
                "threshold. Leave the threshold out, or choose another defence."
            )
        return self

    def leaves(self, threat: Any, names: Sequence[str]) -> tuple[Any, Sequence[str]]:
        """The threat and the clients that later parts meet. None is no threat at all."""
        return threat, names

    def scheduled(self, model: "TrainedModel", data: VerticalData) -> "TrainedModel":
        """`model`, with the batches and the length that the defence needs."""
        return model

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        """The federation to train. Modules added to it are trained, cached and frozen with it."""
        return federation

    def protect_labels(self, labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """What stands for a split's labels in the whole training, and in choosing the epoch."""
        return labels

    def protect_embedding(self, embedding: Tensor, client: int, generator: Generator) -> Tensor:
        """In training, and in predictions made through the exchange."""
        return embedding

    def client_loss(self, features: Tensor, embedding: Tensor, client: int) -> Tensor | None:
        """A term that the client minimises at home, before it protects its embedding."""
        return None

    def loss(self, top: nn.Module, received: Received, generator: Generator) -> Tensor:
        """The server's loss. If this is not overridden, the federation's own is used."""
        logits = top(torch.cat(list(received.embeddings), dim=1))
        return nn.functional.cross_entropy(logits, received.labels)

    def protect_gradient(
        self, gradient: Tensor, labels: Tensor, client: int, generator: Generator
    ) -> Tensor:
        """The gradient of the server's loss with respect to a client's embeddings."""
        return gradient

    def differentiate(
        self,
        federation: Federation,
        features: Sequence[Tensor],
        labels: Tensor,
        generator: Generator,
    ) -> tuple[Gradients, Tensor] | None:
        """The parameters' gradients and the loss, if the defence must compute them in its own way.

        No listener then hears the cut.
        """
        return None

    def protect(self, gradients: Gradients, generator: Generator) -> Gradients:
        """The parameters' gradients, by name."""
        return gradients

    def deployed(self, top: nn.Module) -> nn.Module:
        """The trained top, less what only training needed."""
        return top

    def calibrated(self, top: nn.Module, sent: Callable[[], Sequence[Tensor]]) -> nn.Module:
        """The deployed top, fitted to what each client has `sent` for the training rows."""
        return top

    def answers(self, top: nn.Module, embeddings: Tensor) -> Tensor:
        """The class that the trained server gives each row of joined embeddings, or `ABSTAIN`."""
        return top(embeddings).argmax(1)

    def proved(self, top: nn.Module, embeddings: Tensor, party: int) -> Tensor | None:
        """The rows that get no other class, whatever `party` does in training and in prediction.

        None if the defence proves nothing about a training in which a party cheats.
        """
        return None

    def guarantee(self) -> Guarantee | None:
        """Asked after the training."""
        return None

    def guarantee_for(self, secret: str | None) -> Guarantee | None:
        """Its guarantee, unless that is for another secret."""
        return self.guarantee() if self.protects in (None, secret) else None

    def overrides(self, method: str) -> bool:
        """Whether its class has its own version of one of these methods."""
        return getattr(type(self), method) is not getattr(TrainingDefense, method)

    @property
    def filters(self) -> bool:
        """Whether it judges what a client sends, which an attack must be adapted to."""
        return self.overrides("calibrated")

    @property
    def can_be_audited(self) -> bool:
        """Whether the trained model holds all of it, and listeners can hear its training."""
        return not (self.overrides("protect_embedding") or self.overrides("differentiate"))


def defense_for(asset: str, defense: object, refusal: str) -> TrainingDefense:
    """`defense` aimed at `asset`. `refusal` is the message if it does not suit that."""
    if defense is None:
        return TrainingDefense()
    if not isinstance(defense, TrainingDefense) or asset not in defense.suits:
        raise UserError(refusal)
    return defense.aimed_at(asset)
