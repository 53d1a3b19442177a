"""The jobs of a Hydra sweep: their folders, and which ones it planned."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from vfl_repro.support.keys import names_folder

TOOLS = ("paper", "report", "dashboard")  # the options of `study` that write no record
READABLE_LENGTH = 80  # of the part of a job's folder name that spells its overrides

# For each choice of a sweep's "options", the "keys" that its jobs go without.
LeftOut = Sequence[Mapping[str, Sequence[str]]]


def key_of(override: str) -> str:
    """With its + or ~, if it has one."""
    return override.partition("=")[0]


def with_preset(params: Mapping[Any, Any] | None, given: Sequence[str]) -> list[str]:
    """The `given` overrides, after those of a preset's `hydra.sweeper.params` that they leave."""
    keys = set(map(key_of, given))
    preset = [f"{key}={values}" for key, values in (params or {}).items() if key not in keys]
    return [*preset, *given]


def without(job: Sequence[str], left_out: LeftOut) -> tuple[str, ...]:
    """A job's overrides, less those of the keys that its options lack."""
    rules = [rule for rule in left_out if set(rule["options"]) <= set(job)]
    return tuple(item for item in job if not any(key_of(item) in rule["keys"] for rule in rules))


def job_folder(overrides: Iterable[str]) -> str:
    """A name that follows from a job's overrides, so that it survives extending the sweep."""
    named = sorted(filter(names_folder, overrides))
    readable = ",".join(item for item in named if "/" not in item)
    readable = re.sub(r"[^A-Za-z0-9=,._-]", "_", readable)[:READABLE_LENGTH]
    checksum = hashlib.sha256("\n".join(named).encode(errors="replace")).hexdigest()[:8]
    return f"{readable or 'job'}-{checksum}"


def expand(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each job in a sweep such as `bandit=ets,ts seed=range(3)`."""
    options = {}
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        key = override.get_key_element()
        if override.is_sweep_override():
            values = list(override.sweep_string_iterator())
        else:
            values = [override.get_value_element_as_str()]
        options[key] = [f"{key}={value}" for value in values]
    return [list(job) for job in product(*options.values())]


def unfinished_jobs(root: Path) -> list[str]:
    """Jobs under `root` that a sweep planned or that were started, and that have no record."""
    folders = {marker.parent for marker in root.rglob(".hydra") if _is_job(marker)}
    for plan in root.rglob("multirun.yaml"):
        folders |= {plan.parent / job_folder(job) for job in _planned_jobs(plan)}
    return sorted(
        str(folder.relative_to(root))
        for folder in folders
        if not (folder / "summary.json").exists()
    )


def _is_job(marker: Path) -> bool:
    """False for the folders of studies that write no record, such as a report."""
    try:
        study = yaml.safe_load((marker / "config.yaml").read_text(encoding="utf-8"))["study"]
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return True
    return study not in TOOLS


def _planned_jobs(path: Path) -> list[tuple[str, ...]]:
    """The overrides of each job in a sweep's multirun.yaml. No jobs if it cannot be read."""
    try:
        hydra = yaml.safe_load(path.read_text(encoding="utf-8"))["hydra"]
        if "job_folder" not in hydra["sweep"]["subdir"]:  # the user names the folders another way
            return []
        jobs = expand(with_preset(hydra["sweeper"]["params"], hydra["overrides"]["task"]))
        return [without(job, hydra["runtime"].get("left_out", [])) for job in jobs]
    except (OSError, yaml.YAMLError, KeyError, TypeError, HydraException):
        return []
