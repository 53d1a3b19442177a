"""One metric over two settings, as a heat map and a table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from vfl_repro.analysis.comparison.means import metric_of
from vfl_repro.analysis.formatting import show, show_interval
from vfl_repro.analysis.grouping import Group, labels, needed_keys
from vfl_repro.analysis.statistics import student
from vfl_repro.analysis.style import ONE_COLUMN, PAPER_STYLE, TWO_COLUMNS, styled
from vfl_repro.errors import UserError, did_you_mean

CELL_WIDTH, CELL_HEIGHT = 0.5, 0.3


@dataclass(frozen=True)
class Pivot:
    caption: str
    table: pd.DataFrame
    figure: Figure


def pivots(groups: Sequence[Group], keys: Sequence[str], metric: str) -> list[Pivot]:
    """Groups that would share a cell are never averaged: each kind gets its own pivot."""
    differing = list(dict.fromkeys(key for group in groups for key in group.differing))
    for key in keys:
        if not any(key in group.settings for group in groups):
            raise UserError(
                f"pivot names {key}, which no run has.{did_you_mean(key, differing)} "
                f"The runs differ in: {', '.join(differing) or 'nothing but seeds'}."
            )
    settings = [group.settings for group in groups]
    splitting = needed_keys(settings, differing, keys)[2:]
    parts: dict[str, list[Group]] = {}
    for label, group in zip(labels(settings, splitting), groups, strict=True):
        parts.setdefault(label, []).append(group)
    return [_pivot(label, own, keys, metric) for label, own in parts.items()]


def _pivot(label: str, groups: Sequence[Group], keys: Sequence[str], metric: str) -> Pivot:
    cells = {tuple(group.settings.get(key, "n/a") for key in keys): group for group in groups}
    rows, columns = (_in_order({place[axis] for place in cells}) for axis in (0, 1))
    means = pd.DataFrame(np.nan, index=rows, columns=columns)
    table = pd.DataFrame("", index=rows, columns=columns)
    for place, group in cells.items():
        interval = student([metric_of(run, metric) for run in group.runs])
        means.loc[place], table.loc[place] = float(interval.mean), show_interval(interval)

    counts = " to ".join(map(str, sorted({f(len(g.runs) for g in groups) for f in (min, max)})))
    caption = f"{metric} by {keys[0]} (rows) and {keys[1]} (columns), for {label}. "
    caption += f"Means and Student's 95% intervals. Seeds in a cell: {counts}."
    varying = dict.fromkeys(k for g in groups for k in g.differing if k not in keys)
    if also := [key for key in varying if len({g.settings.get(key) for g in groups}) > 1]:
        caption += f" The cells also differ in {', '.join(also)}."
    notes = dict.fromkeys(note for group in groups for run in group.runs for note in run.notes)
    named = table.add_prefix(f"{keys[1]}=").reset_index(names=keys[0])
    return Pivot(" ".join([caption, *notes]), named, _heat_map(means, keys, metric))


def _in_order(values: Collection[str]) -> list[str]:
    """Numbers by size, then the rest by name."""
    named = pd.Series(sorted(values))
    return named[pd.to_numeric(named, errors="coerce").sort_values(kind="stable").index].tolist()


def _heat_map(means: pd.DataFrame, keys: Sequence[str], metric: str) -> Figure:
    width = ONE_COLUMN if CELL_WIDTH * means.shape[1] + 1.3 <= ONE_COLUMN else TWO_COLUMNS
    with styled(PAPER_STYLE):
        figure = Figure(figsize=(width, 1.0 + CELL_HEIGHT * len(means)), layout="constrained")
        axes = figure.add_subplot(xlabel=keys[1], ylabel=keys[0])
        image = axes.imshow(means, aspect="auto", cmap="viridis")
        axes.set_xticks(range(means.shape[1]), means.columns)
        axes.set_yticks(range(len(means)), means.index)
        axes.grid(visible=False)
        for (row, column), value in np.ndenumerate(means.to_numpy()):
            colour = "white" if np.asarray(image.norm(value)) < 0.55 else "black"
            axes.text(column, row, show(value), ha="center", va="center", color=colour)
        figure.colorbar(image, label=metric)
    return figure
