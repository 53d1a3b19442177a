"""A leak against the model's utility, for each defence over its strengths."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

MARKERS = "osD^vP<>X*"


def best_trade_offs(leak: ArrayLike, utility: ArrayLike) -> np.ndarray:
    """Marks each point that no other beats in one of the two while matching it in the other."""
    costs = np.column_stack([leak, np.negative(utility)])
    no_worse, better = (costs[:, None] <= costs).all(2), (costs[:, None] < costs).any(2)
    return np.asarray(~(no_worse & better).any(0))


def draw(
    axes: Axes, rows: pd.DataFrame, look: Mapping[str, Mapping[str, Any]], plot: Mapping[str, Any]
) -> None:
    """`plot["with"]` names the utility, and may name the baseline of the first series next."""

    def points(measure: str) -> pd.DataFrame:
        return rows[rows["measure"] == measure].dropna(subset="mean")

    utility, *baselines = plot["with"]
    both = points(plot["measure"]).merge(points(utility), on=["series", "x"], suffixes=("", "_x"))
    if both.empty:
        return
    for number, (series, line) in enumerate(both.groupby("series", sort=False)):
        line, colour = line.sort_values("x"), look[series]["color"]
        style: dict[str, Any] = {"marker": MARKERS[number % len(MARKERS)], "ms": 3.5, "lw": 0.9}
        dashes = look[series]["linestyle"] if len(line) > 1 else "none"
        axes.plot(line["mean_x"], line["mean"], ls=dashes, color=colour, label=series, **style)
    limits = axes.get_xlim(), axes.get_ylim()
    for series, line in both.groupby("series", sort=False):
        faint: dict[str, Any] = {"color": look[series]["color"], "alpha": 0.3, "linewidth": 0.6}
        axes.vlines(line["mean_x"], line["low"], line["high"], **faint)
        axes.hlines(line["mean"], line["low_x"], line["high_x"], **faint)
    # A wide interval must not squeeze the means together.
    axes.set(xlim=limits[0], ylim=limits[1])
    best = both[best_trade_offs(both["mean"], both["mean_x"])]
    ring: dict[str, Any] = {"s": 60, "facecolors": "none", "edgecolors": "black", "linewidths": 0.6}
    axes.scatter(best["mean_x"], best["mean"], label="Best trade-offs", zorder=3, **ring)
    if baselines and len(levels := points(baselines[0])["mean"]):
        level, (low, high) = levels.iloc[0], limits[1]
        axes.axhline(level, color="black", linewidth=0.6, linestyle=":", label="Baseline")
        axes.set_ylim(min(low, level - 0.05 * (high - level)), high)
    axes.xaxis.set_major_locator(MaxNLocator(5))
