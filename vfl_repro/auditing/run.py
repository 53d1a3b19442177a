"""The order of an audit's work: what matters most comes first, in case the time runs out."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from vfl_repro.analysis.pages.audit_words import assumption, coalition
from vfl_repro.auditing.examples import find_examples
from vfl_repro.auditing.fixes import Fixer, Remedy
from vfl_repro.auditing.gate import CHECK_OF
from vfl_repro.auditing.leaks import Leak, observer
from vfl_repro.auditing.plan import Plan, Scope
from vfl_repro.auditing.ranking import rank
from vfl_repro.auditing.steps import Steps
from vfl_repro.auditing.subject import Defense, Subject, reason_for
from vfl_repro.auditing.survey import STANDING, Survey, Surveys
from vfl_repro.auditing.target import PROVED, Target
from vfl_repro.errors import UserError
from vfl_repro.evasion.rounds.cautions import missing_gradients
from vfl_repro.evasion.threat import Threat
from vfl_repro.support.progress import OutOfTimeError

Task = tuple[str, Callable[[], None]]
LEAKS = {
    "labels": "what each party learns of the labels",
    "features": "what the server learns of each party's data",
    "gradients": "what the weights' gradients give away",
}


class Audit:
    """Holds what has been found. `failures` says why a part could not be done."""

    def __init__(
        self, subject: Subject, scope: Scope, plan: Plan, defense: Defense, steps: Steps
    ) -> None:
        self.subject = subject
        self.scope = scope
        self.plan = plan
        self.steps = steps
        defense = defense and defense.against(scope.threat, scope.names)
        self.defense = defense
        steps.announce("Preparing and checking the model")
        self.target = Target(subject.defended(defense, plan.seed), steps, plan.seed)
        self.surveys = Surveys(self.target, scope, plan.pool)
        self.ranking: pd.DataFrame | None = None
        self.examples: list[dict[str, Any]] | None = None
        self.leaks: dict[str, list[Leak]] = {}
        self.remedies: dict[Threat | str, Remedy] = {}
        self.failures: dict[str, str] = {}
        self.finished: set[str] = set()
        self.out_of_time = False

    def run(self) -> None:
        try:
            for description, work in self._tasks():
                self.steps.announce(description)
                work()
        except OutOfTimeError:
            self.out_of_time = True

    @property
    def main_threats(self) -> list[Threat]:
        """Those that each have a finding."""
        return [x for one in self.scope.assumptions() for x in self.scope.coalitions(one)]

    @property
    def all_threats(self) -> list[Threat]:
        scope = self.scope
        return [
            threat
            for one in scope.assumptions(self.plan.betas)
            for threat in (
                *(scope.among(one, [x]) for x in scope.untrusted),
                *scope.coalitions(one),
            )
        ]

    def worst_leak(self, check: str) -> Leak | None:
        leaks = self.leaks.get(check, [])
        return max(leaks, key=lambda x: (x.status == "broken", x.severity), default=None)

    def _tasks(self) -> Iterator[Task]:
        plan = self.plan
        evasion = "evasion" in self.plan.checks
        required = {CHECK_OF[one.metric] for one in plan.requirements}
        leaks = {
            check: (f"Training, to see {what}", partial(self._attempt, check, self._listen))
            for check, what in LEAKS.items()
            if check in plan.checks
        }
        if "evasion" in required:
            yield from self._sample([self.scope.threat], plan.precision)
        yield from (task for check, task in leaks.items() if check in required)
        if evasion:
            yield from self._sample([self.scope.threat], 1)
            yield "Ranking the parties", partial(self._attempt, "ranking", self._rank)
            yield from self._sample(self.main_threats, 1)
        yield from (task for check, task in leaks.items() if check not in required)
        if evasion:
            yield from self._sample(self.all_threats, 1)
            yield from self._sample(self.main_threats, plan.precision)
            yield "Looking for small edits", partial(self._attempt, "examples", self._find_examples)
        if plan.fixes and self.defense is None:
            yield from self._fix()
        if evasion:
            yield from self._sample(self.all_threats, 2 * plan.precision)

    def _sample(self, threats: list[Threat], precision: float) -> Iterator[Task]:
        """Each look goes to the threat whose answer is the least clear."""
        surveys = [self.surveys[threat] for threat in threats]
        while unclear := [one for one in surveys if self.is_unclear(one, precision)]:
            survey = max(unclear, key=lambda one: (not one.looks, one.looks and one.unclarity))
            size = survey.sizes[survey.looks]
            yield f"Attacking {size:,} decisions: {self._spoken(survey.threat)}", survey.grow

    def is_unclear(self, survey: Survey, precision: float) -> bool:
        """Also while a requirement's limit lies within the interval."""
        if not survey.can_grow or not survey.looks:
            return survey.can_grow
        for one in self.plan.requirements if survey.threat == self.scope.threat else ():
            kinds = STANDING if "robust" in one.metric else (PROVED,)
            _, low, high = survey.accuracy(*kinds)
            if CHECK_OF[one.metric] == "evasion" and one.holds(low) != one.holds(high):
                return True
        return survey.unclarity > precision

    def _spoken(self, threat: Threat) -> str:
        names = [self.scope.names[one] for one in threat.corruptible(self.scope.names)]
        return f"{coalition(names, threat.corrupt)}, {assumption(vars(threat), short=True)}"

    def _attempt(self, part: str, work: Callable[[str], None]) -> None:
        try:
            work(part)
        except (UserError, RuntimeError) as error:
            self.failures[part] = reason_for(error)
        else:
            self.finished.add(part)

    def _rank(self, _: str) -> None:
        self.ranking = rank(self.target, self.scope)

    def _find_examples(self, _: str) -> None:
        scope = self.scope
        count = self.plan.examples
        ranked = () if self.ranking is None else map(scope.names.index, self.ranking["party"])
        editing = replace(scope.threat, reach="features")
        parties = [
            party
            for party in dict.fromkeys([*ranked, *scope.untrusted])
            if self.surveys[scope.among(editing, [party])].status == "broken"
        ]
        names = self.subject.class_names
        key = self.target.key("examples", editing, parties, count, names, self.subject.clients)
        search = partial(find_examples, self.target, scope, parties, count, names)
        self.examples = self.steps.kept(key, search)

    def _listen(self, check: str) -> None:
        bounded = replace(self.scope.threat, reach="bounded")
        if missing_gradients(self.target.attacker(bounded)):
            raise UserError(
                "The top model passes back no gradients, so it cannot be trained here, and a leak "
                "is measured during a training. Audit a torch top that is trained as yours is."
            )
        training = self.subject.training_under(self.defense)
        parties = self.scope.untrusted
        watcher = observer(
            check, training, parties, self.steps, self.plan.seed, self.subject.device
        )
        found = self.leaks.setdefault(check, [])
        failures = []
        for party in parties:
            try:
                found.append(watcher.leak(party))
            except UserError as error:
                failures.append(f"{self.scope.names[party]}: {error}")
        if failures:
            raise UserError(failures[0])

    def _fix(self) -> Iterator[Task]:
        fixer = Fixer(self.subject, self.scope, self.plan, self.steps)
        threats = self.main_threats if "evasion" in self.plan.checks else []
        tasks: dict[Threat | str, tuple[str, Callable[[], Remedy]]] = {
            threat: (self._spoken(threat), partial(fixer.for_evasion, self.surveys[threat]))
            for threat in sorted(threats, key=lambda one: one != self.scope.threat)
            if self.surveys[threat].status == "broken"
        }
        for check in LEAKS:
            if (leak := self.worst_leak(check)) and leak.status == "broken":
                tasks[check] = f"leaking {check}", partial(fixer.for_leak, check, leak)

        def remedy(finding: Threat | str) -> None:
            try:
                self.remedies[finding] = tasks[finding][1]()
            except (UserError, RuntimeError) as error:
                self.remedies[finding] = Remedy(failure=reason_for(error))

        for finding, (name, _) in tasks.items():
            yield f"Trying defences against {name}", partial(remedy, finding)
