"""Numbers as people read them."""

import math
from numbers import Integral, Real
from typing import Any

import pandas as pd

from vfl_repro.analysis.statistics import Interval
from vfl_repro.records.declaration import Declared
from vfl_repro.records.record import Record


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
    if 0 < abs(number) < 0.0005:
        return f"{number:.1e}"
    return f"{number:.1f}" if abs(number) >= 10 else f"{number:.3f}"


def show_interval(interval: Interval) -> str:
    mean, low, high = (float(part) for part in interval)
    return (
        show(mean)
        if math.isnan(low) or math.isclose(low, high)
        else f"{show(mean)} [{show(low)}, {show(high)}]"
    )


def headline(record: Record) -> pd.DataFrame:
    labels = Declared.of(record).labels
    rows = [(label, show(record.metrics[k])) for k, label in labels.items() if k in record.metrics]
    return pd.DataFrame(rows, columns=["Result", "Value"])
