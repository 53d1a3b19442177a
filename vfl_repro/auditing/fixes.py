"""Trains the candidates for a plan, and measures each on rows that give no figure to report."""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vfl_repro.analysis.pages.audit_words import listed
from vfl_repro.auditing.examiner import Examiner, Setup, applied, defended, reason_for
from vfl_repro.auditing.findings import id_of
from vfl_repro.auditing.run import Audit
from vfl_repro.auditing.skill import Skill, skill_of
from vfl_repro.auditing.survey import FIRST_LOOK, STANDING, Surveys
from vfl_repro.auditing.target import Target
from vfl_repro.data.splits import rows_of, stacked
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.evasion.defenses.dropping import only_hardens
from vfl_repro.evasion.reach import is_clipped
from vfl_repro.evasion.study import CLIP, EVASION
from vfl_repro.federation.check import Finding
from vfl_repro.federation.combined import combination
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.subject import Subject
from vfl_repro.records.declaration import Check, Fix, overrides_for

CHOOSING_ROWS = 6000
AFRESH = Fix("none", "vfl_repro.federation.TrainingDefense", "Train the architecture afresh")

Json = dict[str, Any]
Job = Callable[[], Json]


def dropping(parties: Sequence[str]) -> list[Fix]:
    """The fix that drops these parties, or no fix."""
    if not parties:
        return []
    advice = f"Train without {listed(parties)}"
    return [Fix("drop", "vfl_repro.evasion.Dropping", advice, {"parties": list(parties)})]


def defense_of(fixes: Sequence[Fix]) -> TrainingDefense | None:
    return combination([pkgutil.resolve_name(fix.target)(**fix.settings) for fix in fixes])


def spelt(fixes: Sequence[Fix]) -> str:
    return " ".join(overrides_for(fixes))


@dataclass(frozen=True)
class Concern:
    """A broken finding, and the `fixes` to try. `worst` is None for flipped decisions."""

    id: str
    check: Check
    fixes: Sequence[Fix]
    worst: Finding | None = None

    @property
    def is_evasion(self) -> bool:
        return self.worst is None


class Model(NamedTuple):
    """Its skill on the rows for choosing, and on those for reporting."""

    validation: Skill
    test: Skill

    def as_json(self) -> Json:
        return {"validation": asdict(self.validation), "test": asdict(self.test)}


class Trial(NamedTuple):
    """One model against one concern. Its `safety` is a share, of which more is better."""

    safety: float = np.nan
    balanced_accuracy: float = np.nan
    robust_recall: float | None = None
    failure: str | None = None


class Trials:
    """The changed models of one audit. Each is measured once, and many side by side."""

    def __init__(self, audit: Audit) -> None:
        self.audit = audit
        self.subject = audit.subject
        self.untrusted = [audit.scope.names[party] for party in audit.scope.untrusted]
        self.has_trusted = len(self.untrusted) < len(audit.scope.names)
        self._found: dict[str, Json] = {}

    @property
    def parties_do_harm(self) -> bool:
        """Whether dropping partners could close any finding."""
        by_party = [check for check in self.audit.party_checks if check.by_party]
        return self._flips_decisions or any(map(self._is_broken, by_party))

    @property
    def _flips_decisions(self) -> bool:
        audit = self.audit
        return any(audit.surveys[threat].status == "broken" for threat in audit.main_threats)

    @property
    def anything_is_broken(self) -> bool:
        return self.parties_do_harm or any(map(self._is_broken, self.audit.party_checks))

    def _is_broken(self, check: Check) -> bool:
        return any(found.status == "broken" for found in self.audit.findings.get(check.name, []))

    def concerns(self, dropped: Sequence[str]) -> list[Concern]:
        """What is broken without these partners: decisions first, and then the worst leak."""
        leaks = []
        for check in self.audit.party_checks:
            if found := self._open(check, dropped):
                worst = max(found, key=lambda finding: finding.severity)
                leaks.append(Concern(check.name, check, check.fixes, worst))
        leaks.sort(key=lambda concern: -(concern.worst.severity if concern.worst else 0))
        concerns = [*self._of_decisions(dropped), *leaks]
        # A threat that can be avoided for free is not worth accuracy, unless it is the only one.
        others = [check for check in self.audit.party_checks if not check.aside]
        if self._flips_decisions or any(map(self._is_broken, others)):
            return [concern for concern in concerns if not concern.check.aside]
        return concerns

    def _open(self, check: Check, dropped: Sequence[str]) -> list[Finding]:
        findings = self.audit.findings.get(check.name, [])
        staying = [found for found in findings if not check.by_party or found.party not in dropped]
        # Whatever protected a recorded training is no part of the plan's.
        if self.audit.sources.recording_for(check):
            return staying
        return [found for found in staying if found.status == "broken"]

    def _of_decisions(self, dropped: Sequence[str]) -> list[Concern]:
        """Only under the main threat, since a model is trained against one."""
        audit = self.audit
        threat = audit.scope.threat
        if not audit.checks_evasion or audit.surveys[threat].status != "broken":
            return []
        if len(dropped) == len(self.untrusted):
            return []
        check = (EVASION.on_trees or EVASION) if self.subject.has_trees else EVASION
        # Of equal fixes the first is chosen, and a clip needs no training.
        fixes = sorted(check.fixes, key=lambda fix: fix is not CLIP)
        if threat.reach != "any" or is_clipped(audit.target.victim, threat):
            fixes = [fix for fix in fixes if fix is not CLIP]
        return [Concern(id_of(threat), check, fixes)]

    def train_all(self, candidates: Iterable[Sequence[Fix]]) -> None:
        self._run({_key(None, fixes): partial(self._skills, fixes) for fixes in candidates})

    def failure(self, fixes: Sequence[Fix]) -> str | None:
        """Why there is no model with these fixes."""
        self.train_all([fixes])
        return self._found[_key(None, fixes)].get("failure")

    def model(self, fixes: Sequence[Fix]) -> Model:
        if failure := self.failure(fixes):
            raise UserError(failure)
        found = self._found[_key(None, fixes)]
        return Model(*(Skill.from_json(found[split]) for split in Model._fields))

    def unchanged(self, fixes: Sequence[Fix]) -> Model:
        """The model that compares fairly with this one, on the same validation rows.

        A user's weights have seen those rows, and so has a model that goes on from them.
        """
        setup = self._setup(fixes, self.subject)
        goes_on = not fixes or (setup.subject.has_weights and only_hardens(setup.defense))
        return self.model([AFRESH] if self.subject.has_weights and not goes_on else [])

    def alone(self) -> Model | None:
        """The model of the trusted parties alone, if there can be one."""
        fixes = dropping(self.untrusted)
        if not self.has_trusted or self.failure(fixes):
            return None
        return self.model(fixes)

    def try_all(self, base: Sequence[Fix], concerns: Sequence[Concern]) -> None:
        """Each concern with `base` alone, and with each of its fixes added."""
        jobs = {}
        for concern in concerns:
            for fixes in [*([*base, fix] for fix in concern.fixes), base] if concern.fixes else ():
                jobs[_key(concern, fixes)] = self._job(concern, fixes)
        self._run(jobs)

    def against(self, concern: Concern, fixes: Sequence[Fix]) -> Trial:
        key = _key(concern, fixes)
        self._run({key: self._job(concern, fixes)})
        found = self._found[key]
        if "test" in found:
            self._found.setdefault(_key(None, fixes), found)
        return Trial(**{name: found[name] for name in Trial._fields if name in found})

    def _job(self, concern: Concern, fixes: Sequence[Fix]) -> Job:
        if concern.worst is None:
            return partial(self._attacked, fixes)
        return partial(self._examined, concern.check, concern.worst, fixes)

    def _run(self, jobs: dict[str, Job]) -> None:
        new = {key: job for key, job in jobs.items() if key not in self._found}
        results = self.audit.steps.side_by_side([partial(self._tried, job) for job in new.values()])
        self._found |= dict(zip(new, results, strict=True))

    def _tried(self, job: Job) -> Json:
        try:
            return job()
        except (UserError, RuntimeError) as error:
            return {"failure": reason_for(error)}

    def subject_for(self, fixes: Sequence[Fix], subject: Subject) -> Subject:
        """With the model that the command for these fixes would build."""
        changes = [fix for fix in fixes if fix is not AFRESH]
        model = self.audit.context.model_for(changes) if changes else None
        return subject if model is None else subject.with_model(model)

    def _setup(self, fixes: Sequence[Fix], subject: Subject) -> Setup:
        return applied(subject, self.audit.scope, defense_of(fixes))

    def _trained(self, fixes: Sequence[Fix]) -> tuple[Surveys, Model]:
        """The model with these fixes, ready to be attacked on the validation rows."""
        audit = self.audit
        setup = self._setup(fixes, self.subject_for(fixes, self.subject))
        rows = setup.choosing_rows()
        victim = defended(setup.subject, setup.defense, audit.study.seed)[0]
        testing = Target(victim, audit.steps, audit.study.seed)
        choosing = testing.for_choosing(rows)
        model = Model(skill_of(choosing, setup.scope), skill_of(testing, setup.scope))
        return Surveys(choosing, setup.scope, FIRST_LOOK), model

    def _skills(self, fixes: Sequence[Fix]) -> Json:
        return self._trained(fixes)[1].as_json()

    def _attacked(self, fixes: Sequence[Fix]) -> Json:
        surveys, model = self._trained(fixes)
        if (defense := defense_of(fixes)) and defense.filters:
            raise UserError("Behind a filter, the attacks on decisions cannot be measured.")
        survey = surveys[surveys.scope.threat]
        if survey.can_grow:
            survey.grow()
        if survey.failure:
            raise UserError(survey.remarks)
        positive = model.validation.positive
        recall = None if positive is None else survey.accuracy(*STANDING, label=positive).value
        return model.as_json() | {
            "safety": survey.balanced(*STANDING),
            "balanced_accuracy": model.validation.balanced_accuracy,
            "robust_recall": recall,
        }

    def _examined(self, check: Check, worst: Finding, fixes: Sequence[Fix]) -> Json:
        audit = self.audit
        subject = self.subject
        data = swapped(subject.data)
        choosing = Subject(subject.fresh(), data, subject.device, decision=subject.decision)
        setup = self._setup(fixes, self.subject_for(fixes, choosing))
        party = setup.scope.names.index(worst.party) if check.by_party else 0
        examiner = Examiner(
            check, setup.subject, setup.defense, [party], steps=audit.steps, seed=audit.study.seed
        )
        finding = examiner.finding(party)
        if finding.balanced_accuracy is None and finding.is_doubted:
            raise UserError(finding.doubts[0].text)
        # A fresh training may not leak as the user's own weights do.
        is_unfixed = not any(fix in check.fixes for fix in fixes)
        harm = worst if is_unfixed and worst.of_given_weights else finding
        return {"safety": -harm.severity, "balanced_accuracy": finding.balanced_accuracy or 0.0}


def _key(concern: Concern | None, fixes: Sequence[Fix]) -> str:
    return repr([concern and concern.id, sorted(fix.overrides for fix in fixes)])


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
