"""Training under a defence against evasion: ours from its start, a user's from its weights."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from vfl_repro.data.types import Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.evasion.defenses.hardening import Hardening
from vfl_repro.evasion.defenses.leaves import RobustLeaves
from vfl_repro.evasion.defenses.training import Clipping
from vfl_repro.evasion.top import Top
from vfl_repro.evasion.victim import Victim, make_victim, victim_of
from vfl_repro.federation.exchange import Exchange
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.federation.own.bottoms import OwnBottom
from vfl_repro.federation.own.copies import HALVES, precisions, unwrapped
from vfl_repro.federation.own.subject import Unpacking, packed
from vfl_repro.federation.own.top import OwnTop, Smoothed
from vfl_repro.federation.own.validator import Frozen
from vfl_repro.federation.subject import Subject
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.models.hardened import with_clip
from vfl_repro.models.trees.top import trees_of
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
        for module in federation.modules():  # a training needs more than half precision
            if isinstance(module, OwnBottom):
                module.half_type = None
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False  # which Adam refuses
        if precisions(federation).intersection(HALVES):
            federation.float()
        federation.train().requires_grad_()
        return federation

    def _key(self, untrained: Federation, data: VerticalData, epochs: int) -> str | None:
        # Our own models are known by their seed, but these start from the user's weights.
        return identify(self, epochs, data.train, data.validation)


def hardened(
    subject: Subject, defense: Hardening, split: str = "test", start: Frozen | None = None
) -> Victim:
    """The subject's model after a training under `defense`, which has been set `against` a threat.

    A model with weights goes on from `start`, by default the frozen one, on its training rows.
    """
    defense = defense.deciding(subject.decision)
    if isinstance(defense, RobustLeaves):
        return victim_of(defense.refitted(start or subject.frozen(split)), subject.clients)
    trees = trees_of(subject.frozen(split).top) if subject.has_trees else None
    if trees and (trees.holds_columns or not defense.replaces_top):
        raise UserError("This defence is for a network. For trees use defense=robust_leaves.")
    if isinstance(defense, Clipping):
        return clipped(victim_of(start or subject.frozen(split), subject.clients))
    if subject.has_weights:
        start = start or subject.frozen(split)
        model: TrainedModel = _retrained(start, defense)
        data = _training_data(start, subject)
        test = start.test
        training = start.training
    else:
        model = subject.fresh()
        data = subject.data
        test = getattr(data, split)
        training = list(data.train.features)
    model = defense.scheduled(model, data)
    trained = model.federation(data, subject.device, Exchange([defense], seed=model.seed))
    trained.top.net = defense.deployed(trained.top.net)
    bottoms = list(trained.bottoms)
    if subject.has_weights:  # a user's keep only the adapters that know how to call them
        nets = map(unwrapped, bottoms)
        bottoms = [net.net if isinstance(net, Unpacking) else net for net in nets]
    with full_precision():
        victim = make_victim(
            bottoms,
            Top(trained.top, decision=subject.decision),
            test=test,
            training=training,
            clients=data.clients,
            device=subject.device,
        )
    return replace(victim, unsteady=start.unsteady) if start else victim


def clipped(victim: Victim) -> Victim:
    assert victim.source is not None
    if victim.source.training is None:
        raise UserError("defense=clip takes its ranges from training data. Pass training_features.")
    if not isinstance(victim.top.model, nn.Module):
        raise UserError(
            "defense=clip needs a top that is a torch module. Clip in your own function, and say "
            "so with threat.clip=true."
        )
    model = with_clip(victim.top.model, *victim.source.ranges)
    deployed = victim.deployed and replace(victim.deployed, clip=model[0])
    top = Top(model, victim.top.outputs, victim.decision)
    return replace(victim, top=top, deployed=deployed)


def _retrained(start: Frozen, defense: Hardening) -> Retrained:
    top = start.top
    outputs = start.outputs
    if isinstance(top, Smoothed):
        outputs = top.outputs
        top = top.smooth
    if defense.replaces_top:
        top = nn.Identity()
    elif not isinstance(top, nn.Module):
        vote = ", or use defense=bounded_vote, which replaces it" if defense.can_vote else ""
        raise UserError(
            f"This defence trains the top, which must be a torch module. Change it{vote}."
        )
    elif outputs != "logits":
        if not isinstance(top, OwnTop):
            shapes = [tuple(part.shape[1:]) for part in start.embeddings]
            top = OwnTop(top, shapes, form="joined", dtype="float32", numpy=False)
        top = copy.copy(top)
        top.unsaturates = True  # so that it gives logits
    bottoms = [
        Unpacking(bottom, share) if isinstance(share, tuple) else bottom
        for bottom, share in zip(start.bottoms, start.test.features, strict=True)
    ]
    return Retrained(bottoms, top)


def _training_data(start: Frozen, subject: Subject) -> VerticalData:
    if start.training is None or start.training_labels is None:
        raise UserError(
            "This defence trains the model. Pass training_features and training_labels."
        )
    shares = tuple(map(packed, start.training, subject.names))
    labels = start.training_labels
    if len(labels) < 2:
        raise UserError("This defence trains the model, so it needs at least 2 training samples.")
    # The last epoch is kept, so nothing is chosen on these.
    few = Split(tuple(share[:CHECKED_SAMPLES] for share in shares), labels[:CHECKED_SAMPLES])
    return VerticalData(
        name="own",
        train=Split(shares, labels),
        validation=few,
        test=few,
        clients=subject.clients,
        class_names=subject.class_names,
        checksum="",
    )


def note_on(defense: Hardening, goes_on: bool) -> str:
    """`goes_on` is whether the training started from the model's own weights."""
    if isinstance(defense, Clipping):
        return "A clip was added to the top. It keeps each value within its range in training."
    clients = (
        "1 corrupted client" if defense.corrupt == 1 else f"{defense.corrupt} corrupted clients"
    )
    start = "A copy of the model was trained further," if goes_on else "The model was trained"
    return f"{start} against {clients}{defense.threat_in_words()}."
