"""A leak against the model's utility, for each defence over its strengths."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

MARKERS = "osD^vP<>X*"
NOTABLE = 0.03


def best_trade_offs(leak: ArrayLike, utility: ArrayLike) -> np.ndarray:
    """Marks each point that no other beats in one of the two while matching it in the other."""
    costs = np.column_stack([leak, np.negative(utility)])
    no_worse, better = (costs[:, None] <= costs).all(2), (costs[:, None] < costs).any(2)
    return np.asarray(~(no_worse & better).any(0))


def draw(
    axes: Axes, rows: pd.DataFrame, look: Mapping[str, Mapping[str, Any]], plot: Mapping[str, Any]
) -> None:
    """`plot["with"]` names the utility, then optionally a baseline, then a check on the attacks.

    The baseline drawn is the first series's. The check is drawn where it is well above the leak.
    """

    def points(measure: str) -> pd.DataFrame:
        return rows[rows["measure"] == measure].dropna(subset="mean")

    utility, *others = plot["with"]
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
    if others and len(levels := points(others[0])["mean"]):
        level, (low, high) = levels.iloc[0], limits[1]
        axes.axhline(level, color="black", linewidth=0.6, linestyle=":", label="Baseline")
        axes.set_ylim(min(low, level - 0.05 * (high - level)), high)
    if len(others) > 1:
        checked = both.merge(points(others[1]), on=["series", "x"], suffixes=("", "_check"))
        higher = checked[checked["mean_check"] > checked["mean"] + NOTABLE]
        axes.vlines(higher["mean_x"], higher["mean"], higher["mean_check"], "black", lw=0.6)
        if len(higher):
            axes.scatter(higher["mean_x"], higher["mean_check"], 30, "k", marker="_", label="Probe")
    axes.xaxis.set_major_locator(MaxNLocator(5))
