"""The report of a simulation.

Plots of a bandit's behaviour, shared by evasion and simulation reports.
"""

from collections.abc import Mapping

import pandas as pd

from vfl_repro.analysis.pages import Curve, Section
from vfl_repro.analysis.style import new_axes
from vfl_repro.records.record import Record

MAX_NAMED_ARMS = 36
MAX_POINTS = 20_000
COMPETITIVE = Curve("competitive", "Arms in the competitive set")
REGRET = Curve("regret", "Cumulative regret")


def arms_played(rounds: pd.DataFrame, names: Mapping[int, str] | None = None) -> Section:
    shown = rounds.iloc[:: 1 + len(rounds) // MAX_POINTS]
    named = names is not None and len(names) <= MAX_NAMED_ARMS
    height = max(3.2, 0.16 * len(names or ())) if named else 3.2
    figure, axes = new_axes("Round", "Corrupted clients" if named else "Arm", (7.0, height))
    arms = shown["arm"]
    if names and named:
        order = sorted(names)
        arms = arms.map(order.index)
        axes.set_yticks(range(len(order)), [names[arm] for arm in order], fontsize=8)
    axes.plot(shown["round"], arms, linestyle="none", marker=".", markersize=3)
    return Section("Arms played", figure=figure)


def round_curves(rounds: pd.DataFrame) -> list[Section]:
    """The competitive set's size and the regret, where the run has them."""
    sections = []
    for curve in (COMPETITIVE, REGRET):
        if curve.y in rounds:
            figure, axes = new_axes(curve.xlabel, curve.ylabel, (7.0, 2.6))
            axes.plot(rounds[curve.x], rounds[curve.y])
            axes.set_ylim(bottom=0)
            sections.append(Section(curve.ylabel, figure=figure))
    return sections


HEADLINE = {"regret": "Cumulative regret", "final_mean": "Mean of the arms in the last tenth"}
COMPARED = tuple(HEADLINE)
CURVES = (REGRET, COMPETITIVE)


def sections(record: Record) -> list[Section]:
    return [*round_curves(record.rounds), arms_played(record.rounds)]
