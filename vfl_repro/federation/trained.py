"""Training a federation once: cached by content, and resumed from its last finished epoch."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from vfl_repro.data.types import Split, VerticalData
from vfl_repro.errors import UserError, require_int, require_number
from vfl_repro.federation.batches import ShuffledBatches, accuracy
from vfl_repro.federation.modules import Federation
from vfl_repro.support import cache
from vfl_repro.support.progress import Advance, progress
from vfl_repro.support.runtime import quiet_trainer, seeded, threads

# Part of the cache key. Raise it when the same settings would train other weights.
PROCEDURE = 1
# Below this size more threads gain nothing, and one thread gives every launcher the same weights.
SINGLE_THREAD_PARAMETERS = 500_000
MIN_EPOCHS, MIN_STEPS = 10, 600


class TrainedModel(ABC):
    """An architecture with its training settings. The epoch best on validation data is kept."""

    outputs = "logits"

    def __init__(
        self,
        epochs: int | None = None,
        batch_size: int = 128,
        learning_rate: float = 1e-3,
        seed: int = 0,
    ) -> None:
        self.epochs = None if epochs is None else require_int("model.epochs", epochs, 1)
        self.batch_size = require_int("model.batch_size", batch_size, 2)
        self.learning_rate = require_number("model.learning_rate", learning_rate, above=True)
        self.seed = require_int("model.seed", seed, 0, 2**32)

    @abstractmethod
    def build(self, data: VerticalData) -> Federation:
        """The untrained federation for this data."""

    def notes(self) -> list[str]:
        """Each departure from the paper's model."""
        return []

    def federation(self, data: VerticalData, device: torch.device) -> Federation:
        """The trained federation, frozen and on `device`."""
        with seeded(self.seed):
            federation = self.build(data)
        federation.learning_rate = self.learning_rate
        batches = ShuffledBatches(data.train, self.batch_size, self.seed)
        epochs = self.epochs or max(MIN_EPOCHS, math.ceil(MIN_STEPS / len(batches)))
        key = cache.digest(
            PROCEDURE,
            repr(federation),
            [epochs, self.batch_size, self.learning_rate, self.seed],
            [[split.features, split.labels] for split in (data.train, data.validation)],
        )
        checkpoint = cache.folder("weights") / f"{key}.epoch.safetensors"
        keeper = _Epochs(checkpoint, batches, data.validation)
        weights = cache.cached_arrays(
            "weights", key, lambda: keeper.fit(federation, epochs, device)
        )
        checkpoint.unlink(missing_ok=True)
        federation.load_state_dict(_tensors(weights))
        federation.eval().requires_grad_(False)
        return federation.to(device)


class _Epochs(Callback):
    """Seeds each epoch, keeps the best weights, and checkpoints without pickle."""

    advance: Advance

    def __init__(self, checkpoint: Path, batches: ShuffledBatches, validation: Split) -> None:
        self.checkpoint, self.batches, self.validation = checkpoint, batches, validation
        self.state: cache.Arrays = {}
        self.done = 0

    def fit(self, federation: Federation, epochs: int, device: torch.device) -> cache.Arrays:
        self.state = cache.load_arrays(self.checkpoint) or {"best_accuracy": np.array(-1.0)}
        self.done = self.batches.epoch = int(self.state.get("epochs", 0))
        if self.done:
            federation.load_state_dict(_tensors(_part(self.state, "last/")))
        small = sum(p.numel() for p in federation.parameters()) < SINGLE_THREAD_PARAMETERS
        left = epochs - self.done
        with (
            seeded(self.batches.seed),
            threads(1 if small else torch.get_num_threads()),
            progress("Training", left * len(self.batches)) as self.advance,
            quiet_trainer(device, max_epochs=left, callbacks=[self]) as trainer,
        ):
            trainer.fit(federation, self.batches)
        return _part(self.state, "best/")

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        optimizer = trainer.optimizers[0]
        for index, parameter in enumerate(module.parameters()):
            for name, value in _tensors(_part(self.state, f"adam/{index}/")).items():
                optimizer.state[parameter][name] = value.to(parameter.device)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        torch.manual_seed(self.batches.seed * 100_003 + self.done)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.advance()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, Federation)
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            raise UserError("Training diverged. Lower model.learning_rate, or scale the features.")
        score = accuracy(module.eval(), self.validation)
        module.train()
        self.done += 1
        self.state |= _arrays(module.state_dict(), "last/") | {"epochs": np.array(self.done)}
        if score >= self.state["best_accuracy"]:
            self.state |= _arrays(module.state_dict(), "best/") | {"best_accuracy": np.array(score)}
        for index, parameter in enumerate(module.parameters()):
            self.state |= _arrays(trainer.optimizers[0].state[parameter], f"adam/{index}/")
        cache.save_arrays(self.checkpoint, self.state)


def _arrays(tensors: dict[str, torch.Tensor], prefix: str) -> cache.Arrays:
    return {prefix + name: value.detach().cpu().numpy().copy() for name, value in tensors.items()}


def _tensors(arrays: cache.Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _part(arrays: cache.Arrays, prefix: str) -> cache.Arrays:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
