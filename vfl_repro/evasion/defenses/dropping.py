"""The surest defence against a party: doing without it."""

from collections.abc import Sequence
from typing import Any, Self

from vfl_repro.data.kept import KeptParties
from vfl_repro.errors import UserError
from vfl_repro.evasion.defenses.hardening import Hardening
from vfl_repro.evasion.settings import DroppingSettings
from vfl_repro.evasion.threat import Threat
from vfl_repro.federation.combined import split_off
from vfl_repro.federation.defense import Plan, Stage, TrainingDefense
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.subject import Subject
from vfl_repro.models.remaining import Remaining
from vfl_repro.models.trees.model import TreeSubject


class Dropping(DroppingSettings, TrainingDefense):
    """Trains the model without some parties. They are sent nothing, and have no say in a decision.

    Args:
        parties: Those to drop, by name or by number from 1.
    """

    stage = Stage.PARTIES
    keeps_clients_apart = True
    suits = ("decisions", "labels", "features", "backdoor")

    def against(self, threat: Threat, names: Sequence[str]) -> Self:
        self.kept(names)
        return self

    def leaves(self, threat: Threat, names: Sequence[str]) -> tuple[Threat | None, Sequence[str]]:
        return self.threat_left(threat, names), [names[party] for party in self.kept(names)]

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        raise UserError(
            "Dropping changes who takes part, so it comes before a training. Train the subject "
            "that vfl_repro.evasion.defenses.dropping.remaining returns."
        )


def remaining(
    subject: Subject, defense: TrainingDefense | None
) -> tuple[Subject, TrainingDefense | None]:
    """The subject without the parties that `defense` drops, and the rest of that defence."""
    dropping, rest = split_off(defense, Dropping)
    if dropping is None:
        return subject, defense
    parties = KeptParties(tuple(subject.names), dropping.kept(subject.names))
    if subject.has_trees:
        return _trees_of(subject, parties), rest
    keeps_weights = rest is not None and only_hardens(rest) and rest.overrides("loss")
    return Remaining(subject, parties, keeps_weights), rest


def with_party_left(subject: Subject, defense: Any, party: int) -> tuple[Subject, Any, int]:
    """As `remaining`, with the new number from 0 of the party that a study is about."""
    left, rest = remaining(subject, defense)
    if left is subject:
        return subject, defense, party
    name = subject.names[party]
    if name not in left.names:
        raise UserError(f"The party {name!r} is dropped, so it takes no part. Choose another.")
    return left, rest, left.names.index(name)


def only_hardens(defense: TrainingDefense | None) -> bool:
    """Whether all of it can go on from a user's weights."""
    return defense is not None and all(isinstance(part, Hardening) for part in defense.parts)


def _trees_of(subject: Subject, parties: KeptParties) -> Subject:
    if not (isinstance(subject, TreeSubject) and subject.is_trained_here):
        raise UserError(
            "Your trees cannot be trained again here, so no party can be dropped from them. Train "
            "them without its columns and audit those, or use model=trees without model.weights."
        )
    return subject.without(parties)
