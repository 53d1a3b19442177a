"""Defences of membership. A model that fits its rows less closely says less about them."""

import copy

from vfl_repro.data.types import VerticalData
from vfl_repro.federation.defense import Plan, Stage
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.inference.defenses.base import InferenceDefense
from vfl_repro.inference.settings import EarlyStoppingSettings, WeightDecaySettings
from vfl_repro.support.identity import is_ours


class EarlyStopping(EarlyStoppingSettings, InferenceDefense):
    """Keeps the epoch with the best validation accuracy, whatever `model.select_on` says.

    It takes no arguments.
    """

    protects = "membership"
    stops_early = True

    def scheduled(self, model: TrainedModel, data: VerticalData) -> TrainedModel:
        model = copy.copy(model)
        model.select_on = "validation"
        return model


class WeightDecay(WeightDecaySettings, InferenceDefense):
    """Pulls every weight towards 0, in a user's architecture as in ours.

    Args:
        weight: What is added to Adam's weight decay.
    """

    protects = "membership"
    stage = Stage.TRAINING
    keeps_clients_apart = True

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        if not is_ours(type(federation).__module__):  # a user's may make an optimiser of its own
            bottoms = federation.bottoms
            federation = Federation([], federation.top)
            federation.bottoms = bottoms
        federation.added_decay = self.weight
        return federation
