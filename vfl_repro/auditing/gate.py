"""Requirements on an audit's metrics. What was not measured in full meets none."""

import operator
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from vfl_repro.errors import UserError, did_you_mean

# The metrics that a requirement may name, by the check that measures them.
METRICS = {
    None: ("clean_accuracy", "balanced_accuracy"),
    "evasion": (
        *("robust_accuracy", "robust_accuracy_low", "balanced_robust_accuracy"),
        *("certified_accuracy", "certified_accuracy_low", "balanced_certified_accuracy"),
    ),
    "labels": (
        *("leak_auc", "leak_auc_baseline", "leak_accuracy", "leak_accuracy_baseline"),
        *("completion_auc", "baseline_auc", "completion_accuracy", "baseline_accuracy"),
        *("probe_auc", "probe_accuracy", "test_auc", "epsilon"),
    ),
    "features": ("leak_r2", "baseline_r2"),
    "gradients": ("cell_accuracy", "baseline_cell_accuracy", "exact_share"),
}
# Those that are a leak, each with its baseline.
BASELINES = {
    **{"leak_auc": "leak_auc_baseline", "leak_accuracy": "leak_accuracy_baseline"},
    **{"completion_auc": "baseline_auc", "completion_accuracy": "baseline_accuracy"},
    **{"leak_r2": "baseline_r2", "cell_accuracy": "baseline_cell_accuracy"},
    **dict.fromkeys(("probe_auc", "probe_accuracy", "exact_share")),
}
CHECK_OF = {metric: check for check, metrics in METRICS.items() for metric in metrics}
SIGNS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
CONDITION = re.compile(r"\s*(>=|<=|>|<)\s*(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*")
EXAMPLE = """'+require={robust_accuracy:">=0.5"}'"""


class Requirement(NamedTuple):
    metric: str
    sign: str
    limit: float

    def holds(self, value: float) -> bool:
        return bool(SIGNS[self.sign](value, self.limit))


def read_requirements(given: Any, checks: Collection[str]) -> tuple[Requirement, ...]:
    if given is None:
        return ()
    if not isinstance(given, Mapping) or not given:
        raise UserError(f"require={given} is not valid. Give a metric and its limit: {EXAMPLE}.")
    return tuple(_read(str(metric), condition, checks) for metric, condition in given.items())


def _read(metric: str, condition: Any, checks: Collection[str]) -> Requirement:
    if metric not in CHECK_OF:
        raise UserError(
            f"require names {metric!r}, which is not a number that the audit measures."
            f"{did_you_mean(metric, CHECK_OF)} Use any of: {', '.join(CHECK_OF)}."
        )
    if (check := CHECK_OF[metric]) and check not in checks:
        raise UserError(f"require names {metric}, but checks leaves out {check}. Add it.")
    if not (found := CONDITION.fullmatch(str(condition))):
        raise UserError(
            f"require.{metric}={condition} is not valid. Give >=, <=, > or < and a number, in "
            f"quotes: {EXAMPLE}."
        )
    if metric != "epsilon" and float(found[2]) > 1:
        raise UserError(f"{metric} is at most 1, so {condition} says nothing. Write 50% as 0.5.")
    return Requirement(metric, found[1], float(found[2]))


def judge(
    requirements: Collection[Requirement],
    metrics: Mapping[str, Any],
    gaps: Mapping[str, str],
    doubts: Mapping[str, float],
    out_of_time: bool = False,
) -> list[dict[str, Any]]:
    """A verdict on each requirement.

    `gaps` says why a metric is missing or unfinished. `doubts` has a worse value for a metric
    whose attacks seem to have fallen short, which must meet the requirement too. An audit that ran
    out of time passes nothing.
    """
    verdicts = []
    for one in requirements:
        value = metrics.get(one.metric)
        passed = False
        if value is None or one.metric in gaps:
            state = "was not measured" if value is None else "was not measured in full"
            found = f"{state}. {gaps.get(one.metric, 'It does not apply here.')}"
        elif one.holds(value) and not one.holds(doubts.get(one.metric, value)):
            found = f"is {value:.4g}, but there are signs that it is {doubts[one.metric]:.4g}."
        elif one.holds(value) and out_of_time:
            found = f"is {value:.4g}, but the time budget ran out before the audit's end."
        else:
            found = f"is {value:.4g}."
            passed = one.holds(value)
        text = f"{one.metric} must be {one.sign} {one.limit:g}, and {found}"
        verdicts.append({"metric": one.metric, "passed": passed, "text": text})
    return verdicts
