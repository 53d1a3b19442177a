"""The report of a simulation, and the plot of the arms played, which evasion shares."""

from collections.abc import Mapping

import pandas as pd

from vfl_repro.analysis.pages import Section, curve_sections
from vfl_repro.analysis.style import new_axes
from vfl_repro.records.record import Record

MAX_NAMED_ARMS = 36
MAX_POINTS = 20_000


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


def sections(record: Record) -> list[Section]:
    return [*curve_sections(record), arms_played(record.rounds)]
