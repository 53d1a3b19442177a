"""Tries the defences that fit a finding, chooses one, and measures it on other samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from vfl_repro.analysis.statistics import Estimate
from vfl_repro.auditing.leaks import Leak, Training, balanced_accuracy, observer
from vfl_repro.auditing.plan import Plan, Scope
from vfl_repro.auditing.steps import Steps
from vfl_repro.auditing.subject import Fix, Subject, auditable, reason_for
from vfl_repro.auditing.survey import FIRST_LOOK, STANDING, Survey, Surveys
from vfl_repro.auditing.target import Target
from vfl_repro.data.types import Features, Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.evasion import AdversarialTraining, BoundedVote, CertifiedTraining, Threat
from vfl_repro.evasion.victim import Victim
from vfl_repro.inference import ClientVotes, IsotropicNoise, LabelDP, NarrowEmbedding, NoGradients
from vfl_repro.leakage.defenses import ClippedNoise
from vfl_repro.support.progress import until

FIXES = {
    "evasion": (
        Fix("bounded_vote", BoundedVote, "Give each party one bounded vote"),
        Fix("certified_training", CertifiedTraining, "Train against a proof of the worst case"),
        Fix("adversarial_training", AdversarialTraining, "Train against attacks"),
    ),
    "labels": (
        Fix("no_gradients", NoGradients, "Send the parties no gradients"),
        Fix("isotropic_noise", IsotropicNoise, "Add noise to the gradients", {"ratio": 10}),
        Fix("label_dp", LabelDP, "Train on randomised labels", {"epsilon": 1}),
    ),
    "features": (
        Fix("client_votes", ClientVotes, "Have each party send only its vote"),
        Fix("narrow", NarrowEmbedding, "Have each party send one number", {"width": 1}),
    ),
    "gradients": tuple(
        Fix("clipped_noise", ClippedNoise, "Add noise to the weights' gradients", {"sigma": sigma})
        for sigma in (0.01, 0.1)
    ),
}
COST_WEIGHT = 2
LEAST_WORTH = 0.02
SKILL_KEPT = 0.5  # of the lead over chance, since a constant answer is safe and useless
CHOOSING_ROWS = 6000
# A model's balanced accuracy, and how to find its safety, which is dear.
Measured = tuple[float, Callable[[], float]]


@dataclass
class Tried:
    """On the samples for choosing. `cost` is in balanced accuracy, and a `flaw` rules it out."""

    fix: Fix
    gain: float = np.nan
    cost: float = np.nan
    flaw: str | None = None

    @property
    def worth(self) -> float:
        return self.gain - COST_WEIGHT * max(0.0, self.cost)


@dataclass
class Remedy:
    """The `chosen` fix, with its figure and costs on the finding's own samples."""

    tried: list[Tried] = field(default_factory=list)
    chosen: Fix | None = None
    after: Estimate | None = None
    cost: float = np.nan
    balanced_cost: float = np.nan
    command: str = ""
    survey: Survey | None = None
    leak: Leak | None = None
    failure: str | None = None


class Fixer:
    def __init__(self, subject: Subject, scope: Scope, plan: Plan, steps: Steps) -> None:
        self.subject = subject
        self.scope = scope
        self.plan = plan
        self.steps = steps
        self._models: dict[str, tuple[Surveys, Surveys]] = {}

    def _choose(self, check: str, measure: Callable[[Fix | None], Measured]) -> Remedy:
        remedy = Remedy()
        chance = 1 / len(self.subject.class_names)
        skill, safety = measure(None)
        for fix in FIXES[check]:
            remedy.tried.append(tried := Tried(fix))
            try:
                skilled, safer = measure(fix)
                tried.cost = skill - skilled
                if skilled - chance < SKILL_KEPT * (skill - chance):
                    tried.flaw = "It gives up over half of the model's lead over guessing."
                    continue
                tried.gain = safer() - safety()
                if tried.worth < LEAST_WORTH:
                    tried.flaw = "It gains too little for what it costs."
            except (UserError, RuntimeError) as error:
                tried.flaw = reason_for(error)
        if sound := [one for one in remedy.tried if not one.flaw]:
            remedy.chosen = max(sound, key=lambda one: one.worth).fix
        return remedy

    def for_evasion(self, found: Survey) -> Remedy:
        threat = found.threat
        validation = self.subject.validation()

        def measure(fix: Fix | None) -> Measured:
            surveys = self._surveys(fix, threat, found.target.victim, validation)[0]
            skill = balanced_accuracy(surveys.target.right(threat), surveys.target.labels)
            return skill, lambda: _sampled(surveys[threat], 1).balanced(*STANDING)

        remedy = self._choose("evasion", measure)
        if remedy.chosen:
            surveys = self._surveys(remedy.chosen, threat, found.target.victim, validation)[1]
            remedy.survey = _sampled(surveys[threat], self.plan.precision)
            remedy.after = remedy.survey.accuracy(*STANDING)
            before = found.target.right(threat)
            after = surveys.target.right(threat)
            remedy.cost = before.mean() - after.mean()
            remedy.balanced_cost = balanced_accuracy(before * 1.0 - after, found.labels)
            changes = {"reach": threat.reach, "corrupt": threat.corrupt}
            remedy.command = self.subject.command(remedy.chosen, changes)
        return remedy

    def _surveys(
        self, fix: Fix | None, threat: Threat, plain: Victim, validation: Split
    ) -> tuple[Surveys, Surveys]:
        """Of the model trained against this threat: on the validation and the test samples."""
        defense = fix.make().against(threat, self.scope.names) if fix else None
        key = repr([fix.name, vars(defense)] if fix else None)
        if key not in self._models:
            with until(self.steps.deadline):
                victim = self.subject.victim(defense, fix) if fix else plain
            target = Target(victim, self.steps, self.plan.seed)
            choosing = Surveys(target.for_choosing(validation), self.scope, FIRST_LOOK)
            self._models[key] = choosing, Surveys(target, self.scope, self.plan.pool)
        return self._models[key]

    def for_leak(self, check: str, found: Leak) -> Remedy:
        subject = self.subject
        party = self.scope.names.index(found.party)
        setting = self.steps, self.plan.seed, subject.device

        def training(fix: Fix | None) -> Training:
            return subject.training_under(auditable(fix.make()) if fix else None)

        def measure(fix: Fix | None) -> Measured:
            model, data, defense = training(fix)
            leak = observer(check, (model, swapped(data), defense), [party], *setting).leak(party)
            return leak.balanced_accuracy or 0.0, lambda: -leak.severity

        remedy = self._choose(check, measure)
        if remedy.chosen:
            watcher = observer(check, training(remedy.chosen), self.scope.untrusted, *setting)
            leak = remedy.leak = highest(list(map(watcher.leak, self.scope.untrusted)))
            remedy.after = Estimate(leak.value, leak.low, leak.high)
            remedy.cost = (found.accuracy or 0) - (leak.accuracy or 0)
            remedy.balanced_cost = (found.balanced_accuracy or 0) - (leak.balanced_accuracy or 0)
            remedy.command = subject.command(remedy.chosen, {})
        return remedy


def highest(leaks: Sequence[Leak]) -> Leak:
    return max(leaks, key=lambda leak: (leak.value, leak.severity))


def _sampled(survey: Survey, precision: float) -> Survey:
    while survey.can_grow and (not survey.looks or survey.unclarity > precision):
        survey.grow()
    if reason := survey.failure or survey.gave_up:
        raise UserError(reason)
    return survey


def swapped(data: VerticalData) -> VerticalData:
    """For choosing. A leak is measured on the training rows and a cost on the others, so here the
    others are trained on, and the training rows are held out.
    """
    pairs = zip(data.validation.features, data.test.features, strict=True)
    labels = np.concatenate([data.validation.labels, data.test.labels])
    held_out = min(len(data.train), CHOOSING_ROWS)
    return replace(
        data,
        train=_rows(Split(tuple(map(_stacked, pairs)), labels), slice(CHOOSING_ROWS)),
        validation=_rows(data.train, slice(held_out // 4)),
        test=_rows(data.train, slice(held_out // 4, held_out)),
    )


def _stacked(parts: Sequence[Features]) -> Features:
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


def _rows(split: Split, rows: slice) -> Split:
    return Split(tuple(share[rows] for share in split.features), split.labels[rows])
