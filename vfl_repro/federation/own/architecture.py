"""A user's architecture, as a model that is trained here."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.data.names import listing
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.modules import BottomModel, Federation, TopModel, both_classes
from vfl_repro.federation.own.copies import unwrapped
from vfl_repro.federation.own.joins import with_join
from vfl_repro.federation.own.validator import validate
from vfl_repro.federation.settings import OwnArchitectureSettings
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.records.notes import TRAINING, Note
from vfl_repro.support.runtime import seeded

PROBED_ROWS = 256
STILL = 1e-30  # a learning rate that moves no weight


@torch.no_grad()
def redraw(model: nn.Module, everything: bool = False) -> list[str]:
    """Draw the weights afresh, and name what stays.

    That is the frozen weights, and the weights and buffers that no `reset_parameters` reaches.
    With `everything`, no weight stays.
    """
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    fresh = {
        name: weight
        for name, weight in model.named_parameters()
        if everything or weight.requires_grad
    }
    for parameter in fresh.values():
        parameter.fill_(torch.nan)  # which shows what no reset has reached
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    for buffer in model.buffers():
        buffer.fill_(_untouched(buffer))
    for layer in reversed(list(model.modules())):  # so that a parent's own scheme has the last word
        reset = getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None))
        if reset and (everything or all(weight.requires_grad for weight in layer.parameters())):
            reset()
    kept = []
    for name, parameter in model.named_parameters():
        if everything and parameter.isnan().any():
            parameter.normal_(0, float(before[name].square().mean().sqrt()))
        elif name not in fresh or parameter.isnan().any():
            parameter.copy_(before[name])
            kept.append(name)
    for name, buffer in model.named_buffers():
        if buffer.isnan().any() or (buffer == _untouched(buffer)).any():
            buffer.copy_(buffers[name])
            kept.append(name)
    for prefix, layer in model.named_modules():
        arrays = [name for name, value in vars(layer).items() if _is_fitted(layer, name, value)]
        kept += [f"{prefix}.{name}" for name in arrays]
    return [name.removeprefix("net.") for name in kept]


def _untouched(buffer: Tensor) -> float:
    """A value that no reset writes."""
    if buffer.is_floating_point():
        return torch.nan
    return True if buffer.dtype == torch.bool else torch.iinfo(buffer.dtype).max


def _is_fitted(layer: nn.Module, name: str, value: object) -> bool:
    """Whether a plain attribute holds an array, which may have been worked out from the data."""
    derived = hasattr(layer, f"{name}_g") or hasattr(layer, f"{name}_orig")  # from its weights
    return isinstance(value, Tensor | np.ndarray) and not derived


def require_modules(parts: Sequence[object]) -> None:
    if not all(isinstance(part, nn.Module) for part in parts):
        raise UserError(
            "To be trained, the model needs a torch module as each client's bottom, and one as "
            "its top. A model.network holds them in `bottoms`, an nn.ModuleList, and `top`."
        )


def require_clients(bottoms: int, data: VerticalData) -> None:
    if bottoms != len(data.clients):
        raise UserError(
            f"The model has {bottoms} bottoms, but the data has {len(data.clients)} clients. Set "
            "dataset.clients or dataset.columns to match."
        )


def thaw(frozen: nn.Module, original: nn.Module) -> None:
    """Let the validator's frozen copy train the weights that the original does."""
    for made, given in zip(frozen.parameters(), original.parameters(), strict=True):
        made.requires_grad_(given.requires_grad)


class Logits(nn.Module):
    """Of what a user's top gives. One column stands for the second of two classes."""

    def __init__(self, outputs: str) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, values: Tensor) -> Tensor:
        values = both_classes(values, self.outputs)
        return values if self.outputs == "logits" else values.clamp(min=1e-30).log()


class OwnArchitecture(OwnArchitectureSettings, TrainedModel):
    """A user's bottoms and top. Copies are trained from fresh weights, but frozen ones stay.

    Args:
        network: Holds the `bottoms`, one module for each client, and the `top`.
        outputs: What the top returns: "logits" or "probabilities".
        join: What the top takes: the embeddings side by side ("concat"), their "sum" or their
            "mean". With these two, a network needs no top.
        epochs, batch_size, learning_rate, seed, select_on: As for every `TrainedModel`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        bottoms = getattr(self.network, "bottoms", None)
        listed = list(bottoms) if isinstance(bottoms, Sequence | nn.ModuleList) else [None]
        require_modules(listed)
        top: Any = self._top()
        require_modules([top])
        for layer in top.modules():
            if reason := getattr(layer, "cannot_be_redrawn", None):
                raise UserError(reason)
        self.kept: list[str] = []  # the weights and buffers that could not be drawn afresh

    def _top(self) -> object:
        return with_join(getattr(self.network, "top", None), self.join)

    def build(self, data: VerticalData) -> Federation:
        originals = [unwrapped(part) for part in (*self.network.bottoms, self._top())]
        require_clients(len(originals) - 1, data)
        # Every class is among the probed rows, so that the labels are read as they are meant.
        firsts = np.unique(data.train.labels, return_index=True)[1]
        rows = np.union1d(firsts, np.arange(min(PROBED_ROWS, len(data.train))))
        own = validate(
            originals[:-1],
            originals[-1],
            [share[rows] for share in data.train.features],
            data.train.labels[rows],
            names=[client.name for client in data.clients],
            device=torch.device("cpu"),
            outputs=self.outputs,
            to_train=True,
        )
        assert isinstance(own.top, nn.Module)
        self.kept = []
        for adapted, original in zip((*own.bottoms, own.top), originals, strict=True):
            thaw(adapted, original)
            self.kept += redraw(adapted)
        types = [np.dtype(share.dtype) for share in own.test.features]
        bottoms = [
            BottomModel(nn.Sequential(Cast(kind), bottom, Cast(np.dtype(np.float32))))
            for kind, bottom in zip(types, own.bottoms, strict=True)
        ]
        top = nn.Sequential(own.top, Cast(np.dtype(np.float32)), Logits(own.outputs))
        federation = Federation(bottoms, TopModel(top)).train()
        if not any(weight.requires_grad for weight in federation.parameters()):
            raise UserError(
                "All of the model's weights are frozen, so there is nothing to train. Call "
                "requires_grad_(True) on those that your training changes."
            )
        return federation

    @torch.no_grad()
    def with_given_weights(self, data: VerticalData) -> Federation:
        """As `build`, but with the weights that the user's modules have."""
        with seeded(0):
            federation = self.build(data)
        originals = map(unwrapped, (*self.network.bottoms, self._top()))
        for copy, original in zip((*federation.bottoms, federation.top), originals, strict=True):
            redrawn = [*copy.parameters(), *copy.buffers()]
            given = [*original.parameters(), *original.buffers()]
            for target, source in zip(redrawn, given, strict=True):
                target.copy_(source)
        return federation

    def notes(self) -> list[str]:
        notes: list[str] = [Note("Your architecture, trained here from fresh weights.", TRAINING)]
        if self.kept:
            names = listing(list(dict.fromkeys(self.kept)))
            notes.append(
                f"These tensors are frozen or have no reset_parameters, and stay: {names}."
            )
        return notes


class GivenWeights(OwnArchitecture):
    """A user's model with its own weights, for a listener to hear as it is deployed."""

    @classmethod
    def of(cls, architecture: OwnArchitecture) -> Self:
        given = (architecture.network, architecture.outputs, architecture.join)
        return cls(*given, epochs=1, learning_rate=STILL)

    def build(self, data: VerticalData) -> Federation:
        return OwnArchitecture(self.network, self.outputs, self.join).with_given_weights(data)

    def notes(self) -> list[str]:
        return ["Your model with its own weights, which leaks more than a fresh training."]


class Cast(nn.Module):
    def __init__(self, kind: np.dtype) -> None:
        super().__init__()
        self.kind = torch.from_numpy(np.zeros(0, kind)).dtype

    def forward(self, values: Tensor) -> Tensor:
        return values.to(self.kind)
