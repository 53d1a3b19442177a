"""A doubt is a reason why a number may read too safe. What it touches is withheld."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from vfl_repro.records.notes import Note
from vfl_repro.records.record import Record

DOUBT = "doubt"  # the kind of the note that says what was withheld

# The kinds of doubt.
NO_SIGNAL = "no_signal"  # the attacks could not find their way, or gave up
BEATEN = "beaten"  # a reader with some help does better than the attacks
MISSING_CLASS = "missing_class"  # a class has no test rows, or is never predicted
FEW_SAMPLES = "few_samples"
UNKNOWN_RANGES = "unknown_ranges"  # the threat rests on training rows that were not given
NO_ROOM = "no_room"  # the threat lets a client move nothing
CONTRADICTED = "contradicted"  # the user's own callable disagrees with a result
PARTLY_RECORDED = "partly_recorded"  # a recording lacks rounds, rows, or what an attack needs
UNCHECKED_RECORDING = "unchecked_recording"  # it may be of other rows, or of another training

WIDEST_BALANCED = 0.15  # half of the 95% interval of a mean over the classes
NAMED_CLASSES = 3


@dataclass(frozen=True)
class Doubt:
    """Why some of a run's metrics cannot be trusted.

    Args:
        kind: What sort of reason it is, for code.
        text: The reason and its remedy, for people.
        metrics: The names of the metrics that it withholds.
        suspected: What the main one may really be, if there is a figure for that.
    """

    kind: str
    text: str
    metrics: Sequence[str] = ()
    suspected: float | None = None


def withhold(record: Record, doubts: Iterable[Doubt]) -> None:
    """Store the doubts in the record, and set the metrics that they touch to None."""
    for doubt in doubts:
        record.details.setdefault("doubts", []).append(asdict(doubt))
        touched = [name for name in dict.fromkeys(doubt.metrics) if name in record.metrics]
        record.metrics |= dict.fromkeys(touched)
        opening = f"Withheld: {', '.join(touched)}. " if touched else ""
        record.notes.insert(0, Note(opening + doubt.text, DOUBT, reason=doubt.kind))


def doubts_of(record: Record) -> list[Doubt]:
    """The reasons why some of a record's metrics are None."""
    return [Doubt(**stored) for stored in record.details.get("doubts", ())]


def doubts_on_classes(
    labels: np.ndarray, class_names: Sequence[Any], metrics: Sequence[str]
) -> list[Doubt]:
    """On `metrics`, which are means over the classes of test rows with these labels."""
    counts = np.bincount(labels, minlength=len(class_names))
    if missing := [repr(str(class_names[label])) for label in np.flatnonzero(counts == 0).tolist()]:
        named = ", ".join(missing[:NAMED_CLASSES])
        if len(missing) > NAMED_CLASSES:
            named += f" and {len(missing) - NAMED_CLASSES:,} more"
        text = f"No test row is of the class {named}. Use a split that has every class."
        return [Doubt(MISSING_CLASS, text, metrics)]
    # A share of n rows has a variance of at most 1 / 4n.
    half_width = 1.96 * math.sqrt((0.25 / counts).sum()) / len(counts)
    if half_width > WIDEST_BALANCED:
        rarest = int(counts.argmin())
        text = (
            f"The class {str(class_names[rarest])!r} has {counts[rarest]} test rows, too few for a "
            "mean over the classes. Use more rows."
        )
        return [Doubt(FEW_SAMPLES, text, metrics)]
    return []
