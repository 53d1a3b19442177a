"""`objective=METRIC`: the number that a job returns to a sweeper such as Optuna."""

import math
from collections.abc import Sequence
from typing import Any

from vfl_repro.analysis.methods_table import ATTACKERS_COSTS
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.records.doubts import doubts_of
from vfl_repro.records.record import Record
from vfl_repro.studies.identity import users_parts
from vfl_repro.studies.job import study_class
from vfl_repro.studies.sweeps import TOOLS
from vfl_repro.support.settings import checked


def objectives(config: dict[str, Any]) -> Sequence[str]:
    """The metrics that `objective` names: none, one, or several for a Pareto front."""
    return checked("objective", config.get("objective"), Sequence[str])


def check_objective(config: dict[str, Any]) -> None:
    """Refuse a metric that the study does not declare, before any work is done."""
    if not (names := objectives(config)):
        return
    if config.get("study") in TOOLS:
        raise UserError(f"study={config['study']} has no metrics. Leave out objective.")
    study = study_class(config.get("study"))
    declared = list(dict.fromkeys(metric.name for metric in study.metrics))
    if not declared or "checks" in users_parts(config):
        return  # only the record will tell
    for name in names:
        if name not in declared:
            raise UserError(
                f"objective={name} is not a metric of study={study.name}."
                f"{did_you_mean(name, declared)} Use one of: {', '.join(declared)}."
            )


def require_cost(name: str) -> None:
    """For a search without a direction. It minimises, and might name its worst trial the best."""
    if name not in ATTACKERS_COSTS:
        raise UserError(
            f"objective={name} needs a direction. Add hydra.sweeper.direction=maximize, or "
            "hydra.sweeper.direction=minimize."
        )


def objective_of(record: Record, config: dict[str, Any]) -> float | list[float] | None:
    """What the job returns. No number stands in for a missing one: a sweeper might prefer it."""
    values = []
    for name in objectives(config):
        value = record.metrics.get(name)
        if reason := doubt_on(record, name):
            raise UserError(f"objective={name} is withheld. {reason}")
        if name not in record.metrics or value is None:
            hint = "" if name in record.metrics else did_you_mean(name, record.metrics)
            raise UserError(f"objective={name} is not measured with these settings.{hint}")
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise UserError(f"objective={name} is {value}, which is not a number.")
        values.append(float(value))
    if not values:
        return None
    return values[0] if len(values) == 1 else values


def doubt_on(record: Record, name: str) -> str | None:
    """Why a metric must not be used, if it was withheld or was not measured in full."""
    if reasons := [doubt.text for doubt in doubts_of(record) if name in doubt.metrics]:
        return reasons[0]
    if record.metrics.get(name) is None:
        return None
    if record.metrics.get("out_of_time"):
        return "The time budget ran out."
    return record.details.get("gaps", {}).get(name)
