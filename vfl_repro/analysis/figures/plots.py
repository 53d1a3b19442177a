"""Drawing a figure from its numbers, one or two columns wide, with no caption in the picture."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from vfl_repro.analysis.figures.bands import DIFFERENCE, compared, measures_of
from vfl_repro.analysis.formatting import show
from vfl_repro.analysis.names import capitalised, option_name
from vfl_repro.analysis.statistics import Interval
from vfl_repro.analysis.style import (
    BAND_OPACITY,
    COLOURS,
    ONE_COLUMN,
    TWO_COLUMNS,
    log_scale,
    looks,
    plot_band,
)

# Sizes in inches.
PANEL_HEIGHT = 1.8
STRIP_HEIGHT = 0.6
LONE_HEIGHT = 2.5  # of a figure that has one panel
BAR_HEIGHT = 0.17
BAR_MARGINS = 0.7
LEGEND_LINE = 0.18
LEGEND_HANDLE = 0.45
LEGEND_CHARACTERS_PER_INCH = 18
TITLE_CHARACTERS_PER_INCH = 13
NARROW_LABEL = 48  # characters that fit the legend of one column
YLABEL_CHARACTERS = 22
MARKERS = "osD^vP<>X*"
NOTABLE = 0.03  # by how much a probe must beat the attacks to be drawn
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
        return PANEL_HEIGHT + (STRIP_HEIGHT if self.has_strip else 0)

    @property
    def has_strip(self) -> bool:
        """Whether paired differences are drawn under it."""
        is_curve = self.plot["kind"] == "curves"
        return is_curve and "difference" in self.rows and self.rows["difference"].notna().any()

    @property
    def xlabel(self) -> str:
        return self.plot.get("xlabel", self.name).replace("{panel}", self.name)


def draw(spec: Spec, numbers: pd.DataFrame) -> Figure:
    """The picture of what `bands.plotted_numbers` gives."""
    panels = []
    for plot in spec["plots"]:
        rows = numbers[numbers["measure"].isin(measures_of(plot))]
        panels += [Panel(plot, str(name), own) for name, own in rows.groupby("panel", sort=False)]
    columns = min(len(panels), spec.get("columns", 2 if len(panels) == 4 else 3))
    lines = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [max(panel.height for panel in line) for line in lines]
    if len(panels) == 1 and panels[0].plot["kind"] != "bars":
        heights[0] += LONE_HEIGHT - PANEL_HEIGHT
    series = list(numbers["series"].unique())
    is_narrow = columns == 1 and max(map(len, series)) <= NARROW_LABEL
    width = ONE_COLUMN if is_narrow else TWO_COLUMNS
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(lines), columns, height_ratios=heights)

    look = looks(series)
    named = numbers["panel"].nunique() > 1
    titles = [title for line in lines for title in _titles(line, width / columns)]
    for index, panel in enumerate(panels):
        axes, lowest = _add_panel(figure, grid[index], panel, look)
        if panel.plot["kind"] == "bars" and columns <= 3:
            _add_values(axes, panel.rows)
        # What a neighbour says already is left out.
        above = panels[index - columns] if index >= columns else None
        below = panels[index + columns] if index + columns < len(panels) else None
        left = panels[index - 1] if index % columns else None
        if named and not (above and above.name == panel.name):
            axes.set_title(titles[index])
        if not (below and below.xlabel == panel.xlabel):
            lowest.set_xlabel(panel.xlabel)
        if left and left.plot.get("ylabel") == panel.plot.get("ylabel"):
            axes.set_ylabel("")
            if left.has_strip:
                lowest.set_ylabel("")
        if left and panel.plot["kind"] == "bars":
            axes.tick_params(labelleft=list(panel.rows["series"]) != list(left.rows["series"]))
    _add_legend(figure, series)
    if any(panel.has_strip for panel in panels):
        figure.align_ylabels()
    return figure


def _titles(line: Sequence[Panel], inches: float) -> list[str]:
    """The titles of one line of panels, all of one height so that the panels are level."""
    titles = [
        "" if panel.plot.get("xlabel") == "{panel}" else _wrapped(capitalised(panel.name), inches)
        for panel in line
    ]
    breaks = max(title.count("\n") for title in titles)
    return ["\n" * (breaks - title.count("\n")) + title for title in titles]


def _wrapped(title: str, inches: float) -> str:
    """A title that is too wide is broken after its commas first."""
    most = int(inches * TITLE_CHARACTERS_PER_INCH)
    if max(map(len, title.split("\n"))) <= most:
        return title
    parts = title.replace(", ", ",\n").split("\n")
    return "\n".join(textwrap.fill(part, most, break_long_words=False) for part in parts)


def _add_panel(figure: Figure, place: SubplotSpec, panel: Panel, look: Looks) -> tuple[Axes, Axes]:
    """The panel's axes, and those that have its x axis: the same, or the strip's."""
    if not panel.has_strip:
        axes = figure.add_subplot(place)
        _draw_panel(axes, panel, look)
        return axes, axes
    parts = place.subgridspec(2, 1, height_ratios=[2, 1], hspace=0)
    axes = figure.add_subplot(parts[0])
    strip = figure.add_subplot(parts[1], sharex=axes)
    _draw_strip(strip, panel, look)
    _draw_panel(axes, panel, look)
    axes.tick_params(labelbottom=False)
    return axes, strip


def _named_series(plot: Spec, look: Looks) -> list[str]:
    """The series that the plot's `compare` lists, under the names that they are drawn with."""
    among = compared(plot)
    listed = among if isinstance(among, list) else []
    return [name if name in look else option_name(name) for name in listed]


def _draw_strip(axes: Axes, panel: Panel, look: Looks) -> None:
    """Paired differences on their own scale, where a small lead can be told from none."""
    rows = panel.rows.dropna(subset="difference").sort_values("x")
    for series, line in rows.groupby("series", sort=False):
        plot_band(axes, line["x"], Interval(*(line[name] for name in DIFFERENCE)), **look[series])
    axes.axhline(0, color="black", linewidth=0.7, linestyle="-")
    axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    *others, last = _named_series(panel.plot, look)
    label = f"{others[0]} − {last}" if len(others) == 1 else f"Less {last}"
    axes.set_ylabel(label if len(label) <= 12 else "Difference")


def _draw_panel(axes: Axes, panel: Panel, look: Looks) -> None:
    plot, _, rows = panel
    axes.set_ylabel(textwrap.fill(plot.get("ylabel", ""), YLABEL_CHARACTERS))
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
    in_front = _named_series(plot, look) or look
    for number, (series, line) in enumerate(rows.sort_values("x").groupby("series", sort=False)):
        band = Interval(line["mean"], line["low"], line["high"])
        # Hollow markers of different shapes show a line that another one covers.
        marker = MARKERS[list(look).index(series) % len(MARKERS)] if len(line) <= 10 else None
        opacity = BAND_OPACITY if series in in_front else BAND_OPACITY / 2.5
        style: dict[str, Any] = {"marker": marker, "markersize": 4, "fillstyle": "none"}
        plot_band(axes, line["x"], band, series, opacity=opacity, **style, **look[series])
        never = line["x"][line["censored"] > 0]
        if len(never):
            top = np.full(len(never), 0.97 - 0.04 * number)
            colour = look[series]["color"]
            edge = axes.get_xaxis_transform()
            axes.scatter(never, top, color=colour, transform=edge, marker="^", s=12)
            axes.scatter([], [], color="black", label="not reached", marker="^", s=12)
    if pd.api.types.is_numeric_dtype(rows["x"]):
        whole = bool((rows["x"] % 1 == 0).all())
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole))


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
    for place in places[rows["mean"].isna()]:  # or it would read as 0
        axes.text(0.04, place, "n/a", transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(places, rows["series"])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)
    if rows["mean"].min() > 0:
        axes.set_xlim(left=0)


def _add_values(axes: Axes, rows: pd.DataFrame) -> None:
    """Each bar's length in figures, since bars that differ by a few percent look alike."""
    for place, mean in enumerate(rows["mean"]):
        if pd.notna(mean):
            axes.text(1.02, place, show(mean), transform=axes.get_yaxis_transform(), va="center")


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
