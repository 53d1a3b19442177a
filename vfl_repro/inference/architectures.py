"""Architectures to train with a listener on: a user's own, and one whose server only sums."""

from torch import Tensor, nn

from vfl_repro.data.types import VerticalData
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.federation.own.architecture import OwnArchitecture as OwnArchitecture
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.models.settings import SummedModelSettings
from vfl_repro.models.small import linear_bottom


class _Sum(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def forward(self, joined: Tensor) -> Tensor:
        return joined.unflatten(1, (-1, self.classes)).sum(1)


class SummedModel(SummedModelSettings, TrainedModel):
    """Each client sends logits from an MLP, and the server adds them up.

    Args:
        width: Of each client's hidden layer.
        epochs, batch_size, learning_rate, seed, select_on: As for every `TrainedModel`.
    """

    def build(self, data: VerticalData) -> Federation:
        classes = len(data.class_names)
        bottoms = []
        for share in data.train.features:
            hidden = linear_bottom(share, self.width).net
            bottoms.append(BottomModel(nn.Sequential(hidden, nn.Linear(self.width, classes))))
        return Federation(bottoms, TopModel(_Sum(classes)))
