"""The private side: workers that hold the images, compute gradients and train the model."""

from collections.abc import Collection

import torch
from torch import Tensor

from vfl_repro.errors import require_choice, require_number
from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.inversion import Diverged, State
from vfl_repro.leakage.network import device_of
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.support.randomness import numpy_stream, torch_stream

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}


class Workers:
    """`images` is uint8, (N, channels, height, width). A `learning_rate` of 0 freezes the model."""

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
        self.model, self.setting, self.defense = model, setting, defense or GradientDefense()
        self.images, self.labels = images.to(device_of(model)), labels.to(device_of(model)).long()
        rate = require_number("learning_rate", learning_rate, high=1e6)
        kind = OPTIMIZERS[require_choice("optimizer", optimizer, OPTIMIZERS)]
        self.optimizer = kind(model.parameters(), lr=rate, fused=True) if rate else None

    def batch(self, number: int) -> Tensor:
        setting = self.setting
        epoch, position = divmod(number, setting.epoch_rounds)
        generator = numpy_stream(setting.seed, "batches", epoch)
        batches = setting.layout.epoch(setting.images, setting.batch_size, generator)
        return batches[position].to(self.images.device, copy=True)

    def respond(
        self, number: int, watched: Collection[str] | None = None
    ) -> tuple[Observation, float]:
        """What the server sees of this round, and the batch's loss, which it does not."""
        batch, parameters = self.batch(number), dict(self.model.named_parameters())
        if watched is not None and not (self.optimizer or self.defense.changes_gradients):
            parameters = {name: parameters[name] for name in watched}
        parts = self.setting.layout.split(self.images[batch] / 255)
        loss = self.model.training_step((parts, self.labels[batch]))
        values = torch.autograd.grad(loss, list(parameters.values()))
        gradients = {name: one.contiguous() for name, one in zip(parameters, values, strict=True)}
        if not (loss.isfinite() and torch.stack([one.norm() for one in values]).isfinite().all()):
            raise Diverged(
                f"Training diverged in round {number + 1}: the loss or its gradient is not finite. "
                "Lower learning_rate."
            )
        gradients = self.defense.protect(
            gradients, torch_stream(self.setting.seed, "noise", number)
        )
        indices = None if self.defense.hides_indices else batch
        labels = self.labels[batch] if self.setting.labels_given else None
        return Observation(number, gradients, indices, labels), loss.item()

    def update(self, observation: Observation) -> None:
        """Step along the gradient as it was sent, defence included."""
        if self.optimizer is not None:
            for name, parameter in self.model.named_parameters():
                parameter.grad = observation.gradients[name]
            self.optimizer.step()
            self.optimizer.zero_grad()

    def state(self) -> State:
        if self.optimizer is None:
            return {}
        state = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for number, slots in self.optimizer.state_dict()["state"].items():
            state |= {f"optimizer/{number}/{name}": value for name, value in slots.items()}
        return state

    def restore(self, state: State) -> None:
        if self.optimizer is None:
            return
        self.model.load_state_dict(
            {name: state[f"model/{name}"] for name in self.model.state_dict()}
        )
        slots: dict[int, State] = {}
        for key, value in state.items():
            if key.startswith("optimizer/"):
                _, number, name = key.split("/")
                slots.setdefault(int(number), {})[name] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": slots})
