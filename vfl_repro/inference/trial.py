"""The private side: one training with a tape on it, and what the trained parties then hold."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from vfl_repro.data.types import Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import batch_count, embed, in_order, take
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.exchange import Exchange, Listener, Message
from vfl_repro.federation.subject import noise_of
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.support.cache import digest
from vfl_repro.support.checkpoint import Checkpoint, State
from vfl_repro.support.randomness import numpy_stream

MAX_TAPE_BYTES = 2 * 2**30
CURVE_POINTS = 10
SMALLER_TRAINING = "Lower model.epochs, dataset.samples or the embedding's width."


class Tape(Listener):
    """`values` is (epochs, rows, width), and `rounds` says when each was sent.

    It keeps the `gradients` that come down to client `party`, or else the embeddings that go up.
    """

    def __init__(self, party: int, epochs: int, rows: int, gradients: bool) -> None:
        self.party = party
        self.keeps_gradients = gradients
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

    def fill(self, rows: np.ndarray, rounds: np.ndarray, values: np.ndarray) -> None:
        """Take a whole training's messages, in the order of time, with one or more for each row.

        There are as many epochs as any row has messages. A row with fewer repeats some, evenly, so
        that no message is lost.
        """
        times = np.bincount(rows)
        epochs = int(times.max())
        _require_room(epochs, len(times), values.shape[1], "Record a sample of the rows.")
        firsts = np.cumsum(times) - times
        places = firsts + np.arange(epochs)[:, None] * times // epochs
        chosen = np.argsort(rows, kind="stable")[places]
        self.values = torch.from_numpy(values[chosen])
        self.rounds = torch.from_numpy(rounds[chosen].astype(np.int32))
        self._times_heard.fill_(epochs)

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
        self.values[:heard] = state["values"]
        self.rounds = state["rounds"]
        self._times_heard.fill_(heard)


def _require_room(epochs: int, rows: int, width: int, fix: str = SMALLER_TRAINING) -> None:
    size = 4 * epochs * rows * (width + 1)
    if size > MAX_TAPE_BYTES:
        raise UserError(
            f"Keeping the messages of {rows:,} rows for {epochs:,} epochs would take "
            f"{size / 2**30:,.1f} GiB or more, and the limit is {MAX_TAPE_BYTES / 2**30:g} GiB. "
            f"{fix}"
        )


@dataclass
class Leak:
    """What the attacks on one secret found. `by_epoch` has a row for each point of the curves.

    `lacking` names the attacks that need more than a recording holds.
    """

    metrics: dict[str, Any]
    by_epoch: pd.DataFrame
    tables: dict[str, pd.DataFrame]
    notes: list[str] = field(default_factory=list)
    images: dict[str, np.ndarray] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    lacking: list[str] = field(default_factory=list)


class Trial(ABC):
    """A finished training, ours or a recorded one, with a `tape` of client `party`'s messages.

    The tape's row n is `data.train`'s `rows[n]`. A split's own order would give labels away.
    """

    data: VerticalData
    party: int
    seed: int
    device: torch.device
    rows: np.ndarray
    tape: Tape
    epochs: int
    rounds_per_epoch: int
    seconds: float
    _curves: bool

    @property
    def attackers_seed(self) -> int:
        """A hash, which replays none of the defender's draws."""
        return int(digest("the attacker's seed", self.seed)[:7], 16)

    def curve_epochs(self) -> list[int]:
        """Each of a short training's, and of a long one more early ones than late."""
        if not self._curves:
            return [self.epochs]
        if self.epochs <= CURVE_POINTS:
            return list(range(1, self.epochs + 1))
        return sorted({round(epoch) for epoch in np.geomspace(1, self.epochs, CURVE_POINTS)})

    @property
    @abstractmethod
    def bottom(self) -> nn.Module | None:
        """The party's trained one, if it is at hand."""

    @abstractmethod
    def embedded(self, split: Split, rows: np.ndarray) -> Tensor:
        """As the party's trained bottom computes them at home, before any noise."""

    @abstractmethod
    def sent(self, rows: np.ndarray) -> list[Tensor]:
        """What each client sends at the end for these training rows."""

    @abstractmethod
    def test_scores(self) -> np.ndarray | None:
        """The trained model's log-probabilities on `data.test`, if it is at hand."""


class TapedTraining(Trial):
    """Trains at once. The `tape` has client `party`'s `gradients`, or else its embeddings.

    The `others` are taped in the same training, for `of`. Without `curves` only the end is scored.
    """

    def __init__(
        self,
        model: TrainedModel,
        data: VerticalData,
        defense: TrainingDefense,
        party: int,
        gradients: bool,
        seed: int,
        device: torch.device,
        checkpoint: Checkpoint | None = None,
        others: Sequence[int] = (),
        curves: bool = True,
    ) -> None:
        self.data = data
        self.party = party
        self.seed = seed
        self.device = device
        self.defense = copy.deepcopy(defense)  # the training leaves its layers in it
        self.epochs = model.epochs_for(data)
        self.rounds_per_epoch = batch_count(len(data.train), model.batch_size)
        self.rows = numpy_stream(seed, "private numbering").permutation(len(data.train))
        tapes = [
            Tape(client, self.epochs, len(data.train), gradients) for client in (party, *others)
        ]
        self.tape = tapes[0]
        self._curves = curves
        numbering = torch.from_numpy(np.argsort(self.rows))
        noise = noise_of(self.defense, model, data, seed)
        self._exchange = Exchange([self.defense], tapes, noise, numbering)
        self._tapes = {tape.party: tape for tape in tapes}
        started = time.perf_counter()
        self.federation = model.federation(data, device, self._exchange, checkpoint)
        self.seconds = time.perf_counter() - started
        if not all(epoch.isfinite().all() for tape in tapes for epoch in tape.values):
            raise UserError("Training diverged. Lower model.learning_rate, or weaken the defence.")

    def of(self, party: int) -> "TapedTraining":
        """The same training, as another taped party had it."""
        trial = copy.copy(self)
        trial.party = party
        trial.tape = self._tapes[party]
        return trial

    @property
    def bottom(self) -> nn.Module:
        return self.federation.bottoms[self.party]

    def embedded(self, split: Split, rows: np.ndarray) -> Tensor:
        return embed(self.bottom, split.features[self.party], rows, self.device).float()

    @torch.no_grad()
    def sent(self, rows: np.ndarray) -> list[Tensor]:
        """What each client sends the trained model for these training rows."""
        with self._exchange.predicting(self.federation, "training rows"):
            batches = list(map(self.federation.embed, self._batches(self.data.train, rows)))
        return [torch.cat(client).float() for client in zip(*batches, strict=True)]

    @torch.no_grad()
    def test_scores(self) -> np.ndarray:
        """The federation's log-probabilities, with its defence on."""
        batches = self._batches(self.data.test, np.arange(len(self.data.test)))
        with self._exchange.predicting(self.federation, "test"):
            logits = torch.cat(list(map(self.federation, batches)))
        return logits.cpu().double().log_softmax(1).numpy()

    def _batches(self, split: Split, rows: np.ndarray) -> Iterator[list[Tensor]]:
        return (take(split.features, rows[some], self.device) for some in in_order(len(rows)))
