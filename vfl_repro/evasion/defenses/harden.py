"""Training a model under a defence: ours from its start, a user's from its weights."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from vfl_repro.data.types import Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.evasion.defenses.hardening import Hardening
from vfl_repro.evasion.top import Top
from vfl_repro.evasion.victim import Victim, make_victim
from vfl_repro.federation.exchange import Exchange
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.federation.own import Validated
from vfl_repro.federation.own.copies import unwrapped
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.runtime import full_precision

CHECKED_SAMPLES = 256


class Retrained(TrainedModel):
    """Copies of a user's modules, all of whose weights go on training."""

    def __init__(self, bottoms: Sequence[nn.Module], top: nn.Module) -> None:
        super().__init__()
        self.bottoms = list(bottoms)
        self.top = top

    def build(self, data: VerticalData) -> Federation:
        bottoms, top = copy.deepcopy((self.bottoms, self.top))
        federation = Federation([BottomModel(net) for net in bottoms], TopModel(top))
        federation.train().requires_grad_()
        return federation

    def _key(self, untrained: Federation, data: VerticalData, epochs: int) -> str | None:
        # Our own models are known by their seed, but these start from the user's weights.
        return identify(self, epochs, data.train, data.validation)


def harden(
    model: TrainedModel, defense: Hardening, data: VerticalData, device: torch.device
) -> Federation:
    """The trained and frozen federation. `defense` has been set `against` a threat."""
    model = defense.scheduled(model, data)
    trained = model.federation(data, device, Exchange([defense], seed=model.seed))
    trained.top.net = defense.deployed(trained.top.net)
    return trained


def hardened_victim(
    model: TrainedModel, defense: Hardening, data: VerticalData, test: Split, device: torch.device
) -> Victim:
    federation = harden(model, defense, data, device)
    # A user's keep their adapters, which know how to call them.
    bottoms = [unwrapped(x) if isinstance(model, Retrained) else x for x in federation.bottoms]
    with full_precision():
        top = Top(federation.top)
        training = data.train.features
        return make_victim(bottoms, top, test, training, data.clients, device)


def hardened_own(own: Validated, plain: Victim, defense: Hardening) -> Victim:
    """A user's model, trained on from its weights."""
    if own.training is None or own.training_labels is None:
        raise UserError(
            "This defence trains the model. Pass training_features and training_labels."
        )
    shares = tuple(share for share in own.training if not isinstance(share, tuple))
    if len(shares) < len(own.training):
        raise UserError(
            "A defence in training needs bottoms with one input each. Join a client's inputs in "
            "one array, and split it in the bottom."
        )
    if len(own.training_labels) < 2:
        raise UserError("This defence trains the model, so it needs at least 2 training samples.")
    top = nn.Identity() if defense.replaces_top else own.top
    if not defense.replaces_top and (own.outputs != "logits" or not plain.top.differentiable):
        raise UserError(
            "This defence trains the top, which must be a torch module that returns logits. "
            "Change it, or use defense=bounded_vote, which replaces it."
        )
    assert isinstance(top, nn.Module)
    train = Split(shares, own.training_labels)
    # The last epoch is kept, so nothing is chosen on these.
    few = Split(tuple(x[:CHECKED_SAMPLES] for x in shares), train.labels[:CHECKED_SAMPLES])
    data = VerticalData("own", train, few, own.test, plain.clients, ("",) * plain.classes, "")
    model = Retrained(own.bottoms, top)
    return hardened_victim(model, defense, data, own.test, plain.embeddings.device)


def note_on(defense: Hardening, retrained: bool) -> str:
    clients = f"{defense.corrupt} corrupted client{'s' * (defense.corrupt != 1)}"
    start = "A copy of your model was trained further," if retrained else "The model was trained"
    return f"{start} against {clients}{defense.threat_in_words()}."
