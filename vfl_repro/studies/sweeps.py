"""The jobs of a Hydra sweep: their folders, and which ones it planned."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from vfl_repro.support.keys import names_folder

TOOLS = ("paper", "report", "dashboard")  # the options of `study` that write no record
READABLE_LENGTH = 80  # of the part of a job's folder name that spells its overrides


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


def swept_keys(sweep: Path) -> set[str]:
    """The keys whose values differ among the jobs of the sweep in this folder."""
    jobs = _planned_jobs(sweep / "multirun.yaml")
    return {item.partition("=")[0] for job in jobs for item in job if item not in jobs[0]}


def _planned_jobs(path: Path) -> list[list[str]]:
    """The overrides of each job in a sweep's multirun.yaml. No jobs if it cannot be read."""
    try:
        return _jobs_in(path.read_text(encoding="utf-8"))
    except (OSError, yaml.YAMLError, KeyError, TypeError, HydraException):
        return []


@lru_cache(maxsize=1)  # every job of a sweep asks
def _jobs_in(plan: str) -> list[list[str]]:
    hydra = yaml.safe_load(plan)["hydra"]
    if "job_folder" not in hydra["sweep"]["subdir"]:  # the user names the folders another way
        return []
    given = hydra["overrides"]["task"]
    keys = {item.partition("=")[0] for item in given}
    swept_by_preset = hydra["sweeper"]["params"] or {}
    preset = [f"{key}={values}" for key, values in swept_by_preset.items() if key not in keys]
    return expand([*preset, *given])
