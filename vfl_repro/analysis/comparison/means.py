"""Each group's means over seeds, with Student's intervals, as a table and as curves."""

import math
import textwrap
from collections.abc import Sequence
from numbers import Real

import numpy as np
import pandas as pd

from vfl_repro.analysis.formatting import show_interval
from vfl_repro.analysis.grouping import UNKNOWN, group_runs
from vfl_repro.analysis.pages import Curve, Section, page_of
from vfl_repro.analysis.statistics import Interval, block_means, student, thinning
from vfl_repro.analysis.style import log_scale, looks, new_axes, plot_band, styled
from vfl_repro.errors import require_choice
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


def metric_of(record: Record, name: str) -> float:
    value = record.metrics.get(name)
    return float(value) if isinstance(value, Real) else math.nan


class Comparison:
    """`metric` replaces the study's own choice of the metrics that are `compared`."""

    def __init__(self, records: Sequence[Record], metric: str | None = None) -> None:
        self.records, self.study = list(records), records[0].study
        self.page = page_of(self.study)
        self.notes = list(dict.fromkeys(note for record in records for note in record.notes))
        self.groups = group_runs(records)
        self.repeats = len(records) - sum(len(group.runs) for group in self.groups)
        found = (name for r in records for name in r.metrics if not math.isnan(metric_of(r, name)))
        numeric = dict.fromkeys(found)
        self.compared = [name for name in self.page.COMPARED if name in numeric]
        if metric is not None:
            self.compared = [require_choice("metric", metric, numeric)]

    @property
    def main_metric(self) -> str:
        return "asr" if "asr" in self.compared else (self.compared or self.page.COMPARED)[0]

    def warnings(self) -> list[str]:
        most, found = max(len(group.runs) for group in self.groups), []
        for group in self.groups:
            if len(group.runs) < most:
                found.append(f"{group.label} is averaged over {len(group.runs)} of {most} seeds.")
            if len({run.identity.get("code") for run in group.runs}) > 1:
                found.append(
                    f"{group.label} averages runs made by different versions of vfl-repro's code. "
                    "Run them again to be sure that they are alike."
                )
            digests = [item for run in group.runs for item in run.identity.items()]
            unknown = sorted({part for part, digest in digests if digest.startswith(UNKNOWN)})
            if unknown and len(group.runs) > 1:
                found.append(
                    f"{group.label} may average different versions of its {', '.join(unknown)}, "
                    "which could not be identified."
                )
        if self.repeats:
            found.append(
                f"{self.repeats} runs repeat another's settings and seeds, and count once."
            )
        return found

    def numbers(self) -> pd.DataFrame:
        rows = []
        for group in self.groups:
            for metric in dict.fromkeys([*self.page.HEADLINE, *self.compared]):
                values = pd.Series([metric_of(run, metric) for run in group.runs]).dropna()
                if len(values):
                    rows.append((group.label, metric, len(values), *map(float, student(values))))
        return pd.DataFrame(rows, columns=["group", "metric", "seeds", "mean", "low", "high"])

    def table(self) -> pd.DataFrame:
        rows = {g.label: {"Runs": g.label, "Seeds": len(g.runs)} for g in self.groups}
        for label, metric, seeds, *interval in self.numbers().itertuples(index=False):
            fewer = f" ({seeds} seeds)" if seeds != rows[label]["Seeds"] else ""
            rows[label][metric] = show_interval(Interval(*interval)) + fewer
        return pd.DataFrame(rows.values())

    def short_table(self) -> pd.DataFrame:
        """The columns that fit a terminal."""
        return self.table()[["Runs", "Seeds", *self.compared]]

    def sections(self) -> list[Section]:
        """The table, then each plot."""
        text = "Means over seeds, with Student's 95% intervals where there is more than one seed."
        sections = [Section(self.study.capitalize(), text, table=self.table())]
        with styled():
            sections += filter(None, (self._plot(curve) for curve in self.page.CURVES))
        return sections

    def _plot(self, curve: Curve) -> Section | None:
        figure, axes = new_axes(curve.xlabel, curve.ylabel, (7.0, 3.2 + 0.18 * len(self.groups)))
        look = looks([group.label for group in self.groups])
        for group in self.groups:
            series = [one for run in group.runs if (one := curve_of(run, curve)) is not None]
            if series:
                aligned = pd.concat(series, axis=1).sort_index()
                band = student(aligned.to_numpy().T)
                plot_band(axes, np.asarray(aligned.index), band, group.label, **look[group.label])
        if not axes.get_legend_handles_labels()[0]:
            return None
        if curve.log_x:
            log_scale(axes)
        figure.legend(loc="outside lower left", ncols=3 if max(map(len, look)) < 25 else 1)
        lines = [line for note in self.notes for line in textwrap.wrap(note, 125)]
        axes.set_title("\n".join(lines), loc="left", fontsize=7, color="#444444")
        return Section(f"{curve.ylabel} by {curve.xlabel.lower()}", figure=figure)
