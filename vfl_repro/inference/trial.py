"""The private side: one training with a listener on it, and what the trained parties then hold."""

import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vfl_repro.data.types import Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import batch_count, in_order, take
from vfl_repro.federation.embeddings import embed
from vfl_repro.federation.exchange import Exchange
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.inference.defenses.base import InferenceDefense
from vfl_repro.inference.tape import Tape
from vfl_repro.support.cache import digest
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.randomness import numpy_stream, stream_seed

CURVE_POINTS = 10


@dataclass
class Leak:
    """What the attacks on one secret found. `by_epoch` has a row for each point of the curves."""

    metrics: dict[str, Any]
    by_epoch: pd.DataFrame
    tables: dict[str, pd.DataFrame]
    notes: list[str] = field(default_factory=list)
    images: dict[str, np.ndarray] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)


def defenders_seed(seed: int) -> int:
    return stream_seed(seed, "defender")


class Trial:
    """Trains at once. The `tape` has client `party`'s `gradients`, or else its embeddings.

    Its row n is the training split's `rows[n]`. A split's own order would give labels away. The
    `others` are taped in the same training, for `of`. Without `curves` only the end is scored.
    """

    def __init__(
        self,
        model: TrainedModel,
        data: VerticalData,
        defense: InferenceDefense,
        party: int,
        gradients: bool,
        seed: int,
        device: torch.device,
        checkpoint: Checkpoint | None = None,
        others: Sequence[int] = (),
        curves: bool = True,
    ) -> None:
        self.data, self.party, self.seed, self.device = data, party, seed, device
        self.defense = copy.deepcopy(defense)  # the training leaves its layers in it
        self.epochs = model.epochs_for(data)
        self.rounds_per_epoch = batch_count(len(data.train), model.batch_size)
        self.rows = numpy_stream(seed, "private numbering").permutation(len(data.train))
        tapes = [Tape(one, self.epochs, len(data.train), gradients) for one in (party, *others)]
        self.tape, self._curves = tapes[0], curves
        numbering = torch.from_numpy(np.argsort(self.rows))
        self._exchange = Exchange(self.defense, tapes, defenders_seed(seed), numbering)
        self._tapes = {tape.party: tape for tape in tapes}
        started = time.perf_counter()
        self.federation = model.federation(data, device, self._exchange, checkpoint)
        self.seconds = time.perf_counter() - started
        if not all(epoch.isfinite().all() for tape in tapes for epoch in tape.values):
            raise UserError("Training diverged. Lower model.learning_rate, or weaken the defence.")

    def of(self, party: int) -> "Trial":
        """The same training, as another taped party had it."""
        trial = copy.copy(self)
        trial.party, trial.tape = party, self._tapes[party]
        return trial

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
        return sorted({round(one) for one in np.geomspace(1, self.epochs, CURVE_POINTS)})

    def embedded(self, split: Split, rows: np.ndarray) -> Tensor:
        """As the party's trained bottom computes them at home, before any noise."""
        bottom = self.federation.bottoms[self.party]
        return embed(bottom, split.features[self.party], rows, self.device).float()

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
