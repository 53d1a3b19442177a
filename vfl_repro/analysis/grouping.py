"""Grouping runs that differ only in their seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from vfl_repro.records.record import Record
from vfl_repro.records.tracking import shortened
from vfl_repro.support.keys import divides_runs, flatten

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


def seeds_of(record: Record) -> dict[str, Any]:
    return {key: value for key, value in flatten(record.config).items() if key.endswith("seed")}


def replicate_names(groups: Sequence[Group]) -> list[list[str]]:
    """For each group, a name for each run that the other groups' runs with its seeds have too."""
    seeds = [[seeds_of(run) for run in group.runs] for group in groups]
    shared = sorted(set.intersection(*(set(own[0]) for own in seeds)))
    return [[repr([run.get(key) for key in shared]) for run in own] for own in seeds]


def setting_text(value: Any) -> str:
    exact = isinstance(value, float) and float(f"{value:g}") == value
    return f"{value:g}" if exact else str(value)


def group_runs(records: Sequence[Record]) -> list[Group]:
    """One group for each combination of settings, labelled by the keys that tell them apart."""
    settings = [_settings(record) for record in records]
    _add_versions(records, settings)
    keys = _label_keys(records, settings)
    members = defaultdict(list)
    for label, own, record in zip(labels(settings, keys), settings, records, strict=True):
        members[label].append((own, record))
    groups = []
    for label, found in members.items():
        # A run that was made twice is one seed, not two.
        runs = {repr(sorted(seeds_of(record).items())): record for _, record in found}
        shared, _ = found[0]
        differing = {key: shared[key] for key in keys if key in shared}
        groups.append(Group(label, shared, differing, list(runs.values())))
    return groups


def in_order(groups: Sequence[Group]) -> list[Group]:
    """Sorted by each differing key: numbers by size, and other values as they first appear."""
    table = pd.DataFrame([group.differing for group in groups])
    ranks = pd.DataFrame(index=table.index)
    for key, values in table.items():
        ranks[f"{key} as a number"] = pd.to_numeric(values, errors="coerce")
        ranks[key] = pd.factorize(values)[0]
    return [groups[at] for at in ranks.sort_values(list(ranks), kind="stable").index]


def changed_parts(records: Sequence[Record]) -> list[str]:
    """The parts, such as "attack", whose code or files differ between runs that set them alike."""
    versions = defaultdict(set)
    for record in records:
        for part, digest in record.identity.items():
            if part not in SHARED_PARTS and not digest.startswith(UNKNOWN):
                versions[part, repr(record.config.get(part))].add(digest)
    return sorted({part for (part, _), digests in versions.items() if len(digests) > 1})


def needed_keys(
    settings: Sequence[Mapping[str, str]], candidates: Sequence[str], start: Sequence[str]
) -> list[str]:
    """`start`, and each candidate that tells apart settings that the keys before it do not."""

    def kinds(keys: Sequence[str]) -> int:
        return len({tuple(run.get(key) for key in keys) for run in settings})

    keys = list(start)
    for key in candidates:
        if kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    return keys


def labels(settings: Sequence[Mapping[str, str]], keys: Sequence[str]) -> list[str]:
    """Each run's values of `keys`. A key's values are shortened if they then still differ."""
    shown = {}
    for key in keys:
        values = {run[key] for run in settings if key in run}
        still_differ = len({shortened(value) for value in values}) == len(values)
        shown[key] = {value: shortened(value) if still_differ else value for value in values}
    return [
        " ".join(f"{key}={shown[key][run[key]]}" for key in keys if key in run) or "all runs"
        for run in settings
    ]


def _label_keys(records: Sequence[Record], settings: Sequence[dict[str, str]]) -> list[str]:
    overridden = dict.fromkeys(key for record in records for key in record.overrides)
    varied = [key for key in overridden if len({run.get(key) for run in settings}) > 1]
    # Runs may differ in more than overrides: a preset, an edited file, other data.
    every_key = list(dict.fromkeys(key for run in settings for key in run))
    keys = needed_keys(settings, every_key, varied)
    if max(map(len, labels(settings, keys))) > SHORT_LABEL:
        return needed_keys(settings, keys, [])
    return keys


def _settings(record: Record) -> dict[str, str]:
    checksum = (record.data_checksum or "")[:8]
    everything = record.choices | flatten(record.config) | {DATA: checksum}
    return {
        key: setting_text(value)
        for key, value in everything.items()
        if divides_runs(key) and not key.endswith("seed")
    }


def _add_versions(records: Sequence[Record], settings: Sequence[dict[str, str]]) -> None:
    """Where runs of equal settings had different code or weights for a part, name its version."""
    alike = defaultdict(list)
    for record, own in zip(records, settings, strict=True):
        identity = {
            part: UNKNOWN if digest.startswith(UNKNOWN) else digest
            for part, digest in record.identity.items()
        }
        alike[frozenset(own.items())].append((identity, own))
    for runs in alike.values():
        known = [identity for identity, _ in runs if identity]
        for part in dict.fromkeys(part for identity in known for part in identity):
            if part not in SHARED_PARTS and len({identity.get(part) for identity in known}) > 1:
                for identity, own in runs:
                    own[f"{part}.version"] = identity.get(part, UNKNOWN)[:8]
