"""Groups of runs compared: means over seeds, paired differences, and a metric over two settings."""

import math
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from vfl_repro.analysis.formatting import show, show_interval
from vfl_repro.analysis.grouping import (
    UNKNOWN,
    Group,
    changed_parts,
    group_runs,
    labels,
    needed_keys,
    seeds_of,
)
from vfl_repro.analysis.pages import Section, table_of
from vfl_repro.analysis.statistics import Interval, block_means, student, thinning
from vfl_repro.analysis.style import (
    ONE_COLUMN,
    PAPER_STYLE,
    TWO_COLUMNS,
    log_scale,
    looks,
    new_axes,
    plot_band,
    styled,
)
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.records.declaration import Curve, Declared
from vfl_repro.records.record import Record
from vfl_repro.support.settings import checked

MAX_POINTS = 300
AVERAGED_POINTS = 30
COLUMNS = ["group", "baseline", "metric", "pairs", "difference", "low", "high"]
CELL_WIDTH = 0.5
CELL_HEIGHT = 0.3


def curve_of(record: Record, curve: Curve) -> pd.Series | None:
    """One run's curve, indexed by x and thinned to a size that plots well."""
    table = table_of(record, curve)
    if table is None:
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
        self.records = list(records)
        self.study = records[0].study
        self.declared = Declared.of(*records)
        self.notes = list(dict.fromkeys(note for record in records for note in record.notes))
        self.groups = group_runs(records)
        self.repeats = len(records) - sum(len(group.runs) for group in self.groups)
        found = (name for r in records for name in r.metrics if not math.isnan(metric_of(r, name)))
        numeric = dict.fromkeys(found)
        self.compared = [name for name in self.declared.compared if name in numeric]
        if metric is not None:
            names: Any = tuple(numeric)
            self.compared = [checked("metric", metric, Literal[names])]

    @property
    def main_metric(self) -> str:
        if not self.compared:
            raise UserError("These runs have no main metric. Name one with metric=NAME.")
        return next((name for name in ("asr", "psnr") if name in self.compared), self.compared[0])

    def warnings(self) -> list[str]:
        most = max(len(group.runs) for group in self.groups)
        found = []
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
        found += [
            f"These runs were made with different versions of the {part}, which may be why they "
            "differ. Run them all again."
            for part in changed_parts(self.records)
        ]
        if self.repeats:
            found.append(
                f"{self.repeats} runs repeat another's settings and seeds, and count once."
            )
        return found

    def numbers(self) -> pd.DataFrame:
        rows = []
        for group in self.groups:
            for metric in dict.fromkeys([*self.declared.labels, *self.compared]):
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
            sections += filter(None, (self._plot(curve) for curve in self.declared.curves))
        return sections

    def _plot(self, curve: Curve) -> Section | None:
        figure, axes = new_axes(curve.xlabel, curve.ylabel, (7.0, 3.2 + 0.18 * len(self.groups)))
        look = looks([group.label for group in self.groups])
        for group in self.groups:
            series = [line for run in group.runs if (line := curve_of(run, curve)) is not None]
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


def differences(
    groups: Sequence[Group], baseline: Mapping[str, str], metrics: Sequence[str]
) -> tuple[pd.DataFrame, list[str]]:
    """A row per group and metric, and a sentence on each group that could not be compared.

    A group's baseline has the settings in `baseline`, and the group's own in all else.
    """
    bases = [group for group in groups if baseline.items() <= group.settings.items()]
    if len(bases) in (0, len(groups)):
        given = " ".join(f"{key}={value}" for key, value in baseline.items())
        raise UserError(
            f"baseline must pick some of the runs, and {given} picks {'all' if bases else 'none'}. "
            f"The groups are: {'; '.join(group.label for group in groups)}."
        )
    rows = []
    problems = []
    for group in (group for group in groups if all(group is not base for base in bases)):
        matching = [base for base in bases if _alike(group, base, baseline)]
        if not matching:
            problems.append(f"{group.label} has no baseline that shares its other settings.")
        for base in matching:
            found = {metric: _paired(group, base, metric) for metric in metrics}
            if not any(found.values()):
                problems.append(f"{group.label} shares no seed with {base.label}.")
            rows += [
                (group.label, base.label, metric, len(values), *map(float, student(values)))
                for metric, values in found.items()
                if values
            ]
    return pd.DataFrame(rows, columns=COLUMNS), problems


def _alike(group: Group, base: Group, baseline: Mapping[str, str]) -> bool:
    """`bandit.warmup` need not agree where the baseline is another `bandit`."""
    shared = group.differing.keys() & base.differing.keys()
    others = (key for key in shared if not {key, key.partition(".")[0]} & baseline.keys())
    return all(group.differing[key] == base.differing[key] for key in others)


def _paired(group: Group, base: Group, metric: str) -> list[float]:
    keys = sorted(seeds_of(group.runs[0]).keys() & seeds_of(base.runs[0]).keys())

    def by_seed(side: Group) -> pd.Series:
        seeds = [repr([seeds_of(run).get(key) for key in keys]) for run in side.runs]
        return pd.Series([metric_of(run, metric) for run in side.runs]).groupby(seeds).mean()

    return (by_seed(group) - by_seed(base)).dropna().tolist()


def differences_section(numbers: pd.DataFrame) -> Section:
    rows: dict[tuple[str, str], dict[str, object]] = {}
    for group, base, metric, pairs, *interval in numbers.itertuples(index=False):
        row = rows.setdefault((group, base), {"Runs": group, "Less": base, "Pairs": pairs})
        fewer = f" ({pairs} pairs)" if pairs != row["Pairs"] else ""
        row[metric] = show_interval(Interval(*interval)) + fewer
    text = "Mean differences between runs that share their seeds, with Student's 95% intervals."
    return Section("Paired differences", text, table=pd.DataFrame(rows.values()))


@dataclass(frozen=True)
class Pivot:
    caption: str
    table: pd.DataFrame
    figure: Figure


def pivots(groups: Sequence[Group], keys: Sequence[str], metric: str) -> list[Pivot]:
    """Groups that would share a cell are never averaged: each kind gets its own pivot."""
    differing = list(dict.fromkeys(key for group in groups for key in group.differing))
    for key in keys:
        if not any(key in group.settings for group in groups):
            raise UserError(
                f"pivot names {key}, which no run has.{did_you_mean(key, differing)} "
                f"The runs differ in: {', '.join(differing) or 'nothing but seeds'}."
            )
    settings = [group.settings for group in groups]
    splitting = needed_keys(settings, differing, keys)[2:]
    parts: dict[str, list[Group]] = {}
    for label, group in zip(labels(settings, splitting), groups, strict=True):
        parts.setdefault(label, []).append(group)
    return [_pivot(label, own, keys, metric) for label, own in parts.items()]


def _pivot(label: str, groups: Sequence[Group], keys: Sequence[str], metric: str) -> Pivot:
    cells = {tuple(group.settings.get(key, "n/a") for key in keys): group for group in groups}
    rows, columns = (_in_order({place[axis] for place in cells}) for axis in (0, 1))
    means = pd.DataFrame(np.nan, index=rows, columns=columns)
    table = pd.DataFrame("", index=rows, columns=columns)
    for place, group in cells.items():
        interval = student([metric_of(run, metric) for run in group.runs])
        means.loc[place] = float(interval.mean)
        table.loc[place] = show_interval(interval)

    counts = " to ".join(map(str, sorted({f(len(g.runs) for g in groups) for f in (min, max)})))
    caption = f"{metric} by {keys[0]} (rows) and {keys[1]} (columns), for {label}. "
    caption += f"Means and Student's 95% intervals. Seeds in a cell: {counts}."
    varying = dict.fromkeys(k for g in groups for k in g.differing if k not in keys)
    if also := [key for key in varying if len({g.settings.get(key) for g in groups}) > 1]:
        caption += f" The cells also differ in {', '.join(also)}."
    notes = dict.fromkeys(note for group in groups for run in group.runs for note in run.notes)
    named = table.add_prefix(f"{keys[1]}=").reset_index(names=keys[0])
    return Pivot(" ".join([caption, *notes]), named, _heat_map(means, keys, metric))


def _in_order(values: Collection[str]) -> list[str]:
    """Numbers by size, then the rest by name."""
    named = pd.Series(sorted(values))
    return named[pd.to_numeric(named, errors="coerce").sort_values(kind="stable").index].tolist()


def _heat_map(means: pd.DataFrame, keys: Sequence[str], metric: str) -> Figure:
    width = ONE_COLUMN if CELL_WIDTH * means.shape[1] + 1.3 <= ONE_COLUMN else TWO_COLUMNS
    with styled(PAPER_STYLE):
        figure = Figure(figsize=(width, 1.0 + CELL_HEIGHT * len(means)), layout="constrained")
        axes = figure.add_subplot(xlabel=keys[1], ylabel=keys[0])
        image = axes.imshow(means, aspect="auto", cmap="viridis")
        axes.set_xticks(range(means.shape[1]), means.columns)
        axes.set_yticks(range(len(means)), means.index)
        axes.grid(visible=False)
        for (row, column), value in np.ndenumerate(means.to_numpy()):
            colour = "white" if np.asarray(image.norm(value)) < 0.55 else "black"
            axes.text(column, row, show(value), ha="center", va="center", color=colour)
        figure.colorbar(image, label=metric)
    return figure
