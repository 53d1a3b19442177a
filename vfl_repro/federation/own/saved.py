"""A user's trained model, from a class of theirs and a safetensors file."""

from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from safetensors import SafetensorError
from safetensors.torch import load_model
from torch import nn

from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError, require_choice
from vfl_repro.federation.modules import BottomModel, Federation, TopModel


@runtime_checkable
class EvasionModel(Protocol):
    """What the `_target_` of a model's YAML file builds for the evasion study."""

    outputs: str

    def federation(self, data: VerticalData, device: torch.device) -> Federation: ...

    def notes(self) -> list[str]: ...


class OwnModel:
    """`network` is a module with `bottoms`, a list of one module per client, and `top`."""

    def __init__(self, network: nn.Module, weights: str, outputs: str = "logits") -> None:
        self.hold(network, outputs)
        _load(network, Path(str(weights)).expanduser())

    def hold(self, network: nn.Module, outputs: str) -> None:
        bottoms, top = parts_of(network)
        self.outputs = require_choice("model.outputs", outputs, ("logits", "probabilities"))
        self.network = network
        self._federation = Federation([BottomModel(net) for net in bottoms], TopModel(top))

    def federation(self, data: VerticalData, device: torch.device) -> Federation:
        if len(self._federation.bottoms) != len(data.clients):
            raise UserError(
                f"The model has {len(self._federation.bottoms)} bottoms, but the data has "
                f"{len(data.clients)} clients. Set dataset.clients or dataset.columns to match."
            )
        self.network.eval().requires_grad_(False).to(device)
        self._federation.eval()
        return self._federation.to(device)

    def notes(self) -> list[str]:
        return [
            "Your own model. The samples are the dataset's test split; if the model was trained on "
            "any of them, its accuracy is overstated."
        ]


def parts_of(network: nn.Module) -> tuple[list[nn.Module], nn.Module]:
    bottoms = getattr(network, "bottoms", None)
    top = getattr(network, "top", None)
    if not isinstance(bottoms, nn.ModuleList) or not isinstance(top, nn.Module):
        raise UserError(
            "model.network._target_ must build a torch module with `bottoms`, an nn.ModuleList "
            "of one module per client, and `top`, a module."
        )
    return list(bottoms), top


def _load(network: nn.Module, path: Path) -> None:
    if not path.is_file():
        raise UserError(f"model.weights={path} is not a file. Give the path of a safetensors file.")
    try:
        load_model(network, path)
    except SafetensorError as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}). Pickled checkpoints are never "
            "loaded: save the model with safetensors.torch.save_model(model, path)."
        ) from error
    except RuntimeError as error:
        raise UserError(
            f"{path} does not fit model.network. Build it with the arguments it was trained with.\n"
            f"{error}"
        ) from error
