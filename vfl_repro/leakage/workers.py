"""The private side: workers that hold the images, compute gradients and train the model."""

from collections.abc import Collection

import torch
from torch import Tensor

from vfl_repro.errors import UserError, require_choice, require_number
from vfl_repro.federation.exchange import Batch, Exchange
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.training import Training
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.inversion import Diverged, State
from vfl_repro.leakage.network import device_of
from vfl_repro.leakage.sample import as_bytes
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.support.randomness import numpy_stream

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}


def epoch_batches(setting: Setting, epoch: int) -> Tensor:
    generator = numpy_stream(setting.seed, "batches", epoch)
    return setting.layout.epoch(setting.images, setting.batch_size, generator)


class Workers:
    """`images` is (N, channels, height, width). A `learning_rate` of 0 freezes the model."""

    def __init__(
        self,
        model: Federation,
        setting: Setting,
        images: Tensor,
        labels: Tensor,
        defense: GradientDefense | None = None,
        learning_rate: float = 0.0,
        optimizer: str = "sgd",
    ) -> None:
        self.model = model
        self.setting = setting
        self.defense = defense or GradientDefense()
        stored = images if setting.layout.peak == 1 else as_bytes(images)
        self.images = stored.to(device_of(model))
        self.labels = labels.to(device_of(model)).long()
        if images.shape != (setting.images, *setting.shape) or labels.shape != (setting.images,):
            raise UserError(
                f"The setting has {setting.images} images of shape {setting.shape}, but the images "
                f"are {tuple(images.shape)} and the labels {tuple(labels.shape)}. Give (images, "
                "channels, height, width), and one class number for each."
            )
        rate = require_number("learning_rate", learning_rate, high=1e6)
        kind = OPTIMIZERS[require_choice("optimizer", optimizer, OPTIMIZERS)]
        self.optimizer = kind(model.parameters(), lr=rate, fused=True) if rate else None
        self.training = Training(model, Exchange([self.defense], seed=setting.seed), self.optimizer)

    def batch(self, number: int) -> Tensor:
        epoch, position = divmod(number, self.setting.epoch_rounds)
        return epoch_batches(self.setting, epoch)[position].to(self.images.device, copy=True)

    def parts(self, samples: Tensor) -> list[Tensor]:
        return self.setting.layout.split(self.images[samples] / self.setting.layout.peak)

    def respond(
        self, number: int, watched: Collection[str] | None = None
    ) -> tuple[Observation, float]:
        """What the server sees of this round, and the batch's loss, which it does not."""
        samples = self.batch(number)
        batch = Batch(number, samples, self.parts(samples), self.labels[samples])
        needs_all = self.optimizer or self.defense.mixes_tensors
        sent, loss = self.training.exchange.play(self.model, batch, None if needs_all else watched)
        if not torch.stack([loss, *(one.norm() for one in sent.value.values())]).isfinite().all():
            raise Diverged(
                f"Training diverged in round {number + 1}: the loss or its gradient is not finite. "
                "Lower learning_rate."
            )
        labels = batch.labels if self.setting.labels_given else None
        seen = Observation(number, sent.value, sent.samples, labels, self.defense.distortion)
        return seen, loss.item()

    def update(self, observation: Observation) -> None:
        self.training.update(observation.gradients)

    def state(self) -> State:
        return self.training.state("model/", "optimizer/")

    def restore(self, state: State) -> None:
        self.training.restore(state, "model/", "optimizer/")
