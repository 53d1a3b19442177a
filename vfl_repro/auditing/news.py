"""One plain line for each finding, as soon as it is settled.

A line says what was seen. Only the record says "proved safe", since that rests on all the rest.
"""

from typing import TYPE_CHECKING

from vfl_repro.auditing.scope import NOBODY_LEFT
from vfl_repro.auditing.survey import Survey
from vfl_repro.auditing.target import BROKEN
from vfl_repro.records.declaration import Check

if TYPE_CHECKING:
    from vfl_repro.auditing.run import Audit


class News:
    def __init__(self, audit: "Audit") -> None:
        self.audit = audit
        self._told: set[object] = set()

    def tell(self) -> None:
        """Of the findings that have been settled since the last call."""
        audit = self.audit
        for threat in audit.main_threats:
            survey = audit.surveys[threat]
            if threat not in self._told and not audit.is_unclear(survey, audit.study.precision):
                self._told.add(threat)
                audit.steps.say(self._of_survey(survey))
        for check in audit.party_checks:
            is_over = check.name in audit.finished or check.name in audit.failures
            if check.name not in self._told and is_over:
                self._told.add(check.name)
                audit.steps.say(self._of_check(check))

    def _of_survey(self, survey: Survey) -> str:
        if not self.audit.scope.untrusted:
            return NOBODY_LEFT
        threat = self.audit.spoken(survey.threat)
        if survey.status == "not tested":
            return f"Not tested: {threat}. {survey.remarks}"
        attacked = survey.outcomes > 0
        broken = survey.outcomes == BROKEN
        if not broken.any():
            return f"No flip found: {threat}. {attacked.sum():,} correct decisions were tried."
        what = "correct decisions"
        positive = self.audit.subject.positive
        if positive is not None and survey.attacked(positive).size:
            outcomes = survey.attacked(positive)
            what += f" for {self.audit.subject.class_names[positive]!r}"
        else:
            outcomes = survey.attacked()
        if survey.doubts or not (outcomes == BROKEN).any():
            return f"Broken: {threat}. Attacks flip some correct decisions."
        flipped = (outcomes == BROKEN).sum()
        return f"Broken: {threat}. Attacks flip {flipped:,} of {len(outcomes):,} {what}."

    def _of_check(self, check: Check) -> str:
        title = check.title.lower()
        found = self.audit.worst_finding(check.name)
        failure = self.audit.failures.get(check.name)
        if found is None or (failure and found.status != "broken"):
            return f"Not tested: {title}. {failure}"
        who = f" ({found.party})" if check.by_party else ""
        opening = f"{found.status.capitalize()}: {title}{who}."
        if found.is_doubted:
            return f"{opening} {found.doubts[0].text}"
        figures = (
            f"{found.metric} is {found.value:.2f}, and {found.baseline:.2f} without the threat"
        )
        return f"{opening} Its {figures}."
