"""One metric over two settings, as a table and a heat map."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from vfl_repro.analysis.comparison import summary
from vfl_repro.analysis.formatting import caveats, seed_counts, show, show_interval
from vfl_repro.analysis.grouping import Group, needed_keys
from vfl_repro.analysis.layout import Layout
from vfl_repro.analysis.style import ONE_COLUMN, PAPER_STYLE, TWO_COLUMNS, styled

CELL_WIDTH = 0.5
CELL_HEIGHT = 0.3


@dataclass(frozen=True)
class Pivot:
    caption: str
    table: pd.DataFrame
    figure: Figure


def pivots(layout: Layout, keys: Sequence[str], metric: str) -> list[Pivot]:
    """Groups that would share a cell are never averaged: each kind gets its own pivot."""
    layout.require_keys("pivot", keys)
    settings = [group.settings for group in layout.groups]
    splitting = needed_keys(settings, layout.keys, keys)[2:]
    parts: dict[str, list[Group]] = {}
    for group in layout.groups:
        parts.setdefault(layout.part(group, splitting) or "all runs", []).append(group)
    return [_pivot(layout, name, own, keys=keys, metric=metric) for name, own in parts.items()]


def _pivot(
    layout: Layout, name: str, groups: Sequence[Group], *, keys: Sequence[str], metric: str
) -> Pivot:
    cells = {tuple(group.settings.get(key, "n/a") for key in keys): group for group in groups}
    rows, columns = (_in_order({place[axis] for place in cells}) for axis in (0, 1))
    means = pd.DataFrame(np.nan, index=rows, columns=columns)
    table = pd.DataFrame("", index=rows, columns=columns)
    for place, group in cells.items():
        count, interval = summary(group, metric)
        fewer = f" ({count} seeds)" if 0 < count < len(group.runs) else ""
        means.loc[place] = float(interval.mean)
        table.loc[place] = show_interval(interval) + fewer

    titles = [layout.key(key) for key in keys]
    sentences = [
        f"{layout.metric(metric)} by {titles[0]} (rows) and {titles[1]} (columns), for {name}.",
        seed_counts(groups),
    ]
    varying = [key for key in layout.keys if key not in keys]
    if also := [key for key in varying if len({group.settings.get(key) for group in groups}) > 1]:
        sentences.append(f"The cells also differ in {', '.join(also)}.")

    # A name is "E-TS" or "β=0.1". Beside its key's title, the latter is only its value.
    names = [
        {place[axis]: layout.part(group, [key]) or "n/a" for place, group in cells.items()}
        for axis, key in enumerate(keys)
    ]
    ticks = [
        {value: name.removeprefix(f"{title}=") for value, name in own.items()}
        for title, own in zip(titles, names, strict=True)
    ]
    table = table.rename(index=ticks[0], columns=names[1]).reset_index(names=titles[0])
    means = means.rename(index=ticks[0], columns=ticks[1])
    figure = _heat_map(means, titles, layout.metric(metric))
    return Pivot(" ".join(sentences + caveats(groups)), table, figure)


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
