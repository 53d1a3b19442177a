"""A light federation of MLPs that fits any dataset."""

import math
from itertools import pairwise
from typing import Any

from torch import nn

from vfl_repro.data.types import Features, VerticalData
from vfl_repro.errors import require_int
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.federation.trained import TrainedModel


def linear_bottom(share: Features, width: int) -> BottomModel:
    """Linear-BN-ReLU over one client's flattened features."""
    linear = nn.Linear(math.prod(share.shape[1:]), width)
    return BottomModel(nn.Sequential(nn.Flatten(), linear, nn.BatchNorm1d(width), nn.ReLU()))


def hidden_layers(*widths: int) -> list[nn.Module]:
    """Linear-ReLU from each width to the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return layers


class SmallModel(TrainedModel):
    def __init__(self, width: int = 32, **training: Any) -> None:
        super().__init__(**training)
        self.width = require_int("model.width", width, 1, 4096)

    def build(self, data: VerticalData) -> Federation:
        bottoms = [linear_bottom(share, self.width) for share in data.train.features]
        hidden = hidden_layers(self.width * len(bottoms), 128, 64)
        top = nn.Sequential(*hidden, nn.Linear(64, len(data.class_names)))
        return Federation(bottoms, TopModel(top))

    def notes(self) -> list[str]:
        return ["Reduced model: a small MLP federation, not the paper's architecture."]
