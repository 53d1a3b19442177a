"""The server's watch on a training: whose embeddings jump from one epoch to the next?"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.linalg import norm
from torch import Tensor

from vfl_repro.federation.exchange import Listener, Message
from vfl_repro.support.randomness import torch_stream

WIDEST = 64  # a wider embedding is projected to this, which keeps distances about as they are
# A row jumps if it moves this far, as a share of its distances from the centre before and after,
FAR = 0.4
# and, for one of these quantiles, so many times as far as the row there. The lower ones serve
# where more rows are poisoned than lie above the higher.
TIMES = {0.98: 1.55, 0.9: 2.4, 0.5: 5.0}
# A client is suspect if in some epoch this many of its rows jump, and this share of them.
FEWEST_ROWS = 4
LEAST_SHARE = 0.002


class Monitor(Listener):
    """A listener at the server, which compares each row's embedding with that of the epoch before.

    An honest bottom changes slowly. A row that is swapped for another jumps.

    Args:
        clients: Their number.
        rows: The number of training rows.
        epochs: Of the training.

    Attributes:
        jumps: (epochs, clients): how many rows jumped.
    """

    def __init__(self, clients: int, rows: int, epochs: int) -> None:
        self.rows = rows
        self.jumps = torch.zeros(epochs, clients, dtype=torch.int64)
        self._heard: list[list[Message[Tensor]]] = [[] for _ in range(clients)]
        self._counts = [0] * clients
        self._before: dict[int, _Epoch] = {}

    def on_embedding(self, message: Message[Tensor]) -> None:
        client = message.client
        assert client is not None
        self._heard[client].append(_narrowed(message))
        self._counts[client] += len(message.value)
        epochs, rest = divmod(self._counts[client], self.rows)
        if not rest:
            self._compare(client, epochs - 1)

    def _compare(self, client: int, epoch: int) -> None:
        now = _Epoch.of(self._heard[client])
        self._heard[client] = []
        if client in self._before:
            self.jumps[epoch, client] = _jumps(self._before[client], now)
        self._before[client] = now


class _Epoch(NamedTuple):
    """For each row in turn: its embedding less the mean, and the number of its batch."""

    embeddings: np.ndarray
    batches: np.ndarray

    @classmethod
    def of(cls, messages: list[Message[Tensor]]) -> Self:
        order = np.concatenate([np.asarray(message.samples) for message in messages]).argsort()
        embeddings = torch.cat([message.value for message in messages]).float().cpu().numpy()
        sizes = [len(message.value) for message in messages]
        batches = np.repeat(np.arange(len(messages)), sizes)
        return cls(embeddings[order] - embeddings.mean(0), batches[order])


def _jumps(before: _Epoch, now: _Epoch) -> int:
    lengths = norm(before.embeddings, axis=1) + norm(now.embeddings, axis=1)
    moves = norm(now.embeddings - before.embeddings, axis=1) / lengths.clip(1e-12)
    # Under batch norm one extreme row moves all of its batch, so a row is set against its batches.
    means = [
        (np.bincount(batches, moves) / np.bincount(batches))[batches]
        for batches in (before.batches, now.batches)
    ]
    relative = moves / np.maximum(*means).clip(1e-12)
    limit = min(np.quantile(relative, list(TIMES)) * list(TIMES.values()))
    return int(((moves > FAR) & (relative > limit)).sum())


def _narrowed(message: Message[Tensor]) -> Message[Tensor]:
    width = message.value.shape[1]
    if width <= WIDEST:
        return message
    projected = message.value @ _projection(width).to(message.value)
    return replace(message, value=projected)


@cache
def _projection(width: int) -> Tensor:
    return torch.randn(width, WIDEST, generator=torch_stream(0, "monitor"))


def suspect(jumps: Tensor, rows: int) -> int | None:
    """The client with the most `jumps` in one epoch, if those are enough for an alarm."""
    most = jumps.amax(0)
    return int(most.argmax()) if most.max() >= max(FEWEST_ROWS, LEAST_SHARE * rows) else None
