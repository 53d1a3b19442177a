"""The config keys that do not say what a job measures, and what each is for instead.

A `key` is a dotted one, such as `logger.mode`, or a whole override, such as `+seed=3`.
"""

import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any


class Role(Enum):
    SETTING = auto()  # says what is measured: every key that `ROLES` does not list
    PLUMBING = auto()  # how a job is launched, logged and shown
    OUTPUT = auto()  # a file that a job writes beside its record
    MACHINE = auto()  # where a job runs, which can change its rounding
    DATA_PLACE = auto()  # where one dataset lies; the data's checksum says what it holds
    PRESET = auto()  # a name for other keys' values


# A key's role also holds for the keys below it.
ROLES = {
    "config_version": Role.PLUMBING,
    "hydra": Role.PLUMBING,
    "logger": Role.PLUMBING,
    "objective": Role.PLUMBING,
    "plots": Role.PLUMBING,
    "threads": Role.PLUMBING,
    "workers": Role.PLUMBING,
    "evidence": Role.OUTPUT,
    "export": Role.OUTPUT,
    "data_root": Role.MACHINE,
    "device": Role.MACHINE,
    "dataset.files": Role.DATA_PLACE,
    "dataset.path": Role.DATA_PLACE,
    "dataset.root": Role.DATA_PLACE,
    "experiment": Role.PRESET,
}


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def role_of(key: str) -> Role:
    bare = key.lstrip("+~").partition("=")[0]
    names = re.split(r"[./@]", bare)
    return ROLES.get(names[0]) or ROLES.get(".".join(names[:2]), Role.SETTING)


def names_folder(key: str) -> bool:
    """Whether it is part of the name of a job's folder. A change here orphans stored sweeps."""
    return role_of(key) is not Role.PLUMBING


def names_run(key: str) -> bool:
    """Whether it is part of the name of a run on a dashboard."""
    return role_of(key) not in (Role.PLUMBING, Role.MACHINE)


def identifies_job(key: str) -> bool:
    """Whether a finished job must be run again when it changes."""
    return role_of(key) not in (Role.PLUMBING, Role.OUTPUT)


def names_setting(key: str) -> bool:
    """Whether runs that differ in it are more than replicates of one another on a dashboard."""
    is_seed = key.partition("=")[0].endswith("seed")
    return role_of(key) in (Role.SETTING, Role.DATA_PLACE, Role.PRESET) and not is_seed


def is_local(key: str) -> bool:
    """Whether it only says where and how a job runs, so that a published figure leaves it out."""
    return role_of(key) in (Role.PLUMBING, Role.MACHINE, Role.DATA_PLACE)


def divides_runs(key: str) -> bool:
    """Whether runs that differ in it must not be averaged."""
    return role_of(key) is Role.SETTING
