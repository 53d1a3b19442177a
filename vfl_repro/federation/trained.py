"""Training a federation once: cached by content, and resumed from a recent epoch."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from vfl_repro.data.types import Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import ShuffledBatches, accuracy, batch_count, widths
from vfl_repro.federation.defense import Plan, TrainingDefense
from vfl_repro.federation.exchange import Batch, Exchange
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.settings import Outputs, TrainingSettings
from vfl_repro.federation.training import Training, fit, under
from vfl_repro.support import cache
from vfl_repro.support.checkpoint import Checkpoint, as_arrays, as_tensors
from vfl_repro.support.fingerprint import hashable, holds_users_code, identify, probing
from vfl_repro.support.identity import code_identity, is_ours
from vfl_repro.support.probes import checked
from vfl_repro.support.randomness import numpy_stream
from vfl_repro.support.runtime import seeded, set_seed, threads

# Below this size more threads gain nothing, and one thread gives every launcher the same weights.
SINGLE_THREAD_PARAMETERS = 500_000
SMALL_ROUNDS_TOGETHER = 8  # a step of Lightning's costs a tenth of such a model's round
MIN_EPOCHS = 10
MIN_STEPS = 600
SECONDS_BETWEEN_SAVES = 1.0  # saving after every short epoch would take a fifth of the time


class TrainedModel(TrainingSettings, ABC):
    """An architecture with its training settings.

    Args:
        epochs: How many to train. None is 10, or more on small data so that there are 600 steps.
        batch_size: Rows in a round.
        learning_rate: Adam's.
        seed: Draws the weights and the batches.
        select_on: The split on which the best epoch is chosen. "last" keeps the last epoch.
    """

    outputs: Outputs = "logits"

    @abstractmethod
    def build(self, data: VerticalData) -> Federation:
        """The untrained federation for this data."""

    def notes(self) -> list[str]:
        """Each departure from the paper's model."""
        return []

    def epochs_for(self, data: VerticalData) -> int:
        steps = batch_count(len(data.train), self.batch_size)
        return self.epochs or max(MIN_EPOCHS, math.ceil(MIN_STEPS / steps))

    def weight_decay_for(self, data: VerticalData) -> float:
        return 0.0

    def federation(
        self,
        data: VerticalData,
        device: torch.device,
        exchange: Exchange | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> Federation:
        """The trained federation, frozen and on `device`, with what its defence added to it.

        Listeners must hear every round, so with them no cached weights are used. Such a training
        resumes from `checkpoint`, which also keeps what they have heard.
        """
        batches = ShuffledBatches(data.train, self.batch_size, self.seed, device)
        epochs = self.epochs_for(data)
        validation = self._choosing_split(data)
        with seeded(self.seed):
            federation = self.build(data).to(device)
            key = None if exchange and exchange.listeners else self._key(federation, data, epochs)
            if exchange:
                key = key and identify(key, exchange.defenses, exchange.seed)
            defenses = exchange.defenses if exchange else []
            if key and holds_users_code(self, defenses):
                key = checked(key, partial(self.probe, data, device, defenses))
            if exchange:
                federation = self._adapted(federation, data, device, exchange)
                batches.split = _relabelled(data.train, exchange, "train")
                validation = _relabelled(validation, exchange, "validation")
        federation.learning_rate = self.learning_rate
        # Decay alone would wipe out a bottom that is sent no gradients.
        if not exchange or all(defense.sends_gradients for defense in exchange.defenses):
            federation.weight_decay = self.weight_decay_for(data)
        training = Training(federation, exchange or Exchange(), federation.configure_optimizers())
        if key:
            checkpoint = Checkpoint(cache.entry("weights", f"{key}.epoch"), SECONDS_BETWEEN_SAVES)
        keeps_last = self.select_on == "last" or any(each.keeps_last_epoch for each in defenses)
        keeper = _Epochs(training, batches, validation, checkpoint, keeps_last=keeps_last)
        weights = cache.cached_arrays("weights", key, lambda: keeper.fit(epochs))
        if key and checkpoint:
            checkpoint.remove()
        federation.load_state_dict(as_tensors(weights))
        federation.eval().requires_grad_(False)
        return federation

    def _choosing_split(self, data: VerticalData) -> Split:
        return data.test if self.select_on == "test" else data.validation

    def _adapted(
        self, federation: Federation, data: VerticalData, device: torch.device, exchange: Exchange
    ) -> Federation:
        epochs = self.epochs_for(data)
        rounds = epochs * batch_count(len(data.train), self.batch_size)
        plan = Plan(data, epochs, rounds, widths(federation, data.train))
        for defense in exchange.defenses:
            federation = defense.adapt(federation, plan).to(device)
        return federation

    def probe(
        self, data: VerticalData, device: torch.device, defenses: Sequence[TrainingDefense] = ()
    ) -> list[object]:
        """The gradients of a training's first and last round, and the outputs after each."""
        exchange = Exchange(copy.deepcopy(defenses))
        split = _relabelled(data.train, exchange, "train")
        batches = ShuffledBatches(split, self.batch_size, 0, device)
        batch = next(iter(batches))
        found: list[object] = [split.labels]
        with probing():
            federation = self._adapted(self.build(data).to(device), data, device, exchange)
            training = Training(federation, exchange, federation.configure_optimizers())
            for number in (0, self.epochs_for(data) * len(batches) - 1):
                sent, loss = exchange.play(federation.train(), batch._replace(round=number))
                found += [hashable(loss), *map(hashable, sent.value.values())]
                training.update(sent.value)
                with torch.no_grad(), exchange.predicting(federation, "probe"):
                    found.append(hashable(federation.eval()(batch.features)))
        return found

    def _key(self, untrained: Federation, data: VerticalData, epochs: int) -> str | None:
        settings = [epochs, self.batch_size, self.learning_rate, self.seed]
        settings += [self.weight_decay_for(data), self.select_on == "last"]
        splits = [[s.features, s.labels] for s in (data.train, self._choosing_split(data))]
        # Our initial weights follow from the seed. Their rounding may differ between machines.
        task = cache.digest(1, repr(untrained), settings, splits)
        if is_ours(type(self).__module__):
            return cache.digest(task, code_identity([type(self).__module__]))
        return identify(task, self, untrained)


def _relabelled(split: Split, exchange: Exchange, name: str) -> Split:
    generator = numpy_stream(exchange.seed, f"{name} labels")
    for defense in exchange.defenses:
        split = replace(split, labels=defense.protect_labels(split.labels, generator))
    return split


class _Epochs:
    """Seeds each epoch, keeps the best weights, and checkpoints without pickle."""

    def __init__(
        self,
        training: Training,
        batches: ShuffledBatches,
        validation: Split,
        checkpoint: Checkpoint | None,
        *,
        keeps_last: bool = False,
    ) -> None:
        self.keeps_last = keeps_last
        self.training = training
        self.batches = batches
        self.validation = validation
        self.checkpoint = checkpoint
        self.state: cache.Arrays = {"best_accuracy": np.array(-1.0)}
        self.done = 0
        self._epoch: Iterator[Batch] = iter(())

    def fit(self, epochs: int) -> cache.Arrays:
        if self.checkpoint and (saved := self.checkpoint.load_arrays()):
            self.state = under("training/", saved) or saved
            self.done = self.batches.epoch = int(self.state["epochs"])
            self.training.restore(as_tensors(self.state), "last/", "adam/")
            for number, listener in enumerate(self.training.exchange.listeners):
                listener.restore(as_tensors(under(f"heard{number}/", saved)))
        size = sum(parameter.numel() for parameter in self.training.federation.parameters())
        is_small = size < SINGLE_THREAD_PARAMETERS
        with (
            seeded(self.batches.seed),
            threads(1 if is_small else torch.get_num_threads()),
        ):
            rounds = range(self.done * len(self.batches), epochs * len(self.batches))
            fit(self._play, rounds, together=SMALL_ROUNDS_TOGETHER if is_small else 1)
        return under("best/", self.state)

    def _play(self, number: int) -> None:
        """One round. To Lightning they are all one epoch, since each of its own costs a round."""
        if number % len(self.batches) == 0:
            set_seed(self.batches.seed * 100_003 + self.done)
            self._epoch = iter(self.batches)
        self.training.step(next(self._epoch))
        if (number + 1) % len(self.batches) == 0:
            self._end_epoch()

    def _end_epoch(self) -> None:
        federation = self.training.federation
        weights = [parameter.detach().flatten() for parameter in federation.parameters()]
        if not torch.cat(weights).isfinite().all():
            raise UserError("Training diverged. Lower model.learning_rate, or scale the features.")
        with self.training.exchange.predicting(federation, f"epoch {self.done}"):
            score = accuracy(federation.eval(), self.validation)
        federation.train()
        self.done += 1
        if score >= self.state["best_accuracy"] or self.keeps_last:
            federation.kept_epoch = self.done
            self.state |= as_arrays(federation.state_dict(prefix="best/"))
            self.state["best_accuracy"] = np.array(score)
        if self.checkpoint and self.checkpoint.is_due:
            self._save(self.checkpoint)

    def _save(self, checkpoint: Checkpoint) -> None:
        self.state |= as_arrays(self.training.state("last/", "adam/"))
        self.state["epochs"] = np.array(self.done)
        if listeners := self.training.exchange.listeners:
            heard = {f"heard{number}": one.state() for number, one in enumerate(listeners)}
            checkpoint.save(heard | {"training": as_tensors(self.state)})
        else:
            checkpoint.save_arrays(self.state)
