"""Rows that belong together, and so must not lie on both sides of a split.

A model that has trained on a test row's twin scores well without having learnt anything.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from vfl_repro.data.types import Features

FEW_DIFFERENT, MANY_COPIES = 100, 10  # such rows repeat by chance, as three yes/no columns do
LARGEST_SHARE = 0.2  # of the rows: a larger group would unbalance the splits


class Groups(NamedTuple):
    """A number for each row, the same within a group. None if no two rows belong together."""

    numbers: np.ndarray | None
    notes: tuple[str, ...]


def number_rows(rows: Features) -> np.ndarray:
    """A number for each row, which identical rows share."""
    contents: Iterable[bytes]
    if isinstance(rows, np.ndarray):
        contents = (row.tobytes() for row in rows)
    else:
        spans = map(slice, rows.indptr[:-1], rows.indptr[1:])
        contents = (rows.indices[span].tobytes() + rows.data[span].tobytes() for span in spans)
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(hashlib.sha1(row).digest(), len(seen)) for row in contents])


def find_groups(
    rows: Features, ids: Mapping[str, np.ndarray] | None = None, declared: str | None = None
) -> Groups:
    """Join rows that are identical or share an ID, which is a number from 0, or -1 for none.

    The ID that the user `declared` holds however large its groups are.
    """
    groups, notes = np.arange(rows.shape[0]), []
    keys = {name: (f"share a value of {name!r}", key) for name, key in (ids or {}).items()}
    copies = number_rows(rows)
    if (different := copies.max() + 1) <= min(FEW_DIFFERENT, len(copies) / MANY_COPIES):
        notes.append(
            f"Only {different} of the {len(copies):,} rows differ in their features. The repeats "
            "are taken for chance, and lie on both sides of the split."
        )
    else:
        keys[""] = ("repeat another row's features", copies)
    largest = max(2, LARGEST_SHARE * len(groups))
    for name, (what, key) in keys.items():
        sizes = np.where(key < 0, 1, np.bincount(key + 1)[key + 1])
        crowded = (sizes > largest) & (name != declared)  # a placeholder, such as the ID 0
        tied = (sizes > 1) & ~crowded
        joined = _join(groups, np.where(tied, key, -1)) if tied.any() else groups
        if name != declared and np.bincount(joined).max() > max(largest, np.bincount(groups).max()):
            crowded, tied, joined = sizes > 1, np.zeros_like(tied), groups
        if tied.any():
            notes.append(f"{tied.sum():,} rows {what}. Each such group lies in one split.")
        if crowded.any():
            notes.append(
                f"{crowded.sum():,} rows {what} in groups too large for one split. They lie on "
                "both sides, which can raise the accuracy."
            )
        groups = joined
    return Groups(groups if groups.max() + 1 < len(groups) else None, tuple(notes))


def _join(groups: np.ndarray, key: np.ndarray) -> np.ndarray:
    """The groups, merged wherever their rows share a key."""
    from scipy.sparse.csgraph import connected_components

    has_key, count = key >= 0, groups.max() + 1
    links = (np.ones(has_key.sum()), (groups[has_key], count + key[has_key]))
    graph = sparse.coo_matrix(links, shape=(count + key.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1][groups]
