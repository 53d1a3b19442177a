"""Numbers as people read them."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import pandas as pd

from vfl_repro.analysis.grouping import Group
from vfl_repro.analysis.names import in_caption
from vfl_repro.analysis.statistics import Interval
from vfl_repro.records.declaration import Declared
from vfl_repro.records.notes import HINT, as_note
from vfl_repro.records.record import Record

SMALL = 0.0005  # below this, three decimals would show nothing


def show(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(show(item) for item in value)
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "n/a"
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    number = float(value)
    if isinstance(value, Integral) or abs(number) >= 100:
        return f"{value:,.0f}"
    if 0 < abs(number) < SMALL:
        return f"{number:.1e}"
    return f"{number:.1f}" if abs(number) >= 10 else f"{number:.3f}"


def show_interval(interval: Interval) -> str:
    mean, low, high = (float(part) for part in interval)
    return (
        show(mean)
        if math.isnan(low) or math.isclose(low, high)
        else f"{show(mean)} [{show(low)}, {show(high)}]"
    )


def show_for_print(interval: Interval) -> str:
    """As `show_interval`, but with one number of decimals throughout and a true minus sign."""
    mean, low, high = (float(part) for part in interval)
    text = show_interval(interval)
    _, size, _ = sorted(map(abs, (mean, low, high)))
    if "[" in text and size >= SMALL:
        decimals = len(show(size).partition(".")[2])
        text = f"{mean:z,.{decimals}f} [{low:,.{decimals}f}, {high:,.{decimals}f}]"
    return text.replace("-", "−").replace("inf", "∞")


def seed_counts(groups: Sequence[Group]) -> str:
    """For a caption: what the means and intervals are over."""
    counts = sorted(len(group.runs) for group in groups)
    if counts[-1] == 1:
        return "Each number is from one seed."
    span = counts[0] if counts[0] == counts[-1] else f"{counts[0]} to {counts[-1]}"
    return f"Means and Student's 95% intervals are over {span} seeds."


def caveats(groups: Sequence[Group]) -> list[str]:
    """The runs' notes, each once. One whose details differ among the runs is given without them."""
    versions: dict[str, set[str]] = {}
    for note in (as_note(note) for group in groups for run in group.runs for note in run.notes):
        if note.kind != HINT:  # which is only for whoever ran the job
            versions.setdefault(note.values.get("caption", note), set()).add(in_caption(note))
    return [texts.pop() if len(texts) == 1 else general for general, texts in versions.items()]


def headline(record: Record) -> pd.DataFrame:
    labels = Declared.of(record).labels
    rows = [(label, show(record.metrics[k])) for k, label in labels.items() if k in record.metrics]
    return pd.DataFrame(rows, columns=["Result", "Value"])
