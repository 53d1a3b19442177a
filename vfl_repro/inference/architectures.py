"""Architectures to train with a listener on: a user's own, and one whose server only sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.data.names import listing
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError, require_choice, require_int
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.federation.own import validate
from vfl_repro.federation.own.copies import unwrapped
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.models.small import linear_bottom

PROBED_ROWS = 256


@torch.no_grad()
def redraw(model: nn.Module, everything: bool = False) -> list[str]:
    """Draw the weights afresh, and name those that stay: the frozen ones, and those that no
    `reset_parameters` reaches. With `everything` none stays."""
    before = {name: one.clone() for name, one in model.named_parameters()}
    fresh = {name: one for name, one in model.named_parameters() if everything or one.requires_grad}
    for parameter in fresh.values():
        parameter.fill_(torch.nan)  # which shows what no reset has reached
    for layer in reversed(list(model.modules())):  # so that a parent's own scheme has the last word
        reset = getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None))
        if reset and (everything or all(one.requires_grad for one in layer.parameters())):
            reset()
    kept = []
    for name, parameter in model.named_parameters():
        if everything and parameter.isnan().any():
            parameter.normal_(0, float(before[name].square().mean().sqrt()))
        elif name not in fresh or parameter.isnan().any():
            parameter.copy_(before[name])
            kept.append(name.removeprefix("net."))
    return kept


def require_modules(parts: Sequence[object]) -> None:
    if not all(isinstance(one, nn.Module) for one in parts):
        raise UserError(
            "To be trained, the model needs a torch module as each client's bottom, and one as "
            "its top. A model.network holds them in `bottoms`, an nn.ModuleList, and `top`."
        )


def thaw(frozen: nn.Module, original: nn.Module) -> None:
    """Let the validator's frozen copy train the weights that the original does."""
    for made, given in zip(frozen.parameters(), original.parameters(), strict=True):
        made.requires_grad_(given.requires_grad)


class _Logits(nn.Module):
    """Of what a user's top gives. One column stands for the second of two classes."""

    def __init__(self, outputs: str) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, values: Tensor) -> Tensor:
        if self.outputs == "probabilities":
            both = torch.cat([1 - values, values], 1) if values.shape[1] == 1 else values
            return both.clamp(min=1e-30).log()
        return torch.cat([torch.zeros_like(values), values], 1) if values.shape[1] == 1 else values


class OwnArchitecture(TrainedModel):
    """A user's bottoms and top. Copies are trained from fresh weights, but frozen ones stay.

    `network` has `bottoms` and `top`. `kept` names the weights that could not be drawn afresh.
    """

    def __init__(self, network: Any, outputs: str = "logits", **training: Any) -> None:
        super().__init__(**training)
        bottoms = getattr(network, "bottoms", None)
        top = getattr(network, "top", None)
        require_modules(
            [*bottoms, top] if isinstance(bottoms, Sequence | nn.ModuleList) else [None]
        )
        self.network = network
        self.answers = require_choice("model.outputs", outputs, ("logits", "probabilities"))
        self.kept: list[str] = []

    def build(self, data: VerticalData) -> Federation:
        originals = [unwrapped(one) for one in (*self.network.bottoms, self.network.top)]
        if len(originals) - 1 != len(data.clients):
            raise UserError(
                f"The model has {len(originals) - 1} bottoms, but the data has "
                f"{len(data.clients)} clients. Set dataset.clients or dataset.columns to match."
            )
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
            outputs=self.answers,
        )
        assert isinstance(own.top, nn.Module)
        self.kept = []
        for adapted, original in zip((*own.bottoms, own.top), originals, strict=True):
            thaw(adapted, original)
            self.kept += redraw(adapted)
        types = [np.dtype(share.dtype) for share in own.test.features]
        bottoms = [
            BottomModel(nn.Sequential(_Cast(kind), bottom, _Cast(np.dtype(np.float32))))
            for kind, bottom in zip(types, own.bottoms, strict=True)
        ]
        top = nn.Sequential(own.top, _Cast(np.dtype(np.float32)), _Logits(own.outputs))
        federation = Federation(bottoms, TopModel(top)).train()
        if not any(one.requires_grad for one in federation.parameters()):
            raise UserError(
                "All of the model's weights are frozen, so there is nothing to train. Call "
                "requires_grad_(True) on those that your training changes."
            )
        return federation

    def notes(self) -> list[str]:
        notes = ["Your architecture, trained here from fresh weights."]
        if self.kept:
            names = listing(list(dict.fromkeys(self.kept)))
            notes.append(
                f"These weights are frozen or have no reset_parameters, and stay: {names}."
            )
        return notes


class _Cast(nn.Module):
    def __init__(self, kind: np.dtype) -> None:
        super().__init__()
        self.kind = torch.from_numpy(np.zeros(0, kind)).dtype

    def forward(self, values: Tensor) -> Tensor:
        return values.to(self.kind)


class _Sum(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def forward(self, joined: Tensor) -> Tensor:
        return joined.unflatten(1, (-1, self.classes)).sum(1)


class SummedModel(TrainedModel):
    """Each client sends logits from an MLP of `width`, and the server adds them up."""

    def __init__(self, width: int = 32, **training: Any) -> None:
        super().__init__(**training)
        self.width = require_int("model.width", width, 1, 4096)

    def build(self, data: VerticalData) -> Federation:
        classes = len(data.class_names)
        bottoms = [
            BottomModel(
                nn.Sequential(linear_bottom(share, self.width).net, nn.Linear(self.width, classes))
            )
            for share in data.train.features
        ]
        return Federation(bottoms, TopModel(_Sum(classes)))
