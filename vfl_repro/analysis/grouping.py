"""Grouping runs that differ only in their seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from vfl_repro.records.record import Record

# Settings that cannot change a result. The data's checksum stands in for where it lies.
IGNORED = (
    "plots",
    "logger",
    "threads",
    "device",
    "data_root",
    "dataset.root",
    "dataset.path",
    "experiment",
)
DATA = "data"


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def seeds_of(record: Record) -> tuple[Any, ...]:
    return tuple(value for key, value in flatten(record.config).items() if key.endswith("seed"))


def group_runs(records: Sequence[Record]) -> dict[str, list[Record]]:
    """Runs by a label that names the overrides in which the groups differ."""
    settings = [_settings(record) for record in records]
    overridden = [key for record in records for key in record.overrides]
    others = [key for one in settings for key in one]
    keys = [key for key in dict.fromkeys(overridden) if len({s.get(key) for s in settings}) > 1]
    # Runs may differ in more than overrides: a preset, an edited file, other data.
    for key in dict.fromkeys(others):
        if _count_groups(settings, [*keys, key]) > _count_groups(settings, keys):
            keys.append(key)
    groups = defaultdict(list)
    for record, one in zip(records, settings, strict=True):
        groups[" ".join(f"{k}={one[k]}" for k in keys if k in one) or "all runs"].append(record)
    return dict(groups)


def _count_groups(settings: Sequence[Mapping[str, str]], keys: Sequence[str]) -> int:
    return len({tuple(one.get(key) for key in keys) for one in settings})


def _settings(record: Record) -> dict[str, str]:
    everything = record.choices | flatten(record.config) | {DATA: (record.data_checksum or "")[:8]}
    return {
        key: f"{value:g}"
        if isinstance(value, float) and float(f"{value:g}") == value
        else str(value)
        for key, value in everything.items()
        if not key.endswith("seed") and key not in IGNORED and not key.startswith("logger.")
    }
