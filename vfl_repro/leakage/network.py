"""Building the attacked federation, and finding each bottom model's first linear layer."""

from dataclasses import dataclass
from typing import Protocol, cast, runtime_checkable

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
    """In evaluation mode, where a sample's output depends on that sample alone."""
    with seeded(stream_seed(setting.seed, "model")):
        bottoms, top = architecture.networks(
            setting.part_shape, setting.layout.parts, setting.classes
        )
    return Federation([BottomModel(net) for net in bottoms], TopModel(top)).eval()


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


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
    found = []
    for bottom in model.bottoms:
        layers = list(bottom.net) if isinstance(bottom.net, nn.Sequential) else []
        position = next((n for n, one in enumerate(layers) if isinstance(one, nn.Linear)), None)
        if position is None or layers[position].bias is None:
            raise UserError(
                "This inversion needs each bottom model to be an nn.Sequential whose first "
                "nn.Linear has a bias. Use model=cafe, or inversion=dlg or inverting_gradients."
            )
        layer = cast(nn.Linear, layers[position])
        name = next(name for name, module in model.named_modules() if module is layer)
        found.append(FirstLinear(name, nn.Sequential(*layers[:position]), layer))
    if len({(one.layer.in_features, one.layer.out_features) for one in found}) > 1:
        raise UserError("This inversion needs the bottom models' first linear layers of one size.")
    return found
