"""The order of an audit's work: what matters most comes first, in case the time runs out."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import nn

from vfl_repro.analysis.pages.audit_words import STATUSES, assumption, coalition
from vfl_repro.auditing.examiner import Examiner, applied, behaviour_of, defended, reason_for
from vfl_repro.auditing.examples import find_examples
from vfl_repro.auditing.judge import is_open
from vfl_repro.auditing.news import News
from vfl_repro.auditing.ranking import rank
from vfl_repro.auditing.scope import NOBODY_LEFT, Scope
from vfl_repro.auditing.sources import Sources
from vfl_repro.auditing.steps import Steps
from vfl_repro.auditing.survey import Survey, Surveys
from vfl_repro.auditing.target import Target
from vfl_repro.auditing.tasks import Task, in_turn, work_through
from vfl_repro.errors import UserError
from vfl_repro.evasion.defenses.defended import origin_under, require_exportable
from vfl_repro.evasion.deliverables import Deliverables
from vfl_repro.evasion.rounds.cautions import missing_gradients
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.victim import Victim
from vfl_repro.federation.check import Finding
from vfl_repro.federation.subject import Subject
from vfl_repro.federation.trained import SINGLE_THREAD_PARAMETERS
from vfl_repro.records.declaration import Check, Context
from vfl_repro.records.record import Record
from vfl_repro.support import cache, processes
from vfl_repro.support.files import destination
from vfl_repro.support.fingerprint import holds_users_code
from vfl_repro.support.keys import identifies_job
from vfl_repro.support.progress import OutOfTimeError, until

if TYPE_CHECKING:
    from vfl_repro.auditing.study import AuditStudy

FIRST_LOOK_ONLY = 1.0  # as a precision, which any sample meets
SECONDS_TO_PREPARE = 20  # at the least, whatever the budget: without a model there is no record
BUSY_WORKERS = 2  # so many have enough to do with whole tasks
LOADED_BY_CHECKS = ("vfl_repro.inference.checks", "vfl_repro.leakage.checks")


class Audit:
    """Does the work, and holds what has been found.

    `findings` has each party's, by check. `failures` says why a part could not be done.
    """

    def __init__(self, study: "AuditStudy", subject: Subject, context: Context) -> None:
        self.study = study
        self.context = context
        scope = Scope(
            study.threat, subject.names, subject.is_built_in, subject.label_holder, subject.dropped
        )
        self.subject, self.scope, self.defense = applied(subject, scope, study.defense)
        self.steps = Steps(study.minutes, context.started, self._gate_folder())
        self._deliverables = Deliverables(self._export_path(), None)

        self.steps.announce("Preparing and checking the model")
        self.sources = Sources(study.messages, subject, is_defended=study.defense is not None)
        for requirement in study.requirements:
            requirement.check_names(self.scope, subject.class_names)
        victim, model_notes = self._prepared()
        self.steps.behaviour = behaviour_of(victim)
        self.notes = [*subject.notes, *model_notes, *self.scope.notes, *self.sources.notes]
        self._deliverables.check(victim)
        self.target = Target(victim, self.steps, study.seed)
        if self._may_fork():
            self.steps.workers = study.workers or processes.usable_cores()
            for name in LOADED_BY_CHECKS:  # once, and not in every worker
                import_module(name)
        self.surveys = Surveys(self.target, self.scope, study.pool)
        self.ranking: pd.DataFrame | None = None
        self.examples: list[dict[str, Any]] | None = None
        self.findings: dict[str, list[Finding]] = {}
        self.failures: dict[str, str] = {}
        self.finished: set[str] = set()
        self.out_of_time = False
        self._can_judge = False  # whether the required metrics have been measured

    def _gate_folder(self) -> str:
        """A gate on a user's code works in a cache of its own, which lasts until its verdict."""
        measures = [check.measure for check in self.party_checks]
        is_users = not self.subject.is_built_in or holds_users_code(self.study.defense, measures)
        if not (self.study.requirements and is_users):
            return ""
        config = self.context.config
        settings = {key: config[key] for key in config if identifies_job(key) and key != "minutes"}
        return f"gates/{cache.digest(repr(settings), self.subject.checksum)}"

    def _prepared(self) -> tuple[Victim, list[str]]:
        deadline = max(self.steps.deadline, time.monotonic() + SECONDS_TO_PREPARE)
        try:
            with until(deadline), cache.within(self.steps.subfolder):
                return defended(self.subject, self.defense, self.study.seed)
        except OutOfTimeError:
            raise UserError(
                f"minutes={self.study.minutes:g} ran out while the model was training, so nothing "
                "was audited. Raise minutes, or run it again to go on from the last epoch."
            ) from None

    def _may_fork(self) -> bool:
        """Whether copies of this process can work on the model, and gain by it.

        A model without a key may hold a connection or threads, as the libraries of trees do. A
        large one keeps the cores busy by itself, and its copies would fill the memory.
        """
        if not processes.can_fork() or self.subject.has_trees or self.target.key() is None:
            return False
        modules = [self.target.victim.top.model, *self.target.source.bottoms]
        networks = nn.ModuleList(module for module in modules if isinstance(module, nn.Module))
        return sum(weights.numel() for weights in networks.parameters()) < SINGLE_THREAD_PARAMETERS

    def _export_path(self) -> Any:
        path = destination("export", self.study.export, self.context.folder, self.context.in_sweep)
        if path:
            require_exportable(self.defense)
        return path

    def run(self) -> None:
        news = News(self)
        required = self._required_tasks()
        self._can_judge = not required
        try:
            for task in work_through([*required, *self._tasks()], self.steps):
                self._can_judge = self._can_judge or task is required[-1]
                news.tell()
        except OutOfTimeError:
            self.out_of_time = True

    def close(self) -> None:
        """Once all work on this audit is done, its plan included."""
        if self._can_judge:
            self.steps.forget()

    def export(self, record: Record) -> None:
        origin = origin_under(self.subject, self.defense)
        self._deliverables.write(record, self.target.victim, self.scope.threat, Server(), origin)

    def left_out(self, check: str) -> str | None:
        """Why a check does not run, if it does not."""
        if check not in self.study.chosen:
            return "The setting checks leaves it out."
        if not self.scope.untrusted:  # every decision then stands, and no party learns anything
            is_by_party = check != "evasion" and self.study.known_checks[check].by_party
            return NOBODY_LEFT if is_by_party else None
        if check == "evasion" and self.defense and self.defense.filters:
            return (
                "These attacks are not adapted to a filter, and would overrate it. Those of the "
                "check backdoor are."
            )
        return None

    @property
    def checks_evasion(self) -> bool:
        return not self.left_out("evasion")

    @property
    def party_checks(self) -> list[Check]:
        """All but evasion, whether they were chosen or not. Each has a finding for each party."""
        checks = [check for name, check in self.study.known_checks.items() if name != "evasion"]
        return [check.on_trees or check for check in checks] if self.subject.has_trees else checks

    @property
    def main_threats(self) -> list[Threat]:
        """Those that each have a finding."""
        if not self.checks_evasion:
            return []
        scope = self.scope
        if not scope.untrusted:
            return [scope.threat]
        return [threat for reach in scope.assumptions() for threat in scope.coalitions(reach)]

    @property
    def all_threats(self) -> list[Threat]:
        """With each party alone, and the other sizes of a nudge."""
        if not self.scope.untrusted:
            return []
        threats: list[Threat] = []
        for reach in self.scope.assumptions(self.study.betas) if self.checks_evasion else ():
            threats += [self.scope.among(reach, [party]) for party in self.scope.untrusted]
            threats += self.scope.coalitions(reach)
        return threats

    def worst_finding(self, check: str) -> Finding | None:
        found = self.findings.get(check, [])
        return max(found, key=lambda own: (-STATUSES.index(own.status), own.severity), default=None)

    def _checks(self, required: bool) -> list[Check]:
        """Those that run, and that a requirement rests on, or that none does."""
        named = {name for requirement in self.study.requirements for name in requirement.checks}
        chosen = [check for check in self.party_checks if not self.left_out(check.name)]
        return [check for check in chosen if (check.name in named) == required]

    def _required_tasks(self) -> list[Task]:
        requirements = self.study.requirements if self.checks_evasion else ()
        named = [threat for one in requirements for threat in one.threats(self.scope)]
        looks = self._sample(named, self.study.precision)
        return [*looks, *map(self._examination, self._checks(required=True))]

    def _tasks(self) -> Iterator[Task]:
        precision = self.study.precision
        checks = self._checks(required=False)
        headline = _assumed(self.scope.threat)
        main = sorted(self.main_threats, key=lambda threat: _assumed(threat) != headline)
        ranking = Task("Ranking the parties", partial(self._attempt, "ranking", self._rank))
        first_looks = self._sample(main, FIRST_LOOK_ONLY)
        has_attacks = self.checks_evasion and bool(self.scope.untrusted)
        if has_attacks:
            yield from [first_looks[0], ranking, *first_looks[1:]]
        yield from (self._examination(check) for check in checks if not check.is_dear)
        yield from self._sample(self.all_threats, FIRST_LOOK_ONLY)
        yield from self._sample(main, precision, first=2)
        if has_attacks:
            editing = [threat for threat in main if threat.reach == "features"]
            find = partial(self._attempt, "examples", self._find_examples)
            examples = Task("Looking for small edits", find)
            chain = [ranking, *self._sample(editing, precision), examples]
            yield replace(examples, jobs=[partial(in_turn, chain)])
        yield from (self._examination(check) for check in checks if check.is_dear)
        yield from self._sample(self.all_threats, 2 * precision, first=2)

    def _sample(self, threats: list[Threat], precision: float, first: int = 1) -> list[Task]:
        """A task for each look and assumption. Within one, a coalition builds on its members."""
        groups: dict[Threat, list[Survey]] = {}
        for threat in threats:
            groups.setdefault(_assumed(threat), []).append(self.surveys[threat])
        most = max((len(self.surveys[threat].sizes) for threat in threats), default=0)
        last = 1 if precision == FIRST_LOOK_ONLY else most
        looks = range(first, last + 1)
        return [self._look(group, look, precision) for look in looks for group in groups.values()]

    def _look(self, surveys: list[Survey], look: int, precision: float) -> Task:
        def lags(survey: Survey) -> bool:
            return survey.looks < look and self.is_unclear(survey, precision)

        def grow(*some: Survey) -> None:
            for survey in some:
                while lags(survey):
                    survey.grow()

        widest = surveys[-1]
        work = partial(grow, *surveys)
        jobs = [work]
        if look == 1 and self._has_spare_workers:
            parties = self.scope.attackers(widest.threat)
            alone = [self.scope.among(widest.threat, [party]) for party in parties]
            jobs[:0] = [partial(grow, self.surveys[threat]) for threat in alone]
        size = widest.sizes[min(look, len(widest.sizes)) - 1]
        description = f"Attacking {size:,} decisions: {self.spoken(widest.threat)}"
        return Task(description, work, jobs, is_needed=lambda: any(map(lags, surveys)))

    @property
    def _has_spare_workers(self) -> bool:
        """Whether tasks are worth dividing by party, though the parts repeat what they share."""
        return (self.steps.workers or 1) > BUSY_WORKERS

    def is_unclear(self, survey: Survey, precision: float) -> bool:
        """Also while a requirement's limit lies within the interval."""
        if not survey.can_grow or not survey.looks:
            return survey.can_grow
        for requirement in self.study.requirements:
            labels = requirement.labels(self.subject.class_names)
            is_named = survey.threat in requirement.threats(self.scope)
            if is_named and is_open(requirement, survey, labels):
                return True
        return survey.unclarity > precision

    def spoken(self, threat: Threat) -> str:
        names = [self.scope.names[party] for party in self.scope.attackers(threat)]
        return f"{coalition(names, threat.corrupt)}, {assumption(vars(threat), short=True)}"

    def _attempt(self, part: str, work: Callable[[], None]) -> None:
        try:
            work()
        except (UserError, RuntimeError) as error:
            self.failures[part] = reason_for(error)
        else:
            self.finished.add(part)

    def _rank(self) -> None:
        self.ranking = rank(self.target, self.scope)

    def _find_examples(self) -> None:
        scope = self.scope
        ranked = () if self.ranking is None else map(scope.names.index, self.ranking["party"])
        editing = replace(scope.threat, reach="features")
        parties = [
            party
            for party in dict.fromkeys([*ranked, *scope.untrusted])
            if self.surveys[scope.among(editing, [party])].status == "broken"
        ]
        count = self.study.examples
        classes = self.subject.class_names
        key = self.target.key("examples", editing, parties, count, classes, self.subject.clients)
        self.examples = self.steps.kept(
            key, lambda: find_examples(self.target, scope, parties, count, classes)
        )

    def _examination(self, check: Check) -> Task:
        work = partial(
            self._attempt, check.name, partial(self._examine, check, self.scope.untrusted)
        )
        workers = self.steps.workers or 1
        shares = workers // 2 if self._has_spare_workers else 1
        if check.is_dear:  # these come last, when nothing else keeps the workers busy
            shares = workers
        jobs = []
        for share in range(min(shares, len(self.scope.untrusted)) if check.by_party else 0):
            examine = partial(self._examine, check, self.scope.untrusted[share::shares])
            jobs.append(partial(self._attempt, check.name, examine))
        return Task(f"Training, for the check: {check.title.lower()}", work, jobs)

    def _examine(self, check: Check, parties: Sequence[int]) -> None:
        bounded = replace(self.scope.threat, reach="bounded")
        if not self.subject.has_trees and missing_gradients(self.target.attacker(bounded)):
            raise UserError(
                "The top model passes back no gradients, so it cannot be trained here, and this "
                "is measured during a training. Audit a torch top that is trained as yours is."
            )
        examiner = Examiner(
            check,
            self.subject,
            self.defense,
            parties,
            steps=self.steps,
            seed=self.study.seed,
            recording=self.sources.recording_for(check),
        )
        found = self.findings.setdefault(check.name, [])
        failures = []
        for party in examiner.parties:
            try:
                found.append(examiner.finding(party))
            except UserError as error:
                who = f"{self.scope.names[party]}: " if check.by_party else ""
                failures.append(f"{who}{error}")
        if failures:
            raise UserError(failures[0])


def _assumed(threat: Threat) -> Threat:
    """What the threat lets a party do, whoever that is."""
    return replace(threat, corrupt=1, trusted=())
