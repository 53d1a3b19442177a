"""A recorded training, as the attacks' judges hear it, and each reason why it may read too safe."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.analysis.statistics import auc_interval
from vfl_repro.data.types import Split
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import embed, in_order, take
from vfl_repro.federation.check import NOTABLE
from vfl_repro.inference.labels.grouping import unit
from vfl_repro.inference.labels.leak import score
from vfl_repro.inference.recorded.belonging import Belonging
from vfl_repro.inference.recorded.dependence import depends_on
from vfl_repro.inference.trial import Tape, Trial
from vfl_repro.records.doubts import BEATEN, PARTLY_RECORDED, UNCHECKED_RECORDING, Doubt
from vfl_repro.support.randomness import numpy_stream

MOST_LOST = 0.05  # of the messages, as half precision loses some to overflow
LEAST_COVERAGE = 0.5  # of the data's rows, among which a user may have held out their own


class RecordedTraining(Trial):
    """Its `tape` has client `party`'s recorded `gradients`, or else its embeddings."""

    seconds = 0.0

    def __init__(
        self, belonging: Belonging, party: int, gradients: bool, seed: int, curves: bool = True
    ) -> None:
        self.party = party
        self.seed = seed
        self.device = belonging.device
        self._curves = curves
        self._belonging = belonging
        self._recording = recording = belonging.recording
        self._log = belonging.logs[party]
        self._name = belonging.data.clients[party].name

        messages = self._log.gradients if gradients else self._log.embeddings
        usable, self._lost = self._usable(messages, gradients)
        # The recording's rows that have a usable message. They are the training split.
        self._heard, places = np.unique(recording.rows[usable], return_inverse=True)
        self._times_heard = np.bincount(places)
        recorded = belonging.data.train
        shares = tuple(share[self._heard] for share in recorded.features)
        self.data = replace(belonging.data, train=Split(shares, recorded.labels[self._heard]))
        self.rows = numpy_stream(seed, "private numbering").permutation(len(self._heard))
        self.tape = Tape(party, 0, len(self._heard), gradients)
        if messages is not None:
            numbers = np.argsort(self.rows)[places]
            self.tape.fill(numbers, recording.rounds[usable], messages[usable])
        self.epochs = int(self._times_heard.max())
        self.rounds_per_epoch = max(1, round((recording.rounds.max() + 1) / self.epochs))

    def _usable(self, messages: np.ndarray | None, gradients: bool) -> tuple[np.ndarray, float]:
        """Which messages the attacks can read, and the share of them that was lost."""
        rounds = self._recording.rounds
        if messages is None:
            return np.ones(len(rounds), bool), 0.0
        usable = np.isfinite(messages).all(1)
        expected = len(messages)
        if gradients:
            is_silent = np.bincount(rounds, messages.any(1))[rounds] == 0
            usable &= ~is_silent
            if self._recording.from_autograd:  # then it is certain that none came in those rounds
                expected -= int(is_silent.sum())
        if not usable.any():
            raise UserError(
                f"The recorded {'gradients' if gradients else 'embeddings'} of {self._name} are "
                f"all zero, NaN or infinite in {self._recording.name}. Record those that it really "
                "exchanges. docs/recording.md says how to state that it gets no gradients."
            )
        return usable, 1 - usable.sum() / expected

    @property
    def bottom(self) -> nn.Module | None:
        federation = self._belonging.federation
        if federation is None or not self._belonging.has_bottom(self.party):
            return None
        if (
            not self.tape.keeps_gradients
            and self.tape.values.shape[2] != self._log.outputs.shape[1]
        ):
            return None  # what it sends is no longer its bottom's output
        return federation.bottoms[self.party]

    def embedded(self, split: Split, rows: np.ndarray) -> Tensor:
        if self.bottom is None or not len(rows):  # then there are no rows but the recorded ones
            return torch.from_numpy(self._log.outputs[self._heard[rows]]).to(self.device)
        return embed(self.bottom, split.features[self.party], rows, self.device).float()

    def sent(self, rows: np.ndarray) -> list[Tensor]:
        """Each client's last messages, since its noise cannot be drawn again."""
        recording = self._recording
        latest = np.zeros(len(self._log.outputs), np.int64)
        np.maximum.at(latest, recording.rows, np.arange(len(recording.rows)))
        last = [log.embeddings[latest[self._heard[rows]]] for log in self._belonging.logs]
        sent = [torch.from_numpy(values).nan_to_num(0, 0, 0).to(self.device) for values in last]
        is_plain = np.array_equal(last[self.party], self._log.outputs[self._heard[rows]])
        if is_plain:  # so the trained bottom's outputs are what it would send
            sent[self.party] = self.embedded(self.data.train, rows)
        return sent

    @torch.no_grad()
    def test_scores(self) -> np.ndarray | None:
        """Of the user's weights, without their noise, on rows that were not recorded."""
        federation = self._belonging.federation
        test = self.data.test
        if federation is None or not len(test):
            return None
        batches = (take(test.features, rows, self.device) for rows in in_order(len(test)))
        return torch.cat(list(map(federation, batches))).cpu().double().log_softmax(1).numpy()

    def notes(self) -> list[str]:
        """What was heard."""
        least = self._times_heard.min()
        times = f"{least:,} to {self.epochs:,}" if least < self.epochs else f"{least:,}"
        notes = [
            f"Measured on your recorded training: {len(self._heard):,} rows, each sent {times} "
            f"{'time' if self.epochs == 1 else 'times'}."
        ]
        if self.tape.keeps_gradients and self._log.gradients is None:
            notes.append(f"The recording says that {self._name} is sent no gradients.")
        if 0 < self._lost <= MOST_LOST:
            notes.append(f"{self._lost:.2%} of the messages were empty, NaN or infinite.")
        return notes

    def doubts(self, metrics: list[str]) -> list[Doubt]:
        """Each withholds the `metrics`."""
        reasons = [*self._gaps(), *self._unchecked()]
        if self.tape.keeps_gradients:
            reasons += self._on_sampling()
        return [replace(doubt, metrics=metrics) for doubt in reasons]

    def _gaps(self) -> Iterator[Doubt]:
        if not self._recording.complete:
            text = "The recording lacks a part of the training, which may give more away."
            yield Doubt(PARTLY_RECORDED, f"{text} Record a whole training.")
        if self._lost > MOST_LOST:
            text = f"{self._lost:.0%} of the recorded messages are empty, NaN or infinite."
            yield Doubt(PARTLY_RECORDED, f"{text} Record a training that does not diverge.")
        if (coverage := self._belonging.coverage) < LEAST_COVERAGE:
            text = f"Only {coverage:.0%} of the data's rows are in the recording."
            yield Doubt(
                PARTLY_RECORDED, f"{text} Record all, or give only those that were trained on."
            )

    def _unchecked(self) -> Iterator[Doubt]:
        if self._belonging.is_of_another_model(self.party):
            yield Doubt(
                UNCHECKED_RECORDING,
                f"The model's bottom for {self._name} does not give the recorded outputs, so the "
                "recording may be of another training. Give the weights that it ended with.",
            )
        if not self._recording.from_autograd and (loose := self._loose_messages()):
            yield Doubt(
                UNCHECKED_RECORDING,
                f"The recorded {loose}, so they may be filed under the wrong rows. Check how the "
                "file's rows were written, or record with vfl_repro.Recorder.",
            )

    def _loose_messages(self) -> str | None:
        """Which messages of a file from another writer show no sign of being these rows'."""
        train = self.data.train
        features = np.asarray(train.features[self.party])[self.rows]
        heard = self.tape.values.numpy()
        unrelated = f"of {self._name} show no relation to the rows'"
        if not self.tape.keeps_gradients:
            return None if depends_on(heard, features) else f"embeddings {unrelated} features"
        if not depends_on(self._log.outputs[None, self._heard[self.rows]], features):
            return f"outputs {unrelated} features"
        one_hot = np.eye(len(self.data.class_names), dtype=np.float32)[train.labels[self.rows]]
        if len(heard) and not depends_on(unit(heard), one_hot):
            return f"gradients {unrelated} labels"
        return None

    def _on_sampling(self) -> Iterator[Doubt]:
        """A party sees how often each row is drawn, which no attack here reads."""
        if self._times_heard.min() == self.epochs:
            return
        labels = self.data.train.labels
        scores = np.column_stack([np.zeros(len(labels)), self._times_heard])
        for label in np.unique(labels):
            is_member = (labels == label).astype(np.int64)
            auc = score(scores, is_member)["auc"]
            estimate = auc_interval(max(auc, 1 - auc), *np.bincount(is_member))
            if estimate.low > 0.5 + NOTABLE:
                text = (
                    "How often a row is drawn gives its class away, with an AUC of "
                    f"{estimate.value:.2f}. Weigh the loss instead of the sampling."
                )
                yield Doubt(BEATEN, text, suspected=estimate.value)
                return
