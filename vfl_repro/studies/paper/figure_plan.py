"""From a figure's YAML file and a scale to its jobs.

A job's overrides are layered, later ones winning: the figure's `base`, the sweep's `run`, the
scale's `studies` and `datasets`, the figure's and the sweep's variant for the scale (`quick:`),
the scale's `last`, and the user's own.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vfl_repro.analysis.grouping import flatten
from vfl_repro.studies.configs import compose
from vfl_repro.studies.sweeps import expand, job_folder
from vfl_repro.support.keys import is_local

Spec = Mapping[str, Any]
Overrides = dict[str, str]
SAME_SEED = "${seed}"  # the value of each key in a figure's `redraws`
PLACEHOLDER = re.compile(r"\{(.+?)\}")  # a key in the name of a panel or a series
OVERRIDE = re.compile(r"(?:'[^']*'|\"[^\"]*\"|\S)+")  # it may hold spaces within quotes


@dataclass(frozen=True)
class FigureJob:
    """One job, and the sweep in the figure's YAML file that it belongs to."""

    overrides: tuple[str, ...]
    sweep: Spec

    @cached_property
    def composed(self) -> tuple[dict[str, Any], dict[str, str]]:
        return compose(self.overrides)

    @property
    def folder(self) -> str:
        return job_folder(self.overrides)

    @property
    def name(self) -> str:
        """Its overrides, without the machine's paths."""
        return " ".join(item for item in self.overrides if not is_local(item))

    def place(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The panel, series and x that its numbers belong to. `names` prettifies values."""
        config, choices = self.composed
        values = flatten(config) | choices

        def name_of(placeholder: re.Match[str]) -> str:
            value = str(values[placeholder[1]])
            return names.get(value, value)

        return {
            "panel": PLACEHOLDER.sub(name_of, self.sweep["panel"]),
            "series": PLACEHOLDER.sub(name_of, self.sweep["series"]),
            "x": values[self.sweep["x"]] if "x" in self.sweep else None,
        }


def parse(text: str) -> Overrides:
    """Overrides separated by spaces, by key."""
    return _by_key(OVERRIDE.findall(text))


def spelt(overrides: Overrides) -> list[str]:
    """As they stand in a command."""
    return [f"{key}={value}" for key, value in overrides.items()]


def plan(spec: Spec, scale: Spec, user: Overrides) -> list[FigureJob]:
    return [
        FigureJob(tuple(spelt(job)), sweep)
        for sweep, _, jobs in _sweeps(spec, scale, user)
        for job in jobs
    ]


def reductions(spec: Spec, scale: Spec, user: Overrides) -> list[str]:
    """Each override that differs from the paper's settings."""
    found = []
    for sweep, changes, jobs in _sweeps(spec, scale, user):
        published = _as_published(spec, sweep)
        for key, value in changes.items():
            if published.get(key, "null") == value or is_local(key):
                continue
            change = f"{key}={value}"
            if key in published:
                change += f" (paper: {published[key].replace(SAME_SEED, 'redrawn')})"
            found.append(change)
        for job in jobs:
            if own := _for_dataset(scale, job, changes):
                found.append(f"{job['dataset']}: {' '.join(spelt(own))}")
    return list(dict.fromkeys(found))


def _by_key(overrides: Iterable[str]) -> Overrides:
    parts = [override.partition("=") for override in overrides]
    return {key: value for key, _, value in parts}


def _as_published(spec: Spec, sweep: Spec) -> Overrides:
    redrawn = dict.fromkeys(spec.get("redraws", ()), SAME_SEED)
    return parse(spec["base"]) | redrawn | parse(sweep["run"])


def _sweeps(
    spec: Spec, scale: Spec, user: Overrides
) -> Iterator[tuple[Spec, Overrides, list[Overrides]]]:
    """Each sweep, what the scale and the user change in it, and its jobs."""
    run = ""
    drawn: list[tuple[object, str]] = []
    for declared in spec["sweeps"]:
        run = f"{run} {declared['adds']}" if "adds" in declared else declared["run"]
        sweep = {**spec.get("every_sweep", {}), **declared, "run": run}
        if sweep.get("only_at", scale["variant"]) != scale["variant"]:
            continue
        published = _as_published(spec, sweep)
        study = published["study"]
        variant = scale["variant"]
        changes = parse(scale["studies"].get(study, ""))
        for layer in (spec.get(variant), sweep.get(variant), scale["last"].get(study)):
            changes |= parse(layer or "")
        changes |= user
        jobs = [_by_key(job) for job in expand(spelt(published | changes))]
        # Overrides can turn a sweep into an earlier one, whose verdicts would then count twice.
        place = (jobs, sweep["series"], sweep.get("x"))
        sweep["measures"] = [name for name in sweep["measures"] if (place, name) not in drawn]
        if not sweep["measures"]:
            continue
        drawn += [(place, name) for name in sweep["measures"]]
        yield sweep, changes, [job | _for_dataset(scale, job, changes) for job in jobs]


def _for_dataset(scale: Spec, job: Overrides, changes: Overrides) -> Overrides:
    """What the scale sets for this job's dataset, unless a later layer sets it."""
    own = parse(scale["datasets"].get(job["study"], {}).get(job.get("dataset"), ""))
    return {key: value for key, value in own.items() if key not in changes}
