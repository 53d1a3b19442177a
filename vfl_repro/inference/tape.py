"""A listener that keeps one kind of a client's messages, from every epoch."""

import torch
from torch import Tensor

from vfl_repro.errors import UserError
from vfl_repro.federation.exchange import Listener, Message
from vfl_repro.support.checkpoint import State

MAX_TAPE_BYTES = 2 * 2**30


class Tape(Listener):
    """`values` is (epochs, rows, width), and `rounds` says when each was sent.

    It keeps the `gradients` that come down to client `party`, or else the embeddings that go up.
    """

    def __init__(self, party: int, epochs: int, rows: int, gradients: bool) -> None:
        self.party, self.keeps_gradients = party, gradients
        _require_room(epochs, rows, 1)
        self.values = torch.zeros(epochs, rows, 0)
        self.rounds = torch.zeros(epochs, rows, dtype=torch.int32)
        self._times_heard = torch.zeros(rows, dtype=torch.int64)

    def on_embedding(self, message: Message[Tensor]) -> None:
        if not self.keeps_gradients:
            self._keep(message)

    def on_gradient(self, message: Message[Tensor]) -> None:
        if self.keeps_gradients:
            self._keep(message)

    def _keep(self, message: Message[Tensor]) -> None:
        rows = message.samples
        if rows is None:
            raise UserError(
                "This defence hides which rows a batch holds, but a client must know them to embed "
                "them, and the server to label them. Use another defence."
            )
        if not self.values.shape[2]:
            self._make_room(message.value.shape[1])
        epochs = self._times_heard[rows]
        self.values[epochs, rows] = message.value.to("cpu", torch.float32)
        self.rounds[epochs, rows] = message.round
        self._times_heard[rows] = epochs + 1

    def _make_room(self, width: int) -> None:
        epochs, rows = self.rounds.shape
        _require_room(epochs, rows, width)
        self.values = torch.zeros(epochs, rows, width)

    @property
    def epochs_heard(self) -> int:
        return int(self._times_heard.min())

    def state(self) -> State:
        return {"values": self.values[: self.epochs_heard], "rounds": self.rounds}

    def restore(self, state: State) -> None:
        heard, _, width = state["values"].shape
        self._make_room(width)
        self.values[:heard], self.rounds = state["values"], state["rounds"]
        self._times_heard.fill_(heard)


def _require_room(epochs: int, rows: int, width: int) -> None:
    size = 4 * epochs * rows * (width + 1)
    if size > MAX_TAPE_BYTES:
        raise UserError(
            f"Keeping the messages of {rows:,} rows for {epochs:,} epochs would take "
            f"{size / 2**30:,.1f} GiB or more, and the limit is {MAX_TAPE_BYTES / 2**30:g} GiB. "
            "Lower model.epochs, dataset.samples or the embedding's width."
        )
