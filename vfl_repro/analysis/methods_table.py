"""Methods by metrics, for a paper: intervals, the best in bold, and paired differences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from vfl_repro.analysis.comparison import Comparison, paired, summary
from vfl_repro.analysis.formatting import caveats, seed_counts, show, show_for_print
from vfl_repro.analysis.grouping import Group
from vfl_repro.analysis.statistics import Interval, student
from vfl_repro.analysis.text_tables import Bold

Best = Literal["higher", "lower"]
ARROWS = {"higher": " ↑", "lower": " ↓", None: ""}
# What an attacker spends. A study gives these no direction, since they measure no harm.
ATTACKERS_COSTS = ("regret", "queries", "best_median_queries", "attack_seconds", "rounds_observed")


@dataclass(frozen=True)
class MethodsTable:
    """`rules` has the numbers of the rows that start a new part of `cells`."""

    cells: pd.DataFrame
    caption: str
    rules: list[int]


def methods_table(comparison: Comparison, metrics: Mapping[str, Best | None]) -> MethodsTable:
    """For each panel, a row for each series and then a row for each paired difference.

    Args:
        comparison: The runs.
        metrics: Each column's metric, and which way is best, or None for the declared way.
    """
    layout = comparison.layout
    ways = {metric: given or best_way(comparison, metric) for metric, given in metrics.items()}
    rows: list[list[str]] = []
    rules = []
    has_differences = False
    for panel in layout.panels:
        columns = [_column(panel, metric, way) for metric, way in ways.items()]
        means = [list(row) for row in zip(map(layout.series, panel), *columns, strict=True)]
        differences = _differences(comparison, panel, ways)
        has_differences |= bool(differences)
        for part in filter(None, (means, differences)):
            rules.append(len(rows))
            for row in part:
                rows.append([layout.panel(panel[0]) if row is means[0] else "", *row])
    head = [
        layout.metric(metric) + (ARROWS[way] if _varies(layout.panels, metric) else "")
        for metric, way in ways.items()
    ]
    cells = pd.DataFrame(rows, columns=["Setting", "Method", *head], dtype=object)
    if len(layout.panels) == 1:
        cells = cells.iloc[:, 1:]

    sentences = [seed_counts(layout.groups)]
    if any(isinstance(cell, Bold) for row in rows for cell in row):
        side = ", for the attacker," if layout.compares_attackers else ""
        sentences.append(f"The best mean{side} is in bold, whether or not its lead is significant.")
    if has_differences:
        sentences.append("Differences are between runs that share their seeds.")
    return MethodsTable(cells, " ".join(sentences + caveats(layout.groups)), rules[1:])


def best_way(comparison: Comparison, metric: str) -> Best | None:
    """Studies declare which way is worse for the victim, and among attackers that way is best."""
    worse = next((own.worse for own in comparison.declared.metrics if own.name == metric), None)
    if comparison.layout.compares_attackers:
        return worse or ("lower" if metric in ATTACKERS_COSTS else None)
    if worse is None:
        return None
    return "lower" if worse == "higher" else "higher"


def _varies(panels: Sequence[Sequence[Group]], metric: str) -> bool:
    """No way is best for what the methods leave alone, as attacks do the clean accuracy."""
    means = ({show(float(summary(group, metric)[1].mean)) for group in own} for own in panels)
    return any(len(own) > 1 for own in means)


def _column(panel: Sequence[Group], metric: str, way: Best | None) -> list[str]:
    best = {group.label for group in _best(panel, metric, way)}
    cells = []
    for group in panel:
        count, interval = summary(group, metric)
        cell = _cell(interval, count, len(group.runs))
        cells.append(Bold(cell) if group.label in best else cell)
    return cells


def _best(panel: Sequence[Group], metric: str, way: Best | None) -> list[Group]:
    """Those whose mean reads the same as the best. None, if all do or a run withheld its number."""
    summaries = [summary(group, metric) for group in panel]
    means = np.array([interval.mean for _, interval in summaries])
    counts = zip(summaries, panel, strict=True)
    if way is None or any(count < len(group.runs) for (count, _), group in counts):
        return []
    top = show(means.max() if way == "higher" else means.min())
    best = [group for group, mean in zip(panel, means, strict=True) if show(mean) == top]
    return best if len(best) < len(panel) else []


def _differences(
    comparison: Comparison, panel: Sequence[Group], ways: Mapping[str, Best | None]
) -> list[list[str]]:
    """From the baseline, or without one from the best by the first metric that has a best."""
    layout = comparison.layout
    if comparison.baselines:
        pairs = [(group, base) for group in panel for base in comparison.baselines_of(group)]
    else:
        winners = (group for metric, way in ways.items() for group in _best(panel, metric, way))
        reference = next(winners, panel[0])
        pairs = [(group, reference) for group in panel if group is not reference]
    rows = []
    for group, base in pairs:
        found = [paired(group, base, metric) for metric in ways]
        if any(found):
            name = layout.series if layout.panel(base) == layout.panel(group) else layout.name
            cells = [_cell(student(own or [np.nan]), len(own), len(group.runs)) for own in found]
            rows.append([f"{_term(name(group))} − {_term(name(base))}", *cells])
    return rows


def _term(name: str) -> str:
    return f"({name})" if ", " in name else name


def _cell(interval: Interval, count: int, runs: int) -> str:
    text = show_for_print(interval)
    return f"{text} ({count} of {runs} seeds)" if 0 < count < runs else text
