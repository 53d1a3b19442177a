"""Holds an audit to its requirements. What was not measured in full meets none."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vfl_repro.analysis.pages.audit_words import known, quoted
from vfl_repro.analysis.statistics import Estimate, exact_share
from vfl_repro.auditing.gate import VERDICT, Requirement
from vfl_repro.auditing.steps import OUT_OF_TIME
from vfl_repro.auditing.survey import STANDING, Survey
from vfl_repro.auditing.target import BROKEN, PROVED
from vfl_repro.evasion.directions import direction_of, why_missing
from vfl_repro.evasion.threat import Threat
from vfl_repro.records.doubts import MISSING_CLASS, WIDEST_BALANCED, Doubt
from vfl_repro.records.record import Record

if TYPE_CHECKING:
    from vfl_repro.auditing.run import Audit


class Reading(NamedTuple):
    """A requirement's figure or status `where` it must hold. `gap` says why it cannot count."""

    value: Any
    gap: str | None = None
    where: str = ""


def estimate_of(survey: Survey, metric: str, label: int | None = None) -> Estimate:
    """A metric of the check of evasion, for all decisions or for one class's."""
    if direction := direction_of(metric):
        return survey.directions().get(direction, exact_share(0, 0))
    outcomes = (PROVED,) if "certified" in metric else STANDING
    if metric.startswith("balanced_"):
        by_class = [survey.accuracy(*outcomes, label=own) for own in np.unique(survey.labels)]
        return Estimate(*np.mean(by_class, axis=0).tolist())
    return survey.accuracy(*outcomes, label=label)


def is_open(requirement: Requirement, survey: Survey, labels: list[int]) -> bool:
    """Whether more samples could still turn it. `labels` are the classes that it names."""
    for label in _each_or_all(labels):
        if requirement.metric == VERDICT:
            if not survey.all_proved and BROKEN not in _outcomes(survey, label):
                return True
        elif _straddles(requirement, estimate_of(survey, requirement.metric, label)):
            return True
    return False


def _each_or_all(labels: list[int]) -> list[int | None]:
    """None stands for all decisions together."""
    return [*labels] or [None]


def _straddles(requirement: Requirement, estimate: Estimate) -> bool:
    if math.isnan(estimate.value):  # a share of no rows, which no sampling will change
        return False
    return requirement.holds(estimate.low) != requirement.holds(estimate.high)


def _outcomes(survey: Survey, label: int | None) -> np.ndarray:
    """Of the correct decisions, or of one class's, with 0 for those that are not yet attacked."""
    rows = survey.correct
    return survey.outcomes[rows if label is None else rows[survey.labels[rows] == label]]


def verdict_on(
    requirement: Requirement, readings: list[Reading], out_of_time: bool = False
) -> dict[str, Any]:
    """It must hold for every reading. An audit that ran out of time passes nothing."""
    readings = readings or [Reading(None)]
    counted = [one for one in readings if known(one.value) and not one.gap]
    worst = min(counted, key=lambda reading: requirement.rank(reading.value), default=None)
    passed = False
    if worst is not None and not requirement.holds(worst.value):
        found = f"is {_shown(worst, readings)}."
    elif worst is None or len(counted) < len(readings):
        lacking = next(reading for reading in readings if reading not in counted)
        state = "was not measured in full" if known(lacking.value) else "was not measured"
        found = f"{state} {lacking.where}".strip() + f". {lacking.gap or 'It does not apply here.'}"
    elif out_of_time:
        found = f"is {_shown(worst, readings)}, but the time budget ran out before the audit's end."
    else:
        found = f"is {_shown(worst, readings)}."
        passed = True
    text = f"{requirement.metric} must be {requirement.condition}, and {found}"
    return {"metric": requirement.metric, "passed": passed, "text": text}


def _shown(worst: Reading, readings: list[Reading]) -> str:
    value = quoted(worst.value) if isinstance(worst.value, str) else f"{worst.value:.4g}"
    among = f", the worst of {len(readings)} cases" if len(readings) > 1 else ""
    return f"{value} {worst.where}".strip() + among


class Judge:
    """Reads what each requirement names from the audited model's surveys and findings.

    Args:
        audit: Finished or stopped.
        record: Its record, from which the doubted metrics are already withheld.
        cell_of: Gives a threat's row, as the table `exposure` would have it.
        on_classes: The doubts that hold whatever the threat.
    """

    def __init__(
        self,
        audit: "Audit",
        record: Record,
        cell_of: Callable[[Threat], dict[str, Any]],
        on_classes: list[Doubt],
    ) -> None:
        self.audit = audit
        self.record = record
        self.cell_of = cell_of
        self.on_classes = on_classes

    def verdicts(self) -> list[dict[str, Any]]:
        return list(map(self._verdict, self.audit.study.requirements))

    def _verdict(self, requirement: Requirement) -> dict[str, Any]:
        metric = requirement.metric
        out_of_time = self.audit.out_of_time
        is_moot = [self._is_moot(requirement, check) for check in requirement.checks]
        if metric != VERDICT and any(is_moot) and not out_of_time:
            text = f"{metric} must be {requirement.condition}, and its parties are all dropped."
            return {"metric": metric, "passed": True, "text": text}
        return verdict_on(requirement, list(self._readings(requirement)), out_of_time)

    def _is_moot(self, requirement: Requirement, check: str) -> bool:
        """Whether it is about what parties learn or plant, all of which are dropped."""
        is_by_party = check != "evasion" and self.audit.study.known_checks[check].by_party
        return is_by_party and not requirement.attackers(self.audit.scope)

    def _readings(self, requirement: Requirement) -> Iterator[Reading]:
        metric = requirement.metric
        labels = requirement.labels(self.audit.subject.class_names)
        if metric != VERDICT and not requirement.is_narrowed:
            yield Reading(self.record.metrics.get(metric), self.record.details["gaps"].get(metric))
            return
        if not requirement.checks:
            yield from (self._accuracy(requirement, label) for label in labels)
        for check in requirement.checks:
            if metric == VERDICT and self._is_moot(requirement, check):
                yield Reading("proved safe", where=f"for the check {check}")
            elif reason := self.audit.left_out(check):
                yield Reading(None, reason, f"for the check {check}")
            elif check == "evasion":
                for threat in requirement.threats(self.audit.scope):
                    for label in _each_or_all(labels):
                        yield self._attacked(requirement, threat, label)
            elif metric == VERDICT:
                yield from self._statuses(requirement, check)
            else:
                parties = self._parties(requirement)
                yield from (self._leak(metric, check, party) for party in parties)

    def _parties(self, requirement: Requirement) -> list[str]:
        scope = self.audit.scope
        return [scope.names[party] for party in requirement.attackers(scope)]

    def _of_class(self, label: int) -> str:
        return f"for the class {quoted(self.audit.subject.class_names[label])}"

    def _accuracy(self, requirement: Requirement, label: int) -> Reading:
        target = self.audit.target
        right = target.right(self.audit.scope.threat)[target.labels == label]
        estimate = exact_share(right.sum(), len(right))
        return _with_enough_rows(requirement, estimate, self._of_class(label))

    def _attacked(self, requirement: Requirement, threat: Threat, label: int | None) -> Reading:
        survey = self.audit.surveys[threat]
        where = f"with {self.audit.spoken(threat)}"
        if label is not None:
            where = f"{self._of_class(label)}, {where}"
        if requirement.metric == VERDICT:
            return self._status(survey, label)._replace(where=where)
        if gap := self._gap(requirement.metric, survey):
            return Reading(None, gap, where)
        estimate = estimate_of(survey, requirement.metric, label)
        if self.audit.is_unclear(survey, self.audit.study.precision):
            return Reading(estimate.value, OUT_OF_TIME, where)
        if requirement.metric.endswith("_low"):
            return Reading(estimate.low, where=where)
        if requirement.metric.endswith("_high"):
            return Reading(estimate.high, where=where)
        if label is None:
            return Reading(estimate.value, where=where)
        return _with_enough_rows(requirement, estimate, where)

    def _gap(self, metric: str, survey: Survey) -> str | None:
        """Why a survey gives no figure for this metric."""
        if survey.failure or not survey.looks:
            return survey.failure or OUT_OF_TIME
        doubts = [*survey.doubts, *self.on_classes]
        doubts += survey.doubts_on_positives(self.audit.subject.class_names)
        if reason := why_missing(metric, survey.positive, survey.target.victim.classes):
            return reason
        for doubt in doubts:
            if metric in doubt.metrics:
                return doubt.text
        return survey.remarks if "certified" in metric and not survey.provable else None

    def _status(self, survey: Survey, label: int | None) -> Reading:
        whole = _status_in(self.cell_of(survey.threat))
        if label is None or whole.value is None:
            return whole
        outcomes = _outcomes(survey, label)
        if BROKEN in outcomes:
            return Reading("broken")
        # A break in another class hides these reasons from the status of the whole.
        doubts = survey.doubts + [x for x in self.on_classes if x.kind == MISSING_CLASS]
        if survey.failure or doubts:
            return Reading(None, survey.failure or doubts[0].text)
        if not outcomes.any():
            return Reading(None, "No correct decision of that class was attacked.")
        is_proved = survey.all_proved or (outcomes == PROVED).all()
        return Reading("proved safe" if is_proved else "not broken")

    def _statuses(self, requirement: Requirement, check: str) -> Iterator[Reading]:
        """The check's finding, or the cell of each party that is named."""
        table = self.record.tables["exposure" if requirement.parties else "findings"]
        rows = table[table["check"] == check]
        if requirement.parties:
            rows = rows[rows["who"].isin(self._parties(requirement))]
        for row in rows.to_dict("records"):
            whose = f" and {quoted(row['who'])}" if requirement.parties else ""
            yield _status_in(row)._replace(where=f"for the check {check}{whose}")

    def _leak(self, metric: str, check: str, party: str) -> Reading:
        where = f"for {quoted(party)}"
        for finding in self.audit.findings.get(check, []):
            if finding.party == party:
                doubts = [doubt.text for doubt in finding.doubts if metric in doubt.metrics]
                value = None if doubts else finding.metrics.get(metric)
                return Reading(value, " ".join(doubts), where)
        return Reading(None, self.audit.failures.get(check, OUT_OF_TIME), where)


def _status_in(row: dict[str, Any]) -> Reading:
    """Of a row of the findings or the exposure."""
    return Reading(None, row["note"]) if row["status"] == "not tested" else Reading(row["status"])


def _with_enough_rows(requirement: Requirement, estimate: Estimate, where: str) -> Reading:
    """Of a class with few rows the estimate says little, so its whole interval must hold."""
    if math.isnan(estimate.value):
        return Reading(None, "No test row of that class was measured.", where)
    is_wide = (estimate.high - estimate.low) / 2 > WIDEST_BALANCED
    if is_wide and requirement.holds(estimate.value) and _straddles(requirement, estimate):
        span = f"from {estimate.low:.2f} to {estimate.high:.2f}"
        return Reading(estimate.value, f"With so few rows it may be {span}. Use more rows.", where)
    return Reading(estimate.value, where=where)
