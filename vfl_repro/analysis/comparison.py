"""Groups of runs compared: means over seeds, and paired differences."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from vfl_repro.analysis.curves import Plot, plot_of
from vfl_repro.analysis.formatting import show_interval
from vfl_repro.analysis.grouping import (
    UNKNOWN,
    Group,
    changed_parts,
    group_runs,
    in_order,
    replicate_names,
)
from vfl_repro.analysis.layout import Layout
from vfl_repro.analysis.pages import Section
from vfl_repro.analysis.statistics import Interval, in_range, student
from vfl_repro.errors import UserError
from vfl_repro.records.declaration import Declared
from vfl_repro.records.record import Record
from vfl_repro.support.settings import checked

COLUMNS = ["group", "baseline", "metric", "pairs", "difference", "low", "high"]


def metric_of(record: Record, name: str) -> float:
    value = record.metrics.get(name)
    return float(value) if isinstance(value, Real) else math.nan


def summary(group: Group, metric: str) -> tuple[int, Interval]:
    """How many of its runs have the metric, and their mean with Student's interval."""
    values = np.array([metric_of(run, metric) for run in group.runs])
    count = int((~np.isnan(values)).sum())
    if np.isinf(values).any():  # such as an ε without a bound: leaving it out would read too safe
        return count, Interval(*np.array([np.nanmean(values), np.nan, np.nan]))
    mean, *ends = student(values)
    return count, Interval(mean, *in_range(ends, metric, values))


def paired(group: Group, base: Group, metric: str) -> list[float]:
    """The group's metric less that of `base`, for each seed that both have."""
    sides = [
        pd.Series([metric_of(run, metric) for run in side.runs]).groupby(replicates).mean()
        for side, replicates in zip((group, base), replicate_names([group, base]), strict=True)
    ]
    differences = sides[0] - sides[1]
    return differences[np.isfinite(differences)].tolist()


class Comparison:
    """The runs of one study, grouped by their settings.

    Args:
        records: The runs.
        metric: Replaces the study's own choice of the metrics that are `compared`.
        baseline: The settings of the groups that all others are compared with.
        panels: The keys whose values each get a panel, as in `Layout`.
        labels: Names for options, keys and metrics.
    """

    def __init__(
        self,
        records: Sequence[Record],
        metric: str | None = None,
        *,
        baseline: Mapping[str, str] | None = None,
        panels: Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self.records = list(records)
        self.study = records[0].study
        self.declared = Declared.of(*records)
        self.notes = list(dict.fromkeys(note for record in records for note in record.notes))
        self.groups = in_order(group_runs(records))
        self.repeats = len(records) - sum(len(group.runs) for group in self.groups)
        found = (name for r in records for name in r.metrics if not math.isnan(metric_of(r, name)))
        self.numeric = tuple(dict.fromkeys(found))
        self.compared = [name for name in self.declared.compared if name in self.numeric]
        if metric is not None:
            self.compared = [self.checked_metric("metric", metric)]
        self.baseline = dict(baseline or {})
        self.baselines = self._pick_baselines() if baseline else []
        self.layout = Layout(self.groups, panels, labels, list(self.baseline))

    def checked_metric(self, setting: str, name: object) -> str:
        declared = [metric.name for metric in self.declared.metrics]
        if name not in self.numeric and (name in declared or not self.numeric):
            raise UserError(
                f"{setting} names {name}, for which none of these runs has a number. "
                f"They have: {', '.join(self.numeric) or 'no metric'}."
            )
        names: Any = self.numeric
        return checked(setting, name, Literal[names])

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
                count, interval = summary(group, metric)
                if count:
                    rows.append((group.label, metric, count, *map(float, interval)))
        return pd.DataFrame(rows, columns=["group", "metric", "seeds", "mean", "low", "high"])

    def table(self) -> pd.DataFrame:
        rows: dict[str, dict[str, object]] = {
            group.label: {"Runs": self.layout.name(group), "Seeds": len(group.runs)}
            for group in self.groups
        }
        for label, metric, seeds, *interval in self.numbers().itertuples(index=False):
            fewer = f" ({seeds} seeds)" if seeds != rows[label]["Seeds"] else ""
            rows[label][metric] = show_interval(Interval(*interval)) + fewer
        return pd.DataFrame(rows.values())

    def short_table(self) -> pd.DataFrame:
        """The columns that fit a terminal."""
        return self.table().reindex(columns=["Runs", "Seeds", *self.compared])

    def plots(self) -> list[Plot]:
        found = (plot_of(curve, self.layout, self.baselines) for curve in self.declared.curves)
        return [plot for plot in found if plot is not None]

    def section(self) -> Section:
        text = "Means over seeds, with Student's 95% intervals where there is more than one seed."
        return Section(self.study.capitalize(), text, table=self.table())

    def baselines_of(self, group: Group) -> list[Group]:
        """Those that have the settings in `baseline`, and the group's own in all else."""
        if any(group is base for base in self.baselines):
            return []
        return [base for base in self.baselines if self._alike(group, base)]

    def differences(self) -> tuple[pd.DataFrame, list[str]]:
        """A row per group and metric, and a sentence on each group that could not be compared."""
        rows = []
        problems = []
        bases = {base.label for base in self.baselines}
        for group in (group for group in self.groups if group.label not in bases):
            if not self.baselines_of(group):
                problems.append(f"{group.label} has no baseline that shares its other settings.")
            for base in self.baselines_of(group):
                found = {metric: paired(group, base, metric) for metric in self.compared}
                if not any(found.values()):
                    problems.append(f"{group.label} shares no seed with {base.label}.")
                rows += [
                    (group.label, base.label, metric, len(values), *map(float, student(values)))
                    for metric, values in found.items()
                    if values
                ]
        return pd.DataFrame(rows, columns=COLUMNS), problems

    def differences_section(self, numbers: pd.DataFrame) -> Section:
        names = {group.label: self.layout.name(group) for group in self.groups}
        rows: dict[tuple[str, str], dict[str, object]] = {}
        for group, base, metric, pairs, *interval in numbers.itertuples(index=False):
            start = {"Runs": names[group], "Less": names[base], "Pairs": pairs}
            row = rows.setdefault((group, base), start)
            fewer = f" ({pairs} pairs)" if pairs != row["Pairs"] else ""
            row[metric] = show_interval(Interval(*interval)) + fewer
        text = "Mean differences between runs that share their seeds, with Student's 95% intervals."
        return Section("Paired differences", text, table=pd.DataFrame(rows.values()))

    def _pick_baselines(self) -> list[Group]:
        bases = [group for group in self.groups if self.baseline.items() <= group.settings.items()]
        if len(bases) in (0, len(self.groups)):
            given = " ".join(f"{key}={value}" for key, value in self.baseline.items())
            raise UserError(
                f"baseline must pick some of the runs, and {given} picks "
                f"{'all' if bases else 'none'}. "
                f"The groups are: {'; '.join(group.label for group in self.groups)}."
            )
        return bases

    def _alike(self, group: Group, base: Group) -> bool:
        """`bandit.warmup` need not agree where the baseline is another `bandit`."""
        shared = group.differing.keys() & base.differing.keys()
        others = (key for key in shared if not {key, key.partition(".")[0]} & self.baseline.keys())
        return all(group.differing[key] == base.differing[key] for key in others)
