"""The points of a figure, with intervals that bear on what each plot compares.

A replicate that draws an easy model lifts all series at once, so plain intervals hide differences
that every replicate shows. A plot's key `compare` says among which points that shared level is
taken out (Cousineau 2005, Morey 2008):

- `series`: the series at each x. This is the default for curves on a linear axis.
- `x`: the points along each series.
- A list of series: only these set the level, so that a series that varies a lot does not widen
  their bands. Each one's paired difference from the last is given too.
- `null`: none, which leaves Student's plain interval. This is the default for other plots.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.analysis.statistics import Interval, in_range, student
from vfl_repro.errors import UserError

Spec = Mapping[str, Any]
KEYS = ["measure", "panel", "series", "x"]  # together they name a point
COLUMNS = [*KEYS, "n", "censored", "mean", "low", "high", "published"]
DIFFERENCE = ["difference", "difference_low", "difference_high"]


def plotted_numbers(spec: Spec, data: pd.DataFrame, published: Spec) -> pd.DataFrame:
    """The mean and 95% interval of each point. One with a time never reached has neither.

    Args:
        spec: Its `plots` say what is drawn.
        data: A row for each measured value, with `KEYS`, `replicate` and `value`.
        published: The paper's values, by panel and series.
    """
    parts = [_points(plot, rows) for plot in spec["plots"] if len(rows := _rows(plot, data))]
    if not parts:
        return pd.DataFrame(columns=COLUMNS)
    numbers = pd.concat(parts, ignore_index=True).drop_duplicates(KEYS, ignore_index=True)
    places = zip(numbers["panel"], numbers["series"], strict=True)
    numbers["published"] = [
        published.get(panel, {}).get(series, np.nan) for panel, series in places
    ]
    return numbers[COLUMNS + [name for name in DIFFERENCE if name in numbers]]


def measures_of(plot: Spec) -> list[str]:
    return [plot["measure"], *plot.get("with", ())]


def compared(plot: Spec) -> str | list[str] | None:
    """The plot's `compare`, or its default."""
    # On a logarithmic axis the largest series would lend its spread to all the others.
    is_linear_curve = plot.get("kind") == "curves" and not plot.get("log_y")
    among = plot.get("compare", "series" if is_linear_curve else None)
    if among not in ("series", "x", None) and not (isinstance(among, list) and len(among) > 1):
        raise UserError(f"compare: {among} is not valid. Give series, x, null or several series.")
    return among


def described(spec: Spec, data: pd.DataFrame) -> list[str]:
    """For a caption: how to read the intervals that are not Student's plain ones."""
    sentences = []
    for plot in spec.get("plots", []):
        among = compared(plot)
        if among is None:
            continue
        rows = _rows(plot, data)
        if not (_sharing(plot, rows) > 1).any():
            continue
        marks = "bands" if plot["kind"] == "curves" else "error bars"
        over = "each line's points" if among == "x" else "the series"
        if isinstance(among, list) and not rows["series"].isin(among).all():
            over = f"{', '.join(among[:-1])} and {among[-1]}"
        sentences.append(
            f"The {marks} have each replicate's mean over {over} taken out (Cousineau-Morey), so "
            "they show the uncertainty of the comparison and not of the level."
        )
        if isinstance(among, list):
            sentences.append(
                f"The strip under a panel is the paired difference from {among[-1]}, with its 95% "
                "interval at each point."
            )
    return list(dict.fromkeys(sentences))


def _rows(plot: Spec, data: pd.DataFrame) -> pd.DataFrame:
    """A row for each point and replicate. With `steps_of`, each series less the one before it."""
    measures = [plot["steps_of"]] if "steps_of" in plot else measures_of(plot)
    rows = data[data["measure"].isin(measures)]
    if "at" in plot:
        rows = rows[rows["x"] == plot["at"]]
    if "steps_of" in plot:
        steps = rows.groupby(["panel", "x", "replicate"], dropna=False)["value"].diff()
        rows = rows.assign(measure=plot["measure"], value=steps)
    cells = rows.groupby([*KEYS, "replicate"], sort=False, dropna=False, as_index=False)
    rows = cells["value"].mean()
    return rows.assign(point=rows.groupby(KEYS, sort=False, dropna=False).ngroup())


def _points(plot: Spec, rows: pd.DataFrame) -> pd.DataFrame:
    def by_point(values: pd.Series) -> pd.DataFrame:
        return rows.assign(value=values).pivot(index="replicate", columns="point", values="value")

    values = by_point(rows["value"])
    numbers = rows.drop_duplicates("point")[KEYS].reset_index(drop=True)
    numbers["n"] = values.count().to_numpy()
    numbers["censored"] = np.isinf(values).sum().to_numpy()
    mean = student(values).mean
    spread = student(by_point(_residuals(plot, rows)))
    half = spread.high - spread.mean
    parts = Interval(mean, mean - half, mean + half)._asdict()
    if isinstance(among := compared(plot), list):
        parts |= dict(zip(DIFFERENCE, student(by_point(_differences(rows, among))), strict=True))
    for name, part in parts.items():
        numbers[name] = np.where(numbers["censored"], np.nan, part)
    for measure, own in rows.groupby("measure"):
        ends = (numbers["measure"] == measure, ["low", "high"])
        numbers.loc[ends] = in_range(numbers.loc[ends], str(measure), own["value"])
    return numbers


def _deviations(rows: pd.DataFrame) -> pd.Series:
    """Each value less its point's mean. A censored point, or one of a single value, has none."""
    points = rows.groupby("point")["value"]
    deviations = rows["value"] - points.transform("mean")
    return deviations.where(np.isfinite(deviations) & (points.transform("count") > 1))


def _levels(plot: Spec, rows: pd.DataFrame) -> Any:
    """The deviations that set a replicate's level, grouped by where that level applies."""
    among = compared(plot)
    deviations = _deviations(rows)
    if isinstance(among, list):
        deviations = deviations.where(rows["series"].isin(among))
    keys = ["measure", "panel", "replicate", "series" if among == "x" else "x"]
    return deviations.groupby([rows[key] for key in keys], dropna=False)


def _sharing(plot: Spec, rows: pd.DataFrame) -> pd.Series:
    """For each value, how many set the level of its replicate."""
    return _levels(plot, rows).transform("count")


def _residuals(plot: Spec, rows: pd.DataFrame) -> pd.Series:
    """Values whose spread gives each interval. One that shares no replicate keeps its own."""
    among = compared(plot)
    deviations = _deviations(rows)
    if among is None:
        return deviations
    count = _sharing(plot, rows)
    count = count.where(count > 1)
    # Morey's factor gives back the spread that a value loses by being part of its own level.
    factor = np.sqrt(count / (count - 1))
    if isinstance(among, list):
        factor = factor.where(rows["series"].isin(among) | count.isna(), 1.0)
    residuals = (deviations - _levels(plot, rows).transform("mean")) * factor
    return residuals.fillna(deviations)


def _differences(rows: pd.DataFrame, among: list[str]) -> pd.Series:
    """Each value of these series less that of the last one, in the same replicate."""
    *others, last = among
    keys = [rows[key] for key in ("measure", "panel", "x", "replicate")]
    reference = rows["value"].where(rows["series"] == last).groupby(keys, dropna=False)
    return (rows["value"] - reference.transform("mean")).where(rows["series"].isin(others))
