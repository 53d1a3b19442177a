"""The two ways in which a decision on the positive class goes wrong: hidden, or a false alarm.

This module does not import torch, since the studies declare its metrics.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from vfl_repro.analysis.statistics import Estimate, exact_share
from vfl_repro.records.declaration import Metric
from vfl_repro.records.doubts import FEW_SAMPLES, MISSING_CLASS, Doubt

FEWEST_POSITIVES = 10  # for a share of them to be given without its interval
OF_ATTACKED_POSITIVES = ("hidden_rate", "robust_recall", "certified_recall")


def _with_intervals(*metrics: Metric) -> tuple[Metric, ...]:
    """Each is followed by the ends of its interval."""
    found = []
    for metric in metrics:
        ends = [Metric(f"{metric.name}_{end}", worse=metric.worse) for end in ("low", "high")]
        found += [metric, *ends]
    return tuple(found)


WITHOUT_ATTACK = _with_intervals(
    Metric("recall", "Recall: positives that are caught", worse="lower"),
    Metric("false_alarm_rate", "Negatives that are flagged", worse="higher"),
)
BY_ATTACKS = _with_intervals(
    Metric("hidden_rate", "Caught positives that an attack hides", worse="higher"),
    Metric("robust_recall", "Positives that stay caught under attack", worse="lower"),
    Metric("alarmed_rate", "Correct negatives that an attack gets flagged", worse="higher"),
)
BY_PROOFS = _with_intervals(
    Metric("certified_recall", "Positives that are proved to stay caught", worse="lower")
)
DIRECTIONS = (*WITHOUT_ATTACK, *BY_ATTACKS, *BY_PROOFS)


def direction_of(metric: str) -> str | None:
    """The name of the share that one of these metrics is, or is an end of. None for any other."""
    is_direction = any(metric == known.name for known in DIRECTIONS)
    return metric.removesuffix("_low").removesuffix("_high") if is_direction else None


def why_missing(metric: str, positive: int | None, classes: int) -> str | None:
    """If it is one of these metrics, and does not apply to such a model."""
    if direction_of(metric) and positive is None:
        return "The classes are about even, and none is named. Set positive=CLASS."
    if direction_of(metric) == "alarmed_rate" and classes > 2:
        return (
            "With more than two classes, a flipped negative need not become positive. Measure that "
            "with study=evasion threat.goal=targeted."
        )
    return None


def share_of(holds: np.ndarray) -> Estimate:
    return exact_share(int(holds.sum()), len(holds))


def without_attack(
    predictions: np.ndarray, labels: np.ndarray, positive: int
) -> dict[str, Estimate]:
    flagged = predictions == positive
    return {
        "recall": share_of(flagged[labels == positive]),
        "false_alarm_rate": share_of(flagged[labels != positive]),
    }


def as_metrics(estimates: Mapping[str, Estimate]) -> dict[str, float | None]:
    """Each with the ends of its interval. A share of no rows is None."""
    metrics: dict[str, float | None] = {}
    for name, estimate in estimates.items():
        names = (name, f"{name}_low", f"{name}_high")
        known = not np.isnan(estimate.value)
        metrics |= dict(zip(names, estimate if known else [None] * 3, strict=True))
    return metrics


def doubts_on_positives(
    predictions: np.ndarray, labels: np.ndarray, positive: int, class_names: Sequence[str]
) -> list[Doubt]:
    """Where too few of them are there, or are caught, for their safety to mean anything."""
    name = repr(str(class_names[positive]))
    count = int((labels == positive).sum())
    caught = int((predictions[labels == positive] == positive).sum())
    doubts = []
    if count and not caught:
        text = (
            f"The model catches none of the {count:,} rows of the class {name}, so there is "
            "nothing to hide and its safety says little. Check its training, or lower threshold."
        )
        doubts.append(Doubt(MISSING_CLASS, text, ["hidden_rate"]))
    if 0 < count < FEWEST_POSITIVES:
        text = f"The class {name} has {count} rows, too few for a share of them. Use more rows."
        doubts.append(Doubt(FEW_SAMPLES, text, ["recall", *OF_ATTACKED_POSITIVES]))
    elif 0 < caught < FEWEST_POSITIVES:
        text = (
            f"The model catches {caught} rows of the class {name}, too few for a share of them. "
            "Use more rows, or read hidden_rate_high."
        )
        doubts.append(Doubt(FEW_SAMPLES, text, ["hidden_rate"]))
    return doubts


def without_directions(doubt: Doubt) -> Doubt:
    """For a model with no positive class, of which none of these metrics is withheld."""
    names = {metric.name for metric in DIRECTIONS}
    return replace(doubt, metrics=[name for name in doubt.metrics if name not in names])
