"""Applies a defence to the audited model, and runs a declared check on it for each party."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from vfl_repro.auditing.scope import Scope
from vfl_repro.auditing.steps import Steps
from vfl_repro.data.recording import Recording
from vfl_repro.data.types import Split
from vfl_repro.errors import UserError
from vfl_repro.evasion.defenses.defended import choosing_rows
from vfl_repro.evasion.defenses.defended import defended as defended
from vfl_repro.evasion.defenses.dropping import Dropping, remaining
from vfl_repro.evasion.victim import Victim
from vfl_repro.evasion.worst_case import UnsoundError
from vfl_repro.federation.check import NOTABLE, WIDEST, Examination, Finding
from vfl_repro.federation.combined import combination, split_off
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.subject import Subject
from vfl_repro.records.declaration import Check
from vfl_repro.records.doubts import FEW_SAMPLES, Doubt
from vfl_repro.support.fingerprint import (
    behaving_as,
    hashable,
    holds_users_code,
    identify,
    responses,
)
from vfl_repro.support.probes import checked

PROBED_ROWS = 128


def auditable(defense: object) -> TrainingDefense | None:
    """A list of defences becomes one."""
    given = combination(defense)
    if given is None:
        return None
    if isinstance(given, str):
        raise UserError(
            f"defense={given!r} is a name. Give an object: vfl_repro.inference.LabelDP()."
        )
    for part in given.parts if isinstance(given, TrainingDefense) else [given]:
        if not (isinstance(part, TrainingDefense) and part.can_be_audited):
            raise UserError(
                f"An audit cannot take the defence {type(part).__name__}. It takes those that "
                "change the trained model and add no noise to its answers, such as "
                "certified_training, bounded_vote, no_gradients, narrow or clipped_noise. Measure "
                "this one in its own study: evasion, inference, leakage or backdoor."
            )
    return cast(TrainingDefense, given)


def reason_for(error: UserError | RuntimeError) -> str:
    """Why a part cannot be done.

    torch raises a `RuntimeError` for a model that predicts but cannot train, which must not cost
    the other parts.
    """
    if isinstance(error, UnsoundError):
        raise error
    first_line = str(error).strip().partition("\n")[0]
    return str(error) if isinstance(error, UserError) else f"It failed in torch: {first_line}"


class Setup(NamedTuple):
    """What is audited under a defence. The parties that it drops are in none of these.

    Args:
        subject: The model and its data.
        scope: Who may attack.
        defense: The rest of the defence, set against the scope's threat. None if there is none.
    """

    subject: Subject
    scope: Scope
    defense: TrainingDefense | None

    def choosing_rows(self) -> Split:
        """Other rows than the test rows, which the defended model was not trained on."""
        return choosing_rows(self.subject, self.defense)


def applied(subject: Subject, scope: Scope, defense: object) -> Setup:
    """`defense` is one defence, a list of them, or None."""
    given = auditable(defense)
    bound = given and given.against(scope.threat, scope.names)
    dropping, _ = split_off(bound, Dropping)
    if given and dropping:
        scope = scope.without(dropping)
        idle = [part for part in given.parts if part.needs_attacker and not scope.untrusted]
        scope.notes += [
            f"{part.title} is left out, since no party is left to train against." for part in idle
        ]
    subject, rest = remaining(subject, bound)
    return Setup(subject, scope, rest)


def probe_victim(victim: Victim) -> list[object]:
    """All its embeddings, and the outputs and gradients of each module on a batch."""
    source = victim.source
    assert source is not None
    count = len(victim.labels)
    rows = np.arange(0, count, -(-count // PROBED_ROWS))
    found = [hashable(victim.embeddings), responses(victim.top, [victim.embeddings[rows]])]
    for client, bottom in enumerate(source.bottoms):
        found.append(responses(bottom, source.inputs(client, rows)))
    return list(found)


def behaviour_of(victim: Victim) -> str | None:
    """What the steps on this model are kept under, beside its identity."""
    assert victim.source is not None
    modules = victim.top.model, list(victim.source.bottoms)
    if not victim.top.differentiable or not holds_users_code(modules):
        return ""  # no step on a function is kept, and our own code needs no probe
    return checked(identify(modules, victim.source.test), partial(probe_victim, victim))


class Examiner:
    """One check of one model under one defence. What it finds is kept, for a resumed audit."""

    def __init__(
        self,
        check: Check,
        subject: Subject,
        defense: TrainingDefense | None,
        parties: Sequence[int],
        *,
        steps: Steps,
        seed: int,
        recording: Recording | None = None,
    ) -> None:
        self.check = check
        self.parties = list(parties) if check.by_party else [min(parties, default=0)]
        self.steps = steps
        defense = (defense or TrainingDefense()).deciding(subject.decision)
        # A recording needs no training, so what is found on it is not kept.
        key = None if recording else steps.key(self._identity(subject, defense, seed))
        self.examination = Examination(subject, defense, self.parties, seed, key, recording)

    def _identity(self, subject: Subject, defense: TrainingDefense, seed: int) -> str | None:
        # No small part of a user's check can be done again.
        if subject.has_trees or holds_users_code(self.check.measure):
            return None
        # A model that comes with weights is examined by its architecture alone.
        model = subject.fresh()
        examined = [model, subject.data, subject.device.type, subject.decision]
        key = identify(self.check.name, self.check.measure, examined, defense, seed)
        if holds_users_code(model, defense):
            return checked(key, partial(model.probe, subject.data, subject.device, [defense]))
        return key

    def finding(self, party: int) -> Finding:
        key = self.steps.key(self.examination.key, party)
        stored = self.steps.kept(key, lambda: asdict(self._measure(party)))
        doubts = [Doubt(**doubt) for doubt in stored.pop("doubts")]
        return Finding(**stored, doubts=doubts)

    def _measure(self, party: int) -> Finding:
        measure = self.check.measure
        with behaving_as(self.examination.key):
            found = measure and measure(self.examination, party)
        if not isinstance(found, Finding):
            raise UserError(f"The `measure` of the check {self.check.name} must return a Finding.")
        self._check_figures(found)
        doubts = list(found.doubts)
        if found.high - found.value > WIDEST and not found.is_doubted:
            text = (
                f"There are too few rows to tell: {found.metric} may be as high as "
                f"{found.high:.2f}. Use more rows."
            )
            harms = [metric.name for metric in self.check.metrics if metric.baseline]
            doubts.append(Doubt(FEW_SAMPLES, text, [found.metric, *harms], found.high))
        return replace(
            found,
            party=self.examination.subject.names[party],
            metrics={**found.metrics, found.metric: found.value},
            doubts=doubts,
        )

    def _check_figures(self, found: Finding) -> None:
        name = self.check.name
        if not found.low <= found.high or math.isnan(found.value) or math.isnan(found.baseline):
            raise UserError(f"The check {name} found no number for {found.metric}.")
        if found.value > found.high + NOTABLE:
            raise UserError(f"The check {name} found a {found.metric} above its own interval.")
        better_when_high = [metric.name for metric in self.check.metrics if metric.worse == "lower"]
        if found.metric in better_when_high:
            raise UserError(
                f"The check {name} has {found.metric} as its main figure, of which higher must be "
                "worse. Give the loss, such as an error rate."
            )


def highest(findings: Sequence[Finding]) -> Finding:
    return max(findings, key=lambda finding: (finding.at_worst, finding.severity))
