"""Building the attacked federation, and finding each bottom model's first linear layer."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.leakage.layouts import Shape
from vfl_repro.leakage.server import Observation, Setting
from vfl_repro.support.randomness import stream_seed
from vfl_repro.support.runtime import seeded


@runtime_checkable
class ImageArchitecture(Protocol):
    """What the `_target_` of a leakage model's YAML file builds."""

    def networks(
        self, shape: Shape, parts: int, classes: int
    ) -> tuple[list[nn.Sequential], nn.Module]:
        """`parts` bottoms for inputs of `shape`, and the top that maps their outputs to logits."""


def build_federation(architecture: ImageArchitecture, setting: Setting) -> Federation:
    """A federation with fresh weights, in evaluation mode, where samples do not interact.

    Args:
        architecture: Builds the bottoms and the top.
        setting: Gives the parts' shape and number, the classes, and the weights' seed.
    """
    with seeded(stream_seed(setting.seed, "model")):
        bottoms, top = architecture.networks(
            setting.part_shape, setting.layout.parts, setting.classes
        )
    return Federation([BottomModel(net) for net in bottoms], TopModel(top)).eval()


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that have a gradient, by name."""
    named = model.named_parameters()
    return {name: parameter for name, parameter in named if parameter.requires_grad}


def is_plain_convolution(layer: nn.Conv2d) -> bool:
    """Whether it is one matrix product with the patches that `unfold` gives."""
    return (
        layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    )


@dataclass(frozen=True)
class FirstLinear:
    """A bottom model, cut at its first linear layer. `encoder` maps a part to its features H."""

    name: str
    encoder: nn.Sequential
    layer: nn.Linear

    @property
    def parameter_names(self) -> tuple[str, str]:
        return f"{self.name}.weight", f"{self.name}.bias"

    def parameters(self) -> Tensor:
        """[weight | bias], in float64."""
        return torch.cat([self.layer.weight, self.layer.bias[:, None]], dim=1).detach().double()

    def gradient(self, observation: Observation) -> Tensor:
        """[weight gradient | bias gradient], which is Vᵀ·[H | 1] / K, in float64."""
        weight, bias = (observation.gradients[name] for name in self.parameter_names)
        return torch.cat([weight, bias[:, None]], dim=1).double()


def first_linears(model: Federation) -> list[FirstLinear]:
    """Each bottom's, or a `UserError` if they cannot be found or differ in size."""
    found = [_first_linear(model, bottom.net) for bottom in model.bottoms]
    if len({(first.layer.in_features, first.layer.out_features) for first in found}) > 1:
        raise UserError("This inversion needs the bottom models' first linear layers of one size.")
    return found


def _first_linear(model: Federation, bottom: object) -> FirstLinear:
    layers = list(bottom) if isinstance(bottom, nn.Sequential) else []
    linear = next((layer for layer in layers if isinstance(layer, nn.Linear)), None)
    if linear is None or linear.bias is None:
        raise UserError(
            "This inversion needs each bottom model to be an nn.Sequential whose first "
            "nn.Linear has a bias. Use model=cafe, or inversion=dlg or inverting_gradients."
        )
    name = next(name for name, module in model.named_modules() if module is linear)
    encoder = nn.Sequential(*layers[: layers.index(linear)])
    return FirstLinear(name, encoder, linear)
