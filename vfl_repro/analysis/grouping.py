"""Grouping runs that differ only in their seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vfl_repro.records.record import Record
from vfl_repro.records.tracking import shortened
from vfl_repro.records.upgrade import with_todays_keys
from vfl_repro.support.keys import divides_runs

DATA = "data"
# Parts of an identity that divide no group: the first two have keys here, and ours is warned of.
SHARED_PARTS = ("settings", "data", "code")
UNKNOWN = "unknown"  # starts the digest of a part whose code could not be identified
SHORT_LABEL = 60


@dataclass(frozen=True)
class Group:
    """`differing` has the settings that tell it from the other groups, and `runs` one per seed."""

    label: str
    settings: dict[str, str]
    differing: dict[str, str]
    runs: list[Record]


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def seeds_of(record: Record) -> dict[str, Any]:
    return {key: value for key, value in flatten(record.config).items() if key.endswith("seed")}


def setting_text(value: Any) -> str:
    exact = isinstance(value, float) and float(f"{value:g}") == value
    return f"{value:g}" if exact else str(value)


def group_runs(records: Sequence[Record]) -> list[Group]:
    settings = [_settings(record) for record in records]
    _add_versions(records, settings)
    overridden = dict.fromkeys(key for record in records for key in record.overrides)
    keys = [key for key in overridden if len({one.get(key) for one in settings}) > 1]
    # Runs may differ in more than overrides: a preset, an edited file, other data.
    others = list(dict.fromkeys(key for one in settings for key in one))
    keys = needed_keys(settings, others, keys)
    if max(map(len, labels(settings, keys))) > SHORT_LABEL:
        keys = needed_keys(settings, keys, [])
    members = defaultdict(list)
    for label, one, record in zip(labels(settings, keys), settings, records, strict=True):
        members[label].append((one, record))
    groups = []
    for label, found in members.items():
        # A run that was made twice is one seed, not two.
        runs = {repr(sorted(seeds_of(record).items())): record for _, record in found}
        own = found[0][0]
        groups.append(Group(label, own, {k: own[k] for k in keys if k in own}, [*runs.values()]))
    return groups


def needed_keys(
    settings: Sequence[Mapping[str, str]], candidates: Sequence[str], start: Sequence[str]
) -> list[str]:
    """`start`, and each candidate that tells apart settings that the keys before it do not."""

    def kinds(keys: Sequence[str]) -> int:
        return len({tuple(one.get(key) for key in keys) for one in settings})

    keys = list(start)
    for key in candidates:
        if kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    return keys


def labels(settings: Sequence[Mapping[str, str]], keys: Sequence[str]) -> list[str]:
    """Each one's values of `keys`. A key's values are shortened if they then still differ."""
    shown = {}
    for key in keys:
        short = {one[key]: shortened(one[key]) for one in settings if key in one}
        shown[key] = short if len(set(short.values())) == len(short) else {v: v for v in short}
    named = ([f"{key}={shown[key][one[key]]}" for key in keys if key in one] for one in settings)
    return [" ".join(parts) or "all runs" for parts in named]


def _settings(record: Record) -> dict[str, str]:
    config = flatten(with_todays_keys(record.config))
    everything = record.choices | config | {DATA: (record.data_checksum or "")[:8]}
    return {
        key: setting_text(value)
        for key, value in everything.items()
        if not key.endswith("seed") and divides_runs(key)
    }


def _add_versions(records: Sequence[Record], settings: Sequence[dict[str, str]]) -> None:
    """Where runs of equal settings had different code or weights for a part, name its version."""
    alike = defaultdict(list)
    for record, one in zip(records, settings, strict=True):
        identity = {p: UNKNOWN if d.startswith(UNKNOWN) else d for p, d in record.identity.items()}
        alike[frozenset(one.items())].append((identity, one))
    for runs in alike.values():
        known = [identity for identity, _ in runs if identity]
        for part in dict.fromkeys(part for identity in known for part in identity):
            if part not in SHARED_PARTS and len({identity.get(part) for identity in known}) > 1:
                for identity, one in runs:
                    one[f"{part}.version"] = identity.get(part, UNKNOWN)[:8]
