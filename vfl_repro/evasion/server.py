"""The server that an attacker queries. A defence is a server that answers differently."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from vfl_repro.evasion.top import Inputs, Queries, Top


class Server:
    """The undefended server, and the base of every defence against evasion.

    A defence overrides `reply`. If its replies are random, it sets `randomised` and draws from
    `self.generator`.
    """

    randomised: ClassVar[bool] = False
    top: Top
    generator: torch.Generator

    def deploy(self, top: Top, training: Callable[[], Tensor], generator: torch.Generator) -> None:
        """Called once. `training()` gives clean embeddings of training samples."""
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


def decisions(server: Server, embeddings: Tensor, chunk: int) -> Tensor:
    """The class that the server gives each honest sample."""
    parts = []
    for clean in embeddings.split(chunk):
        nothing = torch.arange(0, device=clean.device)
        inputs = Inputs(server.top, clean, nothing, fast=False)
        server.begin(inputs)
        samples = torch.arange(len(clean), device=clean.device)
        parts.append(server.reply(Queries(inputs, samples, clean[:, None, :0])).argmax(1))
    return torch.cat(parts)
