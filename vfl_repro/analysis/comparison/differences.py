"""Each group less a baseline, seed by seed."""

from collections.abc import Mapping, Sequence

import pandas as pd

from vfl_repro.analysis.comparison.means import metric_of
from vfl_repro.analysis.formatting import show_interval
from vfl_repro.analysis.grouping import Group, seeds_of
from vfl_repro.analysis.pages import Section
from vfl_repro.analysis.statistics import Interval, student
from vfl_repro.errors import UserError

COLUMNS = ["group", "baseline", "metric", "pairs", "difference", "low", "high"]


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
    rows, problems = [], []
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
