"""Drawing a figure from its numbers, one or two columns wide, with no caption in the picture."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from vfl_repro.analysis.statistics import Interval, student
from vfl_repro.analysis.style import COLOURS, ONE_COLUMN, TWO_COLUMNS, log_scale, looks, plot_band

# Sizes in inches.
PANEL_HEIGHT = 1.9
BAR_HEIGHT = 0.17
BAR_MARGINS = 0.7
LEGEND_LINE = 0.18
LEGEND_HANDLE = 0.45
LEGEND_CHARACTERS_PER_INCH = 18
MARKERS = "osD^vP<>X*"
NOTABLE = 0.03  # by how much a probe must beat the attacks to be drawn
KEYS = ["measure", "panel", "series", "x"]  # together they name a point
Spec = Mapping[str, Any]
Looks = Mapping[str, Mapping[str, Any]]


class Panel(NamedTuple):
    plot: Spec
    name: str
    rows: pd.DataFrame

    @property
    def height(self) -> float:
        if self.plot["kind"] == "bars":
            return BAR_MARGINS + BAR_HEIGHT * len(self.rows)
        return PANEL_HEIGHT


def plotted_numbers(spec: Spec, data: pd.DataFrame, published: Spec) -> pd.DataFrame:
    """The mean and 95% interval of each point. One with a time never reached has neither."""
    plotted = pd.concat([_rows(plot, data) for plot in spec["plots"]], ignore_index=True)
    if plotted.empty:
        return pd.DataFrame(columns=[*KEYS, "n", "censored", "mean", "low", "high", "published"])
    point = plotted.groupby(KEYS, sort=False, dropna=False).ngroup()
    values = plotted.groupby([point, "replicate"])["value"].mean().unstack(0)
    numbers = plotted.drop_duplicates(KEYS)[KEYS].reset_index(drop=True)
    numbers["n"] = values.count().to_numpy()
    numbers["censored"] = np.isinf(values).sum().to_numpy()
    for name, part in student(values)._asdict().items():
        numbers[name] = np.where(numbers["censored"], np.nan, part).round(5)
    places = zip(numbers["panel"], numbers["series"], strict=True)
    numbers["published"] = [
        published.get(panel, {}).get(series, np.nan) for panel, series in places
    ]
    return numbers


def _measures(plot: Spec) -> list[str]:
    return [plot["measure"], *plot.get("with", ())]


def _rows(plot: Spec, data: pd.DataFrame) -> pd.DataFrame:
    """With `steps_of`, each series less the one before it, replicate by replicate."""
    measures = [plot["steps_of"]] if "steps_of" in plot else _measures(plot)
    rows = data[data["measure"].isin(measures)]
    if "at" in plot:
        rows = rows[rows["x"] == plot["at"]]
    if "steps_of" not in plot:
        return rows
    steps = rows.groupby(["panel", "x", "replicate"], dropna=False)["value"].diff()
    return rows.assign(measure=plot["measure"], value=steps)


def draw(spec: Spec, numbers: pd.DataFrame) -> Figure:
    """The picture of what `plotted_numbers` gives."""
    panels = []
    for plot in spec["plots"]:
        rows = numbers[numbers["measure"].isin(_measures(plot))]
        panels += [Panel(plot, str(name), own) for name, own in rows.groupby("panel", sort=False)]
    columns = min(len(panels), spec.get("columns", 3))
    lines = math.ceil(len(panels) / columns)
    width = ONE_COLUMN if columns == 1 else TWO_COLUMNS
    height = lines * max(panel.height for panel in panels)
    figure = Figure(figsize=(width, height), layout="constrained")

    series = list(numbers["series"].unique())
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(lines, columns, index + 1)
        _draw_panel(axes, panel, looks(series), titled=numbers["panel"].nunique() > 1)
        if panel.plot["kind"] == "bars" and index % columns > 0:
            named_on_left = panels[index - 1].rows["series"].tolist()
            axes.tick_params(labelleft=panel.rows["series"].tolist() != named_on_left)
    _add_legend(figure, series)
    return figure


def _draw_panel(axes: Axes, panel: Panel, look: Looks, titled: bool) -> None:
    plot, name, rows = panel
    xlabel = plot.get("xlabel", name)
    axes.set(xlabel=xlabel.replace("{panel}", name), ylabel=plot.get("ylabel", ""))
    if titled and xlabel != "{panel}":
        axes.set_title(name)
    KINDS[plot["kind"]](axes, rows, look, plot)
    if "xlim" in plot:
        axes.set_xlim(*plot["xlim"])
    if plot.get("log_x"):
        log_scale(axes, "x")
    if plot.get("log_y"):
        axes.set_ylim(rows["mean"].min() / 2, rows["mean"].max() * 3)
        log_scale(axes, "y")


def _add_legend(figure: Figure, series: Sequence[str]) -> None:
    """One legend below all panels, with the series first. The figure grows to hold it."""
    legend: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        legend = dict(zip(labels, handles, strict=True)) | legend
    labels = [name for name in series if name in legend]
    labels += [label for label in legend if label not in series]
    if len(labels) <= 1 and "published" not in labels:
        return
    width, height = figure.get_size_inches()
    entry = LEGEND_HANDLE + max(map(len, labels)) / LEGEND_CHARACTERS_PER_INCH
    across = max(1, min(len(labels), int(width / entry + 0.1)))
    handles = [legend[label] for label in labels]
    figure.legend(handles, labels, loc="outside lower center", ncols=across, columnspacing=1)
    figure.set_figheight(height + LEGEND_LINE * (0.5 + math.ceil(len(labels) / across)))


def _curves(axes: Axes, rows: pd.DataFrame, look: Looks, plot: Spec) -> None:
    for number, (series, line) in enumerate(rows.sort_values("x").groupby("series", sort=False)):
        band = Interval(line["mean"], line["low"], line["high"])
        marker = "o" if len(line) <= 10 else None
        plot_band(axes, line["x"], band, series, marker=marker, markersize=3, **look[series])
        never = line["x"][line["censored"] > 0]
        if len(never):
            top = np.full(len(never), 0.97 - 0.04 * number)
            colour = look[series]["color"]
            edge = axes.get_xaxis_transform()
            axes.scatter(never, top, color=colour, transform=edge, marker="^", s=12)
            axes.scatter([], [], color="black", label="not reached", marker="^", s=12)
    whole = bool((rows["x"] % 1 == 0).all())
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole))
    # A wide interval must not stretch the axis to values that a share or a count cannot take.
    low, high = axes.get_ylim()
    if rows["mean"].min() >= 0 and low < 0:
        axes.set_ylim(bottom=-0.02 * min(high, rows["mean"].max() or high))
    if rows["mean"].max() <= 1 < high:
        axes.set_ylim(top=1.02)


def _points(axes: Axes, rows: pd.DataFrame, look: Looks, plot: Spec) -> None:
    for series, line in rows.groupby("series", sort=False):
        axes.scatter(line["x"], line["mean"], s=3, color=look[series]["color"], linewidths=0)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _bars(axes: Axes, rows: pd.DataFrame, look: Looks, plot: Spec) -> None:
    places = np.arange(len(rows))
    errors = np.nan_to_num([rows["mean"] - rows["low"], rows["high"] - rows["mean"]]).clip(0)
    colours = [look[series]["color"] for series in rows["series"]]
    if len(rows) > len(COLOURS):  # colours that repeat would tell nothing
        colours = [COLOURS[5]]
    axes.barh(places, rows["mean"], 0.7, xerr=errors, color=colours, error_kw={"linewidth": 0.9})
    if rows["published"].notna().any():
        style: dict[str, Any] = {"marker": "D", "s": 14, "color": "white", "edgecolors": "black"}
        axes.scatter(rows["published"], places, label="published", zorder=3, **style)
    axes.set_yticks(places, rows["series"])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)
    if rows["mean"].min() > 0:
        axes.set_xlim(left=0)


def best_trade_offs(leak: ArrayLike, utility: ArrayLike) -> np.ndarray:
    """Marks each point that no other beats in one of the two while matching it in the other."""
    costs = np.column_stack([leak, np.negative(utility)])
    no_worse = (costs[:, None] <= costs).all(2)
    better = (costs[:, None] < costs).any(2)
    return np.asarray(~(no_worse & better).any(0))


def _trade_off(axes: Axes, rows: pd.DataFrame, look: Looks, plot: Spec) -> None:
    """A leak against the model's utility, for each defence over its strengths.

    `plot["with"]` names the utility, then optionally a baseline, then a probe of the attacks.
    """

    def points(measure: str) -> pd.DataFrame:
        return rows[rows["measure"] == measure].dropna(subset="mean")

    utility, *others = plot["with"]
    both = points(plot["measure"]).merge(points(utility), on=["series", "x"], suffixes=("", "_x"))
    if both.empty:
        return
    for number, (series, line) in enumerate(both.groupby("series", sort=False)):
        line = line.sort_values("x")
        axes.plot(
            line["mean_x"],
            line["mean"],
            label=series,
            color=look[series]["color"],
            linestyle=look[series]["linestyle"] if len(line) > 1 else "none",
            linewidth=0.9,
            marker=MARKERS[number % len(MARKERS)],
            markersize=3.5,
        )
    # Fixed before the intervals, since a wide one would squeeze the means together.
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    for series, line in both.groupby("series", sort=False):
        faint: dict[str, Any] = {"color": look[series]["color"], "alpha": 0.3, "linewidth": 0.6}
        axes.vlines(line["mean_x"], line["low"], line["high"], **faint)
        axes.hlines(line["mean"], line["low_x"], line["high_x"], **faint)
    best = both[best_trade_offs(both["mean"], both["mean_x"])]
    ring: dict[str, Any] = {"s": 60, "facecolors": "none", "edgecolors": "black", "linewidths": 0.6}
    axes.scatter(best["mean_x"], best["mean"], label="Best trade-offs", zorder=3, **ring)
    if others:
        _draw_baseline(axes, points(others[0]))
    if len(others) > 1:
        _draw_probe(axes, both, points(others[1]))
    axes.xaxis.set_major_locator(MaxNLocator(5))


def _draw_baseline(axes: Axes, baselines: pd.DataFrame) -> None:
    """Only the first series's is drawn."""
    if baselines.empty:
        return
    level = baselines["mean"].iloc[0]
    low, high = axes.get_ylim()
    axes.axhline(level, color="black", linewidth=0.6, linestyle=":", label="Baseline")
    axes.set_ylim(min(low, level - 0.05 * (high - level)), high)


def _draw_probe(axes: Axes, leaks: pd.DataFrame, probes: pd.DataFrame) -> None:
    """Only where it is well above the leak."""
    both = leaks.merge(probes, on=["series", "x"], suffixes=("", "_probe"))
    higher = both[both["mean_probe"] > both["mean"] + NOTABLE]
    axes.vlines(higher["mean_x"], higher["mean"], higher["mean_probe"], "black", linewidth=0.6)
    if len(higher):
        axes.scatter(higher["mean_x"], higher["mean_probe"], s=30, c="k", marker="_", label="Probe")


KINDS: dict[str, Callable[[Axes, pd.DataFrame, Looks, Spec], None]] = {
    "curves": _curves,
    "points": _points,
    "bars": _bars,
    "trade_off": _trade_off,
}
