"""A light federation of MLPs that fits any dataset."""

import math
from itertools import pairwise

from torch import nn

from vfl_repro.data.types import Features, VerticalData
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.models.settings import SmallModelSettings

# Without decay, hundreds of epochs on so few rows end below a logistic regression.
FEW_ROWS = 1000
DECAY_ON_FEW_ROWS = 0.02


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


class SmallModel(SmallModelSettings, TrainedModel):
    """Each client has one linear layer with batch norm, and the server an MLP.

    Args:
        width: Of each client's embedding.
        weight_decay: Adam's. None is 0.02 where a small table gets extra epochs, and otherwise 0.
        epochs, batch_size, learning_rate, seed, select_on: As for every `TrainedModel`.
    """

    def build(self, data: VerticalData) -> Federation:
        bottoms = [linear_bottom(share, self.width) for share in data.train.features]
        hidden = hidden_layers(self.width * len(bottoms), 128, 64)
        top = nn.Sequential(*hidden, nn.Linear(64, len(data.class_names)))
        return Federation(bottoms, TopModel(top))

    def weight_decay_for(self, data: VerticalData) -> float:
        if self.weight_decay is not None:
            return self.weight_decay
        is_small_table = data.schema is not None and len(data.train) < FEW_ROWS
        return DECAY_ON_FEW_ROWS if is_small_table and self.epochs is None else 0.0

    def notes(self) -> list[str]:
        return ["Reduced model: a small MLP federation, not the paper's architecture."]
