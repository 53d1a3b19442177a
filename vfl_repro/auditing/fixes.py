"""Tries the defences that fit a finding, chooses one, and measures it on other samples."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vfl_repro.analysis.statistics import Estimate
from vfl_repro.auditing.examiner import Examiner, auditable, defended, highest, reason_for
from vfl_repro.auditing.scope import Scope
from vfl_repro.auditing.steps import Steps
from vfl_repro.auditing.survey import FIRST_LOOK, STANDING, Survey, Surveys
from vfl_repro.auditing.target import Target
from vfl_repro.data.splits import rows_of, stacked
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.evasion.reach import is_clipped
from vfl_repro.evasion.study import CLIP, EVASION
from vfl_repro.evasion.threat import Threat
from vfl_repro.federation.check import Finding, balanced_accuracy
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.subject import Subject
from vfl_repro.records.declaration import Check, Context, Fix
from vfl_repro.support.progress import until

if TYPE_CHECKING:
    from vfl_repro.auditing.study import AuditStudy

COST_WEIGHT = 2
LEAST_WORTH = 0.02
SKILL_KEPT = 0.5  # of the lead over chance, since a constant answer is safe and useless
CHOOSING_ROWS = 6000


class Measured(NamedTuple):
    """A model's balanced accuracy, and how to find its safety, which is dear."""

    skill: float
    safety: Callable[[], float]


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
    """The `chosen` fix, with its figure and costs on the finding's own samples.

    The figure `after` is None where it is doubted.
    """

    tried: list[Tried] = field(default_factory=list)
    chosen: Fix | None = None
    after: Estimate | None = None
    cost: float = np.nan
    balanced_cost: float = np.nan
    command: str = ""
    survey: Survey | None = None
    finding: Finding | None = None
    failure: str | None = None


class _Surveyed(NamedTuple):
    """One model, on the samples for choosing and on the test samples."""

    choosing: Surveys
    testing: Surveys


class Fixer:
    def __init__(
        self, study: "AuditStudy", subject: Subject, context: Context, *, scope: Scope, steps: Steps
    ) -> None:
        self.study = study
        self.subject = subject
        self.context = context
        self.scope = scope
        self.steps = steps
        self._models: dict[str, _Surveyed] = {}

    def _choose(self, fixes: Sequence[Fix], measure: Callable[[Fix | None], Measured]) -> Remedy:
        remedy = Remedy()
        chance = 1 / len(self.subject.class_names)
        before = measure(None)
        for fix in fixes:
            tried = Tried(fix)
            remedy.tried.append(tried)
            try:
                after = measure(fix)
                tried.cost = before.skill - after.skill
                if after.skill - chance < SKILL_KEPT * (before.skill - chance):
                    tried.flaw = "It gives up over half of the model's lead over guessing."
                    continue
                tried.gain = after.safety() - before.safety()
                if tried.worth < LEAST_WORTH:
                    tried.flaw = "It gains too little for what it costs."
            except (UserError, RuntimeError) as error:
                tried.flaw = reason_for(error)
        if sound := [tried for tried in remedy.tried if not tried.flaw]:
            remedy.chosen = max(sound, key=lambda tried: tried.worth).fix
        return remedy

    def for_evasion(self, found: Survey) -> Remedy:
        threat = found.threat

        def measure(fix: Fix | None) -> Measured:
            surveys = self._surveyed(fix, found).choosing
            skill = balanced_accuracy(surveys.target.right(threat), surveys.target.labels)
            return Measured(skill, lambda: _sampled(surveys[threat], 1).balanced(*STANDING))

        # Of equal fixes the first is chosen, and a clip needs no training.
        check = (EVASION.on_trees or EVASION) if self.subject.has_trees else EVASION
        fixes = sorted(check.fixes, key=lambda fix: fix is not CLIP)
        if threat.reach != "any" or is_clipped(found.target.victim, threat):
            fixes = [fix for fix in fixes if fix is not CLIP]
        remedy = self._choose(fixes, measure)
        if remedy.chosen:
            surveys = self._surveyed(remedy.chosen, found).testing
            remedy.survey = _sampled(surveys[threat], self.study.precision)
            remedy.after = remedy.survey.accuracy(*STANDING)
            lost = found.target.right(threat).astype(float) - surveys.target.right(threat)
            remedy.cost = lost.mean()
            remedy.balanced_cost = balanced_accuracy(lost, found.labels)
            changes = {"reach": threat.reach, "corrupt": threat.corrupt}
            remedy.command = self.context.command_for([remedy.chosen], changes)
        return remedy

    def _surveyed(self, fix: Fix | None, found: Survey) -> _Surveyed:
        """The model that is trained with `fix` against this survey's threat."""
        validation = self.subject.for_choosing()[1]
        defense = self._defense(fix, found.threat)
        key = repr([type(defense), defense and vars(defense)])
        if key not in self._models:
            victim = found.target.victim
            if fix:
                with until(self.steps.deadline):
                    victim = defended(self._under(fix, self.subject), defense, self.study.seed)[0]
            target = Target(victim, self.steps, self.study.seed)
            self._models[key] = _Surveyed(
                choosing=Surveys(target.for_choosing(validation), self.scope, FIRST_LOOK),
                testing=Surveys(target, self.scope, self.study.pool),
            )
        return self._models[key]

    def _under(self, fix: Fix | None, subject: Subject) -> Subject:
        """With the model that the fix's command would build."""
        model = self.context.model_for([fix]) if fix else None
        return subject if model is None else subject.with_model(model)

    def for_finding(self, check: Check, found: Finding) -> Remedy:
        party = self.scope.names.index(found.party)
        subject = self.subject
        data = swapped(subject.data)
        choosing = Subject(subject.fresh(), data, subject.device, decision=subject.decision)

        def examined(fix: Fix | None, subject: Subject, parties: Sequence[int]) -> Finding:
            defense = self._defense(fix, self.scope.threat)
            subject = self._under(fix, subject)
            examiner = Examiner(
                check, subject, defense, parties, steps=self.steps, seed=self.study.seed
            )
            return highest([examiner.finding(party) for party in examiner.parties])

        def measure(fix: Fix | None) -> Measured:
            finding = examined(fix, choosing, [party])
            if finding.balanced_accuracy is None and finding.is_doubted:
                raise UserError(finding.doubts[0].text)
            # A fresh training may not leak as the user's own weights do.
            harm = found if fix is None and found.of_given_weights else finding
            return Measured(finding.balanced_accuracy or 0.0, lambda: -harm.severity)

        remedy = self._choose(check.fixes, measure)
        if remedy.chosen:
            after = examined(remedy.chosen, self.subject, self.scope.untrusted)
            remedy.finding = after
            if after.status != "not tested":
                remedy.after = Estimate(after.at_worst, after.low, max(after.high, after.at_worst))
            remedy.cost = _fall(found.accuracy, after.accuracy)
            remedy.balanced_cost = _fall(found.balanced_accuracy, after.balanced_accuracy)
            remedy.command = self.context.command_for([remedy.chosen], {})
        return remedy

    def _defense(self, fix: Fix | None, threat: Threat) -> TrainingDefense | None:
        if fix is None:
            return None
        kind: Any = pkgutil.resolve_name(fix.target)
        defense = auditable(kind(**fix.settings))
        return defense and defense.against(threat, self.scope.names)


def _fall(before: float | None, after: float | None) -> float:
    return np.nan if before is None or after is None else before - after


def _sampled(survey: Survey, precision: float) -> Survey:
    while survey.can_grow and (not survey.looks or survey.unclarity > precision):
        survey.grow()
    # A doubted figure may still help to choose, but it is never promised.
    if survey.failure or (survey.doubts and not survey.target.choosing):
        raise UserError(survey.remarks)
    return survey


def swapped(data: VerticalData) -> VerticalData:
    """The data for choosing a fix, in which the other rows are trained on.

    A leak is measured on the training rows and a cost on the others, so these two change places.
    """
    held_out = min(len(data.train), CHOOSING_ROWS)
    return replace(
        data,
        train=rows_of(stacked(data.validation, data.test), slice(CHOOSING_ROWS)),
        validation=rows_of(data.train, slice(held_out // 4)),
        test=rows_of(data.train, slice(held_out // 4, held_out)),
    )
