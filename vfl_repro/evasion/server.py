"""The server that an attacker queries. A defence is a server that answers differently."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from vfl_repro.evasion.top import Inputs, Queries, Top


class Server:
    """The undefended server, and the base of every defence against evasion.

    A defence overrides `reply`, or `scores` if a white-box attack should see through the change.
    The base takes no arguments.

    Attributes:
        randomised: Set it if replies are random, and draw them from `generator`.
        top: Gives the log-probabilities of (rows, width) joined embeddings. `deploy` sets it.
        generator: On the model's device. `deploy` sets it.
    """

    randomised: ClassVar[bool] = False
    top: Top
    generator: torch.Generator

    def deploy(self, top: Top, training: Callable[[], Tensor], generator: torch.Generator) -> None:
        """Called once, before any query.

        Args:
            top: The model's top.
            training: Gives clean joined embeddings of training samples, to calibrate on.
            generator: The source of all the server's random draws.
        """
        self.top = top
        self.generator = generator

    def begin(self, inputs: Inputs) -> None:
        """Called before new samples arrive. Forget whatever was kept about earlier ones."""

    def scores(self, queries: Queries) -> Tensor:
        """Log-probabilities, (rows, classes), that a white-box attack can differentiate."""
        return queries.scores()

    def reply(self, queries: Queries) -> Tensor:
        """The log-probabilities that the attacker sees; a row of NaN is a refusal."""
        return self.scores(queries)

    def certified_model(self) -> nn.Module | None:
        """What to bound in the top's place, if a module of the joined embeddings decides instead.

        It is asked only of a class that defines it, so a subclass must say so again.
        """
        return None

    @property
    def is_undefended(self) -> bool:
        return type(self) is Server

    @property
    def may_read_training_data(self) -> bool:
        """Whether its class has a `deploy` of its own."""
        return type(self).deploy is not Server.deploy

    @property
    def can_be_certified(self) -> bool:
        """Whether its very class says, by `certified_model`, what decides."""
        return "certified_model" in vars(type(self))

    @property
    def lets_the_top_decide(self) -> bool:
        """Whether it only changes what the reply tells of the top's decision."""
        return self.can_be_certified and type(self).certified_model is Server.certified_model

    @property
    def is_known_to_repeat(self) -> bool:
        """Whether the same honest query surely gets the same class. A user's server may not."""
        return not self.randomised and type(self).__module__.startswith("vfl_repro.")


def decisions(server: Server, embeddings: Tensor, chunk: int) -> Tensor:
    """The class that the server gives each honest sample."""
    parts = []
    for clean in embeddings.split(chunk):
        no_columns = torch.arange(0, device=clean.device)
        inputs = Inputs(server.top, clean, no_columns, fast=False)
        server.begin(inputs)
        samples = torch.arange(len(clean), device=clean.device)
        queries = Queries(inputs, samples, offsets=clean[:, None, :0])
        parts.append(server.reply(queries).argmax(1))
    return torch.cat(parts)
