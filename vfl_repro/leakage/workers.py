"""The private side: workers that hold the images, compute gradients and train the model."""

from collections.abc import Collection

import torch
from torch import Tensor

from vfl_repro.errors import UserError
from vfl_repro.federation.exchange import Batch, Exchange
from vfl_repro.federation.guarantees import noise_seed
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.training import Training
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.inversion import Diverged, State
from vfl_repro.leakage.network import device_of
from vfl_repro.leakage.sample import as_bytes
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.leakage.study import LearningRate, OptimizerName
from vfl_repro.support.randomness import numpy_stream
from vfl_repro.support.settings import checked

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}


def epoch_batches(setting: Setting, epoch: int) -> Tensor:
    """The indices in each round of that epoch: (rounds, batch_size)."""
    generator = numpy_stream(setting.seed, "batches", epoch)
    return setting.layout.epoch(setting.images, setting.batch_size, generator)


class Workers:
    """All the workers of a federation, with the images that the server must not see.

    Args:
        model: The federation that they train. It is changed in place.
        setting: How they share the images, and the batches' size and seed.
        images: (N, channels, height, width), as uint8 or as floats in [0, 1].
        labels: Each image's class number.
        defense: What they do to a gradient before they send it.
        learning_rate: 0 freezes the model.
        optimizer: "sgd" or "adam".
    """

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
        rate = checked("learning_rate", learning_rate, LearningRate)
        kind = OPTIMIZERS[checked("optimizer", optimizer, OptimizerName)]
        self.optimizer = kind(model.parameters(), lr=rate, fused=True) if rate else None
        private = [stored.detach().cpu().numpy(), self.labels.cpu().numpy()]
        exchange = Exchange([self.defense], seed=noise_seed(self.defense, setting.seed, private))
        self.training = Training(model, exchange, self.optimizer)

    def batch(self, number: int) -> Tensor:
        """The indices of the images in that round, counted from 0."""
        epoch, position = divmod(number, self.setting.epoch_rounds)
        return epoch_batches(self.setting, epoch)[position].to(self.images.device, copy=True)

    def parts(self, samples: Tensor) -> list[Tensor]:
        """What each bottom takes of the images with these indices."""
        return self.setting.layout.split(self.images[samples] / self.setting.layout.peak)

    def respond(
        self, number: int, watched: Collection[str] | None = None
    ) -> tuple[Observation, float]:
        """What the server sees of a round, and the batch's loss, which it does not.

        Args:
            number: The round, from 0.
            watched: The parameters whose gradients are needed, or None for all.
        """
        samples = self.batch(number)
        batch = Batch(number, samples, self.parts(samples), self.labels[samples])
        needs_all = self.optimizer or self.defense.mixes_tensors
        sent, loss = self.training.exchange.play(self.model, batch, None if needs_all else watched)
        norms = [gradient.norm() for gradient in sent.value.values()]
        if not torch.stack([loss, *norms]).isfinite().all():
            raise Diverged(
                f"Training diverged in round {number + 1}: the loss or its gradient is not finite. "
                "Lower learning_rate."
            )
        seen = Observation(
            round=number,
            gradients=sent.value,
            indices=sent.samples,
            labels=batch.labels if self.setting.labels_given else None,
            distortion=self.defense.distortion,
        )
        return seen, loss.item()

    def update(self, observation: Observation) -> None:
        """Take a step along the gradients that were sent, unless the model is frozen."""
        self.training.update(observation.gradients)

    def state(self) -> State:
        """The weights and the optimiser's state, for a checkpoint."""
        return self.training.state("model/", "optimizer/")

    def restore(self, state: State) -> None:
        """Take up what `state` returned."""
        self.training.restore(state, "model/", "optimizer/")
