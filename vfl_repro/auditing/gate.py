"""Requirements on an audit's metrics. What was not measured in full meets none."""

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.records.declaration import Check, Metric

# What every audit measures, whatever its checks.
ACCURACIES = (
    Metric("clean_accuracy", "Accuracy", worse="lower", compared=True),
    Metric("balanced_accuracy", worse="lower"),
)
SIGNS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
CONDITION = re.compile(r"\s*(>=|<=|>|<)\s*(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*")
EXAMPLE = """'+require={robust_accuracy:">=0.5"}'"""


class Requirement(NamedTuple):
    """`check` names what measures the metric, if that is not the audit itself."""

    metric: str
    sign: str
    limit: float
    check: str | None = None

    def holds(self, value: float) -> bool:
        return bool(SIGNS[self.sign](value, self.limit))


def read_requirements(
    given: Any, checks: Sequence[Check], chosen: Collection[str]
) -> tuple[Requirement, ...]:
    """`checks` are all that are known, and `chosen` the names of those that will run."""
    known = _metrics_of(checks)
    if given is None:
        return ()
    if not isinstance(given, Mapping) or not given:
        raise UserError(f"require={given} is not valid. Give a metric and its limit: {EXAMPLE}.")
    requirements = []
    for name, condition in given.items():
        if name not in known:
            raise UserError(
                f"require names {name!r}, which is not a number that the audit measures."
                f"{did_you_mean(str(name), known)} Use any of: {', '.join(known)}."
            )
        metric, check = known[name]
        if check and check not in chosen:
            raise UserError(f"require names {name}, but checks leaves out {check}. Add it.")
        requirements.append(_read(metric, condition, check))
    return tuple(requirements)


def _metrics_of(checks: Sequence[Check]) -> dict[str, tuple[Metric, str | None]]:
    """By name, each metric and the check that measures it."""
    known: dict[str, tuple[Metric, str | None]] = {
        metric.name: (metric, None) for metric in ACCURACIES
    }
    for check in checks:
        for metric in check.metrics:
            if metric.name in known:
                raise UserError(
                    f"The check {check.name} declares the metric {metric.name}, which the audit "
                    "has already. Give it another name."
                )
            known[metric.name] = metric, check.name
    return known


def _read(metric: Metric, condition: Any, check: str | None) -> Requirement:
    if not (found := CONDITION.fullmatch(str(condition))):
        raise UserError(
            f"require.{metric.name}={condition} is not valid. Give >=, <=, > or < and a number, "
            f"in quotes: {EXAMPLE}."
        )
    limit = float(found[2])
    if metric.at_most is not None and limit > metric.at_most:
        raise UserError(
            f"{metric.name} is at most {metric.at_most:g}, so {condition} says nothing. Write 50% "
            "as 0.5."
        )
    return Requirement(metric.name, found[1], limit, check)


def judge(
    requirements: Collection[Requirement],
    metrics: Mapping[str, Any],
    gaps: Mapping[str, str],
    out_of_time: bool = False,
) -> list[dict[str, Any]]:
    """A verdict on each requirement.

    `gaps` says why a metric is missing, unfinished or withheld. An audit that ran out of time
    passes nothing.
    """
    verdicts = []
    for requirement in requirements:
        name = requirement.metric
        value = metrics.get(name)
        passed = False
        if value is None or name in gaps:
            state = "was not measured" if value is None else "was not measured in full"
            found = f"{state}. {gaps.get(name, 'It does not apply here.')}"
        elif requirement.holds(value) and out_of_time:
            found = f"is {value:.4g}, but the time budget ran out before the audit's end."
        else:
            found = f"is {value:.4g}."
            passed = requirement.holds(value)
        text = f"{name} must be {requirement.sign} {requirement.limit:g}, and {found}"
        verdicts.append({"metric": name, "passed": passed, "text": text})
    return verdicts
