"""The cut layer: the one place where messages cross, are defended, overheard and altered."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Generator, Tensor

from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.federation.defense import Gradients, Received, TrainingDefense
from vfl_repro.federation.modules import Federation
from vfl_repro.support.checkpoint import State
from vfl_repro.support.randomness import stream_seed, torch_stream
from vfl_repro.support.runtime import seeded

Value = TypeVar("Value", Tensor, Gradients)
SERVER = None
MISSPELT = 0.9  # how alike a method's name is to the one that was meant


class Batch(NamedTuple):
    """A round, numbered from 0: each client's share of the `samples`, and their labels."""

    round: int
    samples: Tensor
    features: Sequence[Tensor]
    labels: Tensor


@dataclass(frozen=True)
class Message(Generic[Value]):
    """What a party holds in one round.

    Args:
        round: The round, numbered from 0 over all epochs.
        client: Who sent or received it, numbered from 0. None is the server.
        samples: Which training rows it is about, or None if a defence hides that.
        value: A tensor with a row for each sample, or the parameters' gradients by name.
    """

    round: int
    client: int | None
    samples: Tensor | None
    value: Value


class Listener:
    """Hears copies of what its `party` sees: a client, numbered from 0, or None for the server."""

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
        """Take up what `state` returned."""


class Actor(Listener):
    """A client that cheats in training: it changes its own batch and messages, and no other's.

    Each method gets a copy of the honest value, and returns what to use in its place.

    Args:
        party: The client, numbered from 0.
        budget: How many training rows it may alter over the whole training. None is all of them.
            The exchange stops a training in which it alters more.
    """

    party: int
    budget: int | None = None

    def __init__(self, party: int, budget: int | None = None) -> None:
        self.party = party
        self.budget = budget

    def change_features(self, message: Message[Tensor]) -> Tensor:
        """What its bottom model takes."""
        return message.value

    def change_embedding(self, message: Message[Tensor]) -> Tensor:
        """What it sends to the server."""
        return message.value

    def change_gradient(self, message: Message[Tensor]) -> Tensor:
        """What its bottom model learns from."""
        return message.value


@dataclass
class _Round:
    batch: Batch
    generator: Generator
    client_losses: list[Tensor] = field(default_factory=list)
    # Embeddings whose gradient a listener awaits, though no parameter may need it.
    overheard: list[Tensor] = field(default_factory=list)


@dataclass
class _Account:
    """An actor's party and budget as they were at the start, and the rows that it has altered."""

    actor: Actor
    party: int
    budget: int | None
    altered: set[int] = field(default_factory=set)

    def charge(self, samples: Tensor, honest: Tensor, changed: Tensor) -> None:
        if self.budget is None:
            return
        self.altered.update(samples[rows_that_differ(honest, changed).cpu()].tolist())
        if len(self.altered) > self.budget:
            raise UserError(
                f"The client that cheats has altered {len(self.altered):,} training rows, and its "
                f"budget is {self.budget:,}. Return all other rows as they are."
            )


def rows_that_differ(first: Tensor, second: Tensor) -> Tensor:
    both_missing = first.isnan() & second.isnan()
    return ((first != second) & ~both_missing).reshape(len(first), -1).any(1)


class Exchange:
    """Plays the rounds of a training.

    Args:
        defenses: Each message passes through all of them, in this order.
        listeners: Those that overhear their party.
        seed: The defenders' own, from which their noise follows.
        numbering: If given, the parties know sample n as `numbering[n]`.
        actors: The clients that cheat. They listen too.
    """

    def __init__(
        self,
        defenses: Sequence[TrainingDefense] = (),
        listeners: Sequence[Listener] = (),
        seed: int = 0,
        numbering: Tensor | None = None,
        actors: Sequence[Actor] = (),
    ) -> None:
        self.defenses = [defense for defense in defenses if type(defense) is not TrainingDefense]
        self.actors = list(actors)
        listeners = list(listeners)
        _check_roles(listeners, self.actors)
        self._accounts = [_Account(actor, actor.party, actor.budget) for actor in self.actors]
        self.listeners = [*listeners, *self.actors]
        self.seed = seed
        self.numbering = numbering
        self._loss_of = self._only_one_with("loss")
        self._gradients_of = self._only_one_with("differentiate")
        if self._gradients_of and (len(self.defenses) > 1 or self.actors):
            raise UserError(
                f"{type(self._gradients_of).__name__} computes the gradients in its own way, so "
                "nothing else can act at the cut layer. Use it alone."
            )

    def _only_one_with(self, method: str) -> TrainingDefense | None:
        found = [defense for defense in self.defenses if defense.overrides(method)]
        if len(found) > 1:
            names = " and ".join(type(defense).__name__ for defense in found)
            raise UserError(f"{names} each have a `{method}` of their own. Use one of them.")
        return found[0] if found else None

    def play(
        self,
        federation: Federation,
        batch: Batch,
        wanted: Collection[str] | None = None,
        *,
        named: Mapping[str, Tensor] | None = None,
    ) -> tuple[Message[Gradients], Tensor]:
        """The parameters' gradients as sent, or only the `wanted` ones, and the server's loss.

        `named` are the federation's parameters, if the caller has them at hand.
        """
        parameters = {
            name: parameter
            for name, parameter in (named or dict(federation.named_parameters())).items()
            if parameter.requires_grad and (wanted is None or name in wanted)
        }
        if not self.listeners and not self.defenses:
            # Nothing happens at the cut, and its hooks and generators would slow a small model.
            loss = federation.training_step((batch.features, batch.labels))
            return self._message(batch, SERVER, _gradients(loss, parameters)), loss.detach()
        self._check_parties(len(batch.features))
        noise = self._stream("noise", batch.round)
        computed = None
        if self._gradients_of:
            differentiate = self._gradients_of.differentiate
            computed = differentiate(federation, batch.features, batch.labels, noise)
        gradients, loss = computed or self._cross_the_cut(federation, batch, parameters)
        for defense in self.defenses:
            gradients = defense.protect(gradients, noise)
        for listener in self._hearing(SERVER, "on_parameter_gradients"):
            copies = {name: value.clone() for name, value in gradients.items()}
            listener.on_parameter_gradients(self._message(batch, SERVER, copies))
        return self._message(batch, SERVER, gradients), loss.detach()

    def _stream(self, purpose: str, *steps: int) -> Generator:
        """Only defences draw from it, and seeding it takes time."""
        return torch_stream(self.seed, purpose, *steps) if self.defenses else Generator()

    def _check_parties(self, clients: int) -> None:
        for listener in self.listeners:
            is_server = listener.party is SERVER and not isinstance(listener, Actor)
            if not is_server and listener.party not in range(clients):
                raise UserError(
                    f"{type(listener).__name__} acts for client {listener.party}, but the clients "
                    f"are numbered from 0 to {clients - 1}."
                )

    @contextmanager
    def predicting(self, federation: Federation, occasion: str) -> Iterator[None]:
        """Meanwhile the bottoms send defended embeddings. Each `occasion` has its own noise."""
        generator = self._stream(f"predicting {occasion}")
        with _at_the_cut(federation, partial(self._protected, generator)):
            yield

    def _protected(self, generator: Generator, client: int, embedding: Tensor) -> Tensor:
        for defense in self.defenses:
            embedding = defense.protect_embedding(embedding, client, generator)
        return embedding

    def _cross_the_cut(
        self, federation: Federation, batch: Batch, parameters: Mapping[str, Tensor]
    ) -> tuple[Gradients, Tensor]:
        features = [
            self._altered("change_features", batch, client, share)
            for client, share in enumerate(batch.features)
        ]
        batch = batch._replace(features=features)
        now = _Round(batch, self._stream("cut", batch.round))
        with _at_the_cut(federation, partial(self._send_up, now)):
            if self._loss_of is None:
                loss = federation.training_step((features, batch.labels))
            else:
                received = Received(batch.round, federation.embed(features), batch.labels)
                loss = self._loss_of.loss(federation.top, received, now.generator)
        return _gradients(sum(now.client_losses, loss), parameters, now.overheard), loss

    def _send_up(self, now: _Round, client: int, embedding: Tensor) -> Tensor:
        features = now.batch.features[client]
        terms = [defense.client_loss(features, embedding, client) for defense in self.defenses]
        if own_losses := [term for term in terms if term is not None]:
            now.client_losses += own_losses
            # A node of its own, so that the gradient that comes down leaves these terms out.
            embedding = embedding.clone()
        sent = self._protected(now.generator, client, embedding)
        sent = self._altered("change_embedding", now.batch, client, sent)
        for listener in self._hearing(client, "on_embedding"):
            listener.on_embedding(self._message(now.batch, client, sent.detach().clone()))
        if not all(defense.sends_gradients for defense in self.defenses):
            return sent.detach()
        if self._hearing(client, "on_gradient") and not sent.requires_grad:
            sent = sent.detach().requires_grad_()
            now.overheard.append(sent)
        if sent.requires_grad:
            sent.register_hook(partial(self._send_down, now, client))
        return sent

    def _send_down(self, now: _Round, client: int, gradient: Tensor) -> Tensor:
        for defense in self.defenses:
            gradient = defense.protect_gradient(gradient, now.batch.labels, client, now.generator)
        for listener in self._hearing(client, "on_gradient"):
            listener.on_gradient(self._message(now.batch, client, gradient.clone()))
        return self._altered("change_gradient", now.batch, client, gradient)

    def _altered(self, method: str, batch: Batch, client: int, value: Tensor) -> Tensor:
        """`value`, once this client's actors have each had their turn."""
        for account in self._accounts:
            if account.party != client:
                continue
            # An actor's draws must not shift those of an honest client's dropout.
            with seeded(stream_seed(client, method, batch.round)):
                changed = getattr(account.actor, method)(
                    self._message(batch, client, value.clone())
                )
            if not isinstance(changed, Tensor) or changed.shape != value.shape:
                raise UserError(
                    f"{type(account.actor).__name__}.{method} must return a tensor of the shape "
                    f"that it gets, {tuple(value.shape)}."
                )
            changed = changed.to(value)
            account.charge(batch.samples, value, changed)
            value = changed
        return value

    def _hearing(self, client: int | None, method: str) -> list[Listener]:
        """Those that hear this client and have their own `method`. Copies for others cost time."""
        deaf = getattr(Listener, method)
        return [
            listener
            for listener in self.listeners
            if listener.party in (SERVER, client)
            and getattr(getattr(listener, method), "__func__", None) is not deaf
        ]

    def _message(self, batch: Batch, client: int | None, value: Value) -> Message[Value]:
        if any(defense.hides_indices for defense in self.defenses):
            return Message(batch.round, client, None, value)
        samples = batch.samples.clone() if self.numbering is None else self.numbering[batch.samples]
        return Message(batch.round, client, samples, value)


def _check_roles(listeners: Sequence[Listener], actors: Sequence[Actor]) -> None:
    """An attacker that is never called would make the model look safe."""
    for listener in listeners:
        if isinstance(listener, Actor):
            name = type(listener).__name__
            raise UserError(f"{name} would change nothing as a listener. Pass it in `actors`.")
    known = [name for name in dir(Actor) if name.startswith("change_")]
    for actor in actors:
        others = [name for name in dir(type(actor)) if name not in known and name[0] != "_"]
        for method in others:
            if get_close_matches(method, known, cutoff=MISSPELT):
                raise UserError(
                    f"{type(actor).__name__}.{method} is never called.{did_you_mean(method, known)}"
                )


def _gradients(
    loss: Tensor, parameters: Mapping[str, Tensor], also: Sequence[Tensor] = ()
) -> Gradients:
    values = torch.autograd.grad(loss, [*parameters.values(), *also], materialize_grads=True)
    return {name: value.contiguous() for name, value in zip(parameters, values, strict=False)}


@contextmanager
def _at_the_cut(federation: Federation, send: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    """The hooks do not last, so that the model never leads back to a batch or a defence."""

    def hook(client: int, *call: Any) -> Tensor:
        return send(client, call[-1])

    with ExitStack() as hooks:
        for client, bottom in enumerate(federation.bottoms):
            hooks.enter_context(bottom.register_forward_hook(partial(hook, client)))
        yield
