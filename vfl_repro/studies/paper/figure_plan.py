"""From a figure's YAML file and a scale to its jobs.

A job's overrides are layered, later ones winning: the figure's `base`, the sweep's `run`, the
scale's `studies` and `datasets`, the figure's and the sweep's variant for the scale (`quick:`),
the scale's `last`, and the user's own.
"""

import re
from collections.abc import Iterator, Mapping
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


@dataclass(frozen=True)
class FigureJob:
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

        def fill(template: str) -> str:
            return re.sub(r"\{(.+?)\}", lambda m: names.get(v := str(values[m[1]]), v), template)

        x = values[self.sweep["x"]] if "x" in self.sweep else None
        return {"panel": fill(self.sweep["panel"]), "series": fill(self.sweep["series"]), "x": x}


def parse(text: str) -> Overrides:
    """Overrides separated by spaces, by key."""
    items = re.findall(r"(?:'[^']*'|\"[^\"]*\"|\S)+", text)
    return dict(item.partition("=")[::2] for item in items)


def plan(spec: Spec, scale: Spec, user: Overrides) -> list[FigureJob]:
    return [
        FigureJob(tuple(f"{key}={value}" for key, value in job.items()), sweep)
        for sweep, _, jobs in _sweeps(spec, scale, user)
        for job in jobs
    ]


def reductions(spec: Spec, scale: Spec, user: Overrides) -> list[str]:
    """Each override that differs from the paper's settings."""
    found: dict[str, None] = {}
    for sweep, changes, jobs in _sweeps(spec, scale, user):
        full = _as_published(spec, sweep)
        for key, value in changes.items():
            if full.get(key, "null") != value and not is_local(key):
                paper = (
                    f" (paper: {full[key]})".replace(SAME_SEED, "redrawn") if key in full else ""
                )
                found[f"{key}={value}{paper}"] = None
        for job in jobs:
            if own := _for_dataset(scale, job, changes):
                found[f"{job['dataset']}: {' '.join(f'{k}={v}' for k, v in own.items())}"] = None
    return list(found)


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
        full = _as_published(spec, sweep)
        study = full["study"]
        variant = scale["variant"]
        changes = parse(scale["studies"].get(study, ""))
        for layer in (spec.get(variant), sweep.get(variant), scale["last"].get(study)):
            changes |= parse(layer or "")
        changes |= user
        swept = expand([f"{key}={value}" for key, value in (full | changes).items()])
        jobs = [dict(item.partition("=")[::2] for item in job) for job in swept]
        # Overrides can turn a sweep into an earlier one, whose verdicts would then count twice.
        place = (jobs, sweep["series"], sweep.get("x"))
        sweep["measures"] = [name for name in sweep["measures"] if (place, name) not in drawn]
        if not sweep["measures"]:
            continue
        drawn += [(place, name) for name in sweep["measures"]]
        yield sweep, changes, [job | _for_dataset(scale, job, changes) for job in jobs]


def _for_dataset(scale: Spec, job: Overrides, changes: Overrides) -> Overrides:
    own = parse(scale["datasets"].get(job["study"], {}).get(job.get("dataset"), ""))
    return {key: value for key, value in own.items() if key not in changes}
