"""The cut layer: the one place where messages cross, are defended, and are overheard."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Generator, Tensor

from vfl_repro.federation.modules import Federation
from vfl_repro.support.randomness import torch_stream

Gradients = dict[str, Tensor]
Value = TypeVar("Value", Tensor, Gradients)
SERVER = None


class Batch(NamedTuple):
    """A round, numbered from 0: each client's share of the `samples`, and their labels."""

    round: int
    samples: Tensor
    features: Sequence[Tensor]
    labels: Tensor


@dataclass(frozen=True)
class Message(Generic[Value]):
    """`client` sent or received it. `samples` is None if a defence hides them."""

    round: int
    client: int | None
    samples: Tensor | None
    value: Value


class TrainingDefense:
    """Changes no message. A subclass draws only from `generator`, which no listener can replay."""

    hides_indices = False

    def protect_embedding(self, embedding: Tensor, generator: Generator) -> Tensor:
        return embedding

    def protect_gradient(self, gradient: Tensor, labels: Tensor, generator: Generator) -> Tensor:
        return gradient

    def protect(self, gradients: Gradients, generator: Generator) -> Gradients:
        """The parameters' gradients, by name."""
        return gradients


class Listener:
    """Hears copies of what its `party` sees: a client, numbered from 0, or the server."""

    party: int | None = SERVER

    def on_embedding(self, message: Message[Tensor]) -> None:
        """Goes up from a client."""

    def on_gradient(self, message: Message[Tensor]) -> None:
        """Comes down to a client: the loss's gradient with respect to its embeddings."""

    def on_parameter_gradients(self, message: Message[Gradients]) -> None:
        """Only the server hears these."""


class Exchange:
    """`seed` is the defender's own."""

    def __init__(
        self,
        defense: TrainingDefense | None = None,
        listeners: Sequence[Listener] = (),
        seed: int = 0,
    ) -> None:
        self.defense, self.listeners, self.seed = defense or TrainingDefense(), listeners, seed

    def play(
        self, federation: Federation, batch: Batch, wanted: Collection[str] | None = None
    ) -> tuple[Message[Gradients], Tensor]:
        """The parameters' gradients as sent, or only the `wanted` ones, and the batch's loss."""
        parameters = {
            name: parameter
            for name, parameter in federation.named_parameters()
            if parameter.requires_grad and (wanted is None or name in wanted)
        }
        generator = torch_stream(self.seed, "cut", batch.round)
        # The hooks last for this round only, so that the model never leads back to the batch.
        with ExitStack() as hooks:
            for client, bottom in enumerate(federation.bottoms):
                hook = partial(self._send_up, batch, client, generator)
                hooks.enter_context(bottom.register_forward_hook(hook))
            loss = federation.training_step((batch.features, batch.labels))
        values = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
        gradients = {name: one.contiguous() for name, one in zip(parameters, values, strict=True)}
        gradients = self.defense.protect(gradients, torch_stream(self.seed, "noise", batch.round))
        for listener in self._hearing(SERVER):
            copies = {name: value.clone() for name, value in gradients.items()}
            listener.on_parameter_gradients(self._message(batch, SERVER, copies))
        return self._message(batch, SERVER, gradients), loss.detach()

    def _send_up(self, batch: Batch, client: int, generator: Generator, *call: Tensor) -> Tensor:
        sent = self.defense.protect_embedding(call[-1], generator)
        for listener in self._hearing(client):
            listener.on_embedding(self._message(batch, client, sent.detach().clone()))
        if sent.requires_grad:
            sent.register_hook(partial(self._send_down, batch, client, generator))
        return sent

    def _send_down(self, batch: Batch, client: int, generator: Generator, true: Tensor) -> Tensor:
        sent = self.defense.protect_gradient(true, batch.labels, generator)
        for listener in self._hearing(client):
            listener.on_gradient(self._message(batch, client, sent.clone()))
        return sent

    def _hearing(self, client: int | None) -> list[Listener]:
        return [listener for listener in self.listeners if listener.party in (SERVER, client)]

    def _message(self, batch: Batch, client: int | None, value: Value) -> Message[Value]:
        samples = None if self.defense.hides_indices else batch.samples.clone()
        return Message(batch.round, client, samples, value)
