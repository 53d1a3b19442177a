"""Drawing a figure from its numbers: one panel for each plotted measure and panel name."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vfl_repro.analysis.statistics import Interval, bootstrap
from vfl_repro.analysis.style import COLOURS, DASHES, log_scale, plot_band

PANEL_WIDTH, PANEL_HEIGHT, MIN_WIDTH = 3.3, 2.5, 6.6
CAPTION_SIZE, CAPTION_CHARACTERS_PER_INCH, CAPTION_LINE_INCHES = 7, 18, 0.125
LEGEND_HANDLE_INCHES, LEGEND_CHARACTERS_PER_INCH = 0.6, 15
Spec = Mapping[str, Any]


def plotted_numbers(spec: Spec, data: pd.DataFrame) -> pd.DataFrame:
    """The mean and 95% bootstrap interval of each plotted point, beside the published value."""
    keys, rows = ["measure", "panel", "series", "x"], []
    plotted = data[data["measure"].isin([plot["measure"] for plot in spec["plots"]])]
    for place, values in plotted.groupby(keys, sort=False, dropna=False)["value"]:
        found = values.dropna().to_numpy()
        interval = bootstrap(found) if len(found) else [math.nan] * 3
        published = spec.get("published", {}).get(place[1], {}).get(place[2], math.nan)
        rows.append((*place, len(found), *(round(float(v), 5) for v in interval), published))
    return pd.DataFrame(rows, columns=[*keys, "n", "mean", "low", "high", "published"])


def draw(spec: Spec, numbers: pd.DataFrame, caption: Sequence[str]) -> Figure:
    panels = [
        (plot, str(name), rows)
        for plot in spec["plots"]
        for name, rows in numbers[numbers["measure"] == plot["measure"]].groupby(
            "panel", sort=False
        )
    ]
    columns = min(len(panels), spec.get("columns", 3))
    lines = math.ceil(len(panels) / columns)
    width = max(MIN_WIDTH, spec.get("panel_width", PANEL_WIDTH) * columns)
    limit = int(width * CAPTION_CHARACTERS_PER_INCH)
    text = [
        line
        for sentence in caption
        for line in textwrap.wrap(sentence, limit, break_on_hyphens=False)
    ]
    heights = [PANEL_HEIGHT * lines + 0.7, CAPTION_LINE_INCHES * len(text) + 0.1]
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    body, foot = figure.subfigures(2, 1, height_ratios=heights, squeeze=False).flat
    body.suptitle(spec["title"])
    foot.text(0.01, 0.98, "\n".join(text), va="top", fontsize=CAPTION_SIZE, color="#444444")

    order = list(numbers["series"].unique())
    legend: dict[str, Any] = {}
    for position, (plot, name, rows) in enumerate(panels, 1):
        axes = body.add_subplot(lines, columns, position, title=name)
        axes.set(
            xlabel=plot.get("xlabel", name).replace("{panel}", name), ylabel=plot.get("ylabel")
        )
        if plot.get("xlabel") == "{panel}":
            axes.set_title("")
        KINDS[plot["kind"]](axes, rows, order)
        if plot.get("log_y"):
            log_scale(axes, "y")
        handles, labels = axes.get_legend_handles_labels()
        legend = dict(zip(labels, handles, strict=True)) | legend
    labels = sorted(legend, key=lambda label: order.index(label) if label in order else len(order))
    if labels:
        handles = [legend[label] for label in labels]
        entry = LEGEND_HANDLE_INCHES + max(map(len, labels)) / LEGEND_CHARACTERS_PER_INCH
        across = max(1, min(len(labels), int(width / entry)))
        body.legend(handles, labels, loc="outside lower center", ncols=across)
    return figure


def _look(series: str, order: list[str]) -> dict[str, str]:
    """A series keeps its look in every panel."""
    index = order.index(series)
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)]}


def _curves(axes: Axes, rows: pd.DataFrame, order: list[str]) -> None:
    for series, line in rows.sort_values("x").groupby("series", sort=False):
        band = Interval(line["mean"], line["low"], line["high"])
        marker = "o" if len(line) <= 10 else None
        plot_band(
            axes, line["x"], band, series, marker=marker, markersize=3, **_look(series, order)
        )
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=bool((rows["x"] % 1 == 0).all())))


def _points(axes: Axes, rows: pd.DataFrame, order: list[str]) -> None:
    for series, line in rows.groupby("series", sort=False):
        colour = _look(series, order)["color"]
        axes.scatter(line["x"], line["mean"], s=4, color=colour, linewidths=0)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))


def _bars(axes: Axes, rows: pd.DataFrame, order: list[str]) -> None:
    places = np.arange(len(rows))
    errors = np.nan_to_num([rows["mean"] - rows["low"], rows["high"] - rows["mean"]]).clip(0)
    axes.barh(places, rows["mean"], xerr=errors, color=COLOURS[5], label="measured")
    if rows["published"].notna().any():
        axes.scatter(
            rows["published"], places, marker="D", s=22, color=COLOURS[1], label="published"
        )
    axes.set_yticks(places, rows["series"])
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)


KINDS: dict[str, Callable[[Axes, pd.DataFrame, list[str]], None]] = {
    "curves": _curves,
    "points": _points,
    "bars": _bars,
}
