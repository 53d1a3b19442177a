"""What a party can do to protect itself in training: change a message, a loss or the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor, nn

from vfl_repro.data.types import VerticalData
from vfl_repro.federation.modules import Federation

Gradients = dict[str, Tensor]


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


class TrainingDefense:
    """Changes nothing. Clients are numbered from 0.

    A subclass draws only from `generator`, which no listener can replay. What it learns from
    round to round belongs in the federation (see `adapt`), or a resumed training would lose it.
    """

    hides_indices = False
    sends_gradients = True
    # By default the epoch with the best validation accuracy is kept.
    keeps_last_epoch = False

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
