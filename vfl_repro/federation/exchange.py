"""The cut layer: the one place where messages cross, are defended, and are overheard."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Generator, Tensor

from vfl_repro.federation.defense import Gradients, Received, TrainingDefense
from vfl_repro.federation.modules import Federation
from vfl_repro.support.checkpoint import State
from vfl_repro.support.randomness import torch_stream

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


class Listener:
    """Hears copies of what its `party` sees: a client, numbered from 0, or the server."""

    party: int | None = SERVER

    def on_embedding(self, message: Message[Tensor]) -> None:
        """Goes up from a client."""

    def on_gradient(self, message: Message[Tensor]) -> None:
        """Comes down to a client: the loss's gradient with respect to its embeddings."""

    def on_parameter_gradients(self, message: Message[Gradients]) -> None:
        """Only the server hears these."""

    def state(self) -> State:
        """All that it has kept, for a training that resumes."""
        return {}

    def restore(self, state: State) -> None:
        pass


@dataclass
class _Round:
    batch: Batch
    generator: Generator
    client_losses: list[Tensor] = field(default_factory=list)
    # Embeddings whose gradient a listener awaits, though no parameter may need it.
    overheard: list[Tensor] = field(default_factory=list)


class Exchange:
    """`seed` is the defender's own. Listeners know sample n as `numbering[n]`, if that is given."""

    def __init__(
        self,
        defense: TrainingDefense | None = None,
        listeners: Sequence[Listener] = (),
        seed: int = 0,
        numbering: Tensor | None = None,
    ) -> None:
        self.defense, self.listeners, self.seed = defense or TrainingDefense(), listeners, seed
        self.numbering = numbering

    def play(
        self, federation: Federation, batch: Batch, wanted: Collection[str] | None = None
    ) -> tuple[Message[Gradients], Tensor]:
        """The parameters' gradients as sent, or only the `wanted` ones, and the server's loss."""
        parameters = {
            name: parameter
            for name, parameter in federation.named_parameters()
            if parameter.requires_grad and (wanted is None or name in wanted)
        }
        if not self.listeners and type(self.defense) is TrainingDefense:
            # Nothing happens at the cut, and its hooks and generators would slow a small model.
            loss = federation.training_step((batch.features, batch.labels))
            return self._message(batch, SERVER, _gradients(loss, parameters)), loss.detach()
        noise = torch_stream(self.seed, "noise", batch.round)
        own = self.defense.differentiate(federation, batch.features, batch.labels, noise)
        gradients, loss = own or self._cross_the_cut(federation, batch, parameters)
        gradients = self.defense.protect(gradients, noise)
        for listener in self._hearing(SERVER):
            copies = {name: value.clone() for name, value in gradients.items()}
            listener.on_parameter_gradients(self._message(batch, SERVER, copies))
        return self._message(batch, SERVER, gradients), loss.detach()

    @contextmanager
    def predicting(self, federation: Federation, occasion: str) -> Iterator[None]:
        """Meanwhile the bottoms send defended embeddings. Each `occasion` has its own noise."""
        generator = torch_stream(self.seed, f"predicting {occasion}")

        def send(client: int, embedding: Tensor) -> Tensor:
            return self.defense.protect_embedding(embedding, client, generator)

        with _at_the_cut(federation, send):
            yield

    def _cross_the_cut(
        self, federation: Federation, batch: Batch, parameters: Mapping[str, Tensor]
    ) -> tuple[Gradients, Tensor]:
        now = _Round(batch, torch_stream(self.seed, "cut", batch.round))
        with _at_the_cut(federation, partial(self._send_up, now)):
            if type(self.defense).loss is TrainingDefense.loss:
                loss = federation.training_step((batch.features, batch.labels))
            else:
                received = Received(batch.round, federation.embed(batch.features), batch.labels)
                loss = self.defense.loss(federation.top, received, now.generator)
        return _gradients(sum(now.client_losses, loss), parameters, now.overheard), loss

    def _send_up(self, now: _Round, client: int, embedding: Tensor) -> Tensor:
        own_loss = self.defense.client_loss(now.batch.features[client], embedding, client)
        if own_loss is not None:
            now.client_losses.append(own_loss)
            # A node of its own, so that the gradient that comes down leaves this term out.
            embedding = embedding.clone()
        sent = self.defense.protect_embedding(embedding, client, now.generator)
        listeners = self._hearing(client)
        for listener in listeners:
            listener.on_embedding(self._message(now.batch, client, sent.detach().clone()))
        if not self.defense.sends_gradients:
            return sent.detach()
        if listeners and not sent.requires_grad:
            sent = sent.detach().requires_grad_()
            now.overheard.append(sent)
        if sent.requires_grad:
            sent.register_hook(partial(self._send_down, now.batch, client, now.generator))
        return sent

    def _send_down(self, batch: Batch, client: int, generator: Generator, true: Tensor) -> Tensor:
        sent = self.defense.protect_gradient(true, batch.labels, client, generator)
        for listener in self._hearing(client):
            listener.on_gradient(self._message(batch, client, sent.clone()))
        return sent

    def _hearing(self, client: int | None) -> list[Listener]:
        return [listener for listener in self.listeners if listener.party in (SERVER, client)]

    def _message(self, batch: Batch, client: int | None, value: Value) -> Message[Value]:
        if self.defense.hides_indices:
            return Message(batch.round, client, None, value)
        samples = batch.samples.clone() if self.numbering is None else self.numbering[batch.samples]
        return Message(batch.round, client, samples, value)


def _gradients(
    loss: Tensor, parameters: Mapping[str, Tensor], also: Sequence[Tensor] = ()
) -> Gradients:
    values = torch.autograd.grad(loss, [*parameters.values(), *also], materialize_grads=True)
    return {name: one.contiguous() for name, one in zip(parameters, values, strict=False)}


@contextmanager
def _at_the_cut(federation: Federation, send: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    """The hooks do not last, so that the model never leads back to a batch or a defence."""

    def hook(client: int, *call: Any) -> Tensor:
        return send(client, call[-1])

    with ExitStack() as hooks:
        for client, bottom in enumerate(federation.bottoms):
            hooks.enter_context(bottom.register_forward_hook(partial(hook, client)))
        yield
