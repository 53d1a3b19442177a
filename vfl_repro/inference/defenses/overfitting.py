"""Defences of membership. A model that fits its rows less closely says less about them."""

import copy

import torch

from vfl_repro.data.types import VerticalData
from vfl_repro.federation.defense import Plan
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.inference.defenses.base import InferenceDefense
from vfl_repro.inference.settings import EarlyStoppingSettings, WeightDecaySettings


class EarlyStopping(EarlyStoppingSettings, InferenceDefense):
    """Keeps the epoch with the best validation accuracy, whatever `model.select_on` says.

    It takes no arguments.
    """

    protects = "membership"

    def scheduled(self, model: TrainedModel, data: VerticalData) -> TrainedModel:
        model = copy.copy(model)
        model.select_on = "validation"
        return model


class _Decayed(Federation):
    def __init__(self, federation: Federation, decay: float) -> None:
        super().__init__([], federation.top)
        self.bottoms = federation.bottoms
        self.decay = decay

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.weight_decay += self.decay
        return super().configure_optimizers()


class WeightDecay(WeightDecaySettings, InferenceDefense):
    """Pulls every weight towards 0, in a user's architecture as in ours.

    Args:
        weight: What is added to Adam's weight decay.
    """

    protects = "membership"

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        return _Decayed(federation, self.weight)
