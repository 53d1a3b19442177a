"""Runs of one study side by side: means with bootstrap intervals over seeds."""

import textwrap
from collections.abc import Sequence
from numbers import Real

import numpy as np
import pandas as pd

from vfl_repro.analysis.formatting import show_interval
from vfl_repro.analysis.grouping import group_runs, seeds_of
from vfl_repro.analysis.pages import Curve, Section, page_of
from vfl_repro.analysis.statistics import Interval, block_means, bootstrap, thinning
from vfl_repro.analysis.style import log_scale, new_axes, plot_band, styled
from vfl_repro.records.record import Record

MAX_POINTS = 300
AVERAGED_POINTS = 30


def curve_of(record: Record, curve: Curve) -> pd.Series | None:
    """One run's curve, indexed by x and thinned to a size that plots well."""
    table = record.rounds if curve.table == "rounds" else record.tables.get(curve.table)
    if table is None or table.empty or curve.y not in table:
        return None
    if curve.averaged:
        x, y = block_means(table[curve.x], table[curve.y], -(-len(table) // AVERAGED_POINTS))
        return pd.Series(y, index=x)
    kept = table.iloc[thinning(len(table), MAX_POINTS)]
    return kept.groupby(curve.x)[curve.y].mean()


class Comparison:
    def __init__(self, records: Sequence[Record]) -> None:
        self.study = records[0].study
        self.page = page_of(self.study)
        self.notes = list(dict.fromkeys(note for record in records for note in record.notes))
        everything = group_runs(records)
        # A run that was made twice is one seed, not two.
        self.groups = {
            label: list({seeds_of(record): record for record in runs}.values())
            for label, runs in everything.items()
        }
        self.repeats = len(records) - sum(len(runs) for runs in self.groups.values())

    def seed_gaps(self) -> list[str]:
        most = max(len(runs) for runs in self.groups.values())
        gaps = [
            f"{label} is averaged over {len(runs)} of {most} seeds."
            for label, runs in self.groups.items()
            if len(runs) < most
        ]
        if self.repeats:
            gaps.append(f"{self.repeats} runs repeat another's settings and seeds, and count once.")
        return gaps

    def numbers(self) -> pd.DataFrame:
        rows = []
        for label, runs in self.groups.items():
            for metric in self.page.HEADLINE:
                values = [run.metrics.get(metric) for run in runs]
                numbers = [float(value) for value in values if isinstance(value, Real)]
                if numbers:
                    rows.append((label, metric, len(numbers), *map(float, bootstrap(numbers))))
        return pd.DataFrame(rows, columns=["group", "metric", "seeds", "mean", "low", "high"])

    def table(self) -> pd.DataFrame:
        rows = {label: {"Runs": label, "Seeds": len(runs)} for label, runs in self.groups.items()}
        for label, metric, seeds, *interval in self.numbers().itertuples(index=False):
            fewer = f" ({seeds} seeds)" if seeds < len(self.groups[label]) else ""
            rows[label][metric] = show_interval(Interval(*interval)) + fewer
        return pd.DataFrame(rows.values())

    def short_table(self) -> pd.DataFrame:
        """The columns that fit a terminal."""
        table = self.table()
        return table[["Runs", "Seeds", *(name for name in self.page.COMPARED if name in table)]]

    def sections(self) -> list[Section]:
        text = "Means over seeds, with 95% bootstrap intervals where there is more than one seed."
        sections = [Section(self.study.capitalize(), text, table=self.table())]
        with styled():
            sections += filter(None, (self._plot(curve) for curve in self.page.CURVES))
        return sections

    def _plot(self, curve: Curve) -> Section | None:
        figure, axes = new_axes(curve.xlabel, curve.ylabel, (7.0, 3.2 + 0.18 * len(self.groups)))
        for label, runs in self.groups.items():
            series = [one for run in runs if (one := curve_of(run, curve)) is not None]
            if series:
                aligned = pd.concat(series, axis=1).sort_index()
                plot_band(axes, np.asarray(aligned.index), bootstrap(aligned.to_numpy().T), label)
            else:
                axes.plot([], [])  # keeps each group's colour the same in every plot
        if not axes.get_legend_handles_labels()[0]:
            return None
        if curve.log_x:
            log_scale(axes)
        figure.legend(loc="outside lower left", ncols=3 if max(map(len, self.groups)) < 25 else 1)
        lines = [line for note in self.notes for line in textwrap.wrap(note, 125)]
        axes.set_title("\n".join(lines), loc="left", fontsize=7, color="#444444")
        return Section(f"{curve.ylabel} by {curve.xlabel.lower()}", figure=figure)
