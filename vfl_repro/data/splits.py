"""Seeded, stratified choices of rows.

Rows that belong together, and so must not lie on both sides of a split.

A model that has trained on a test row's twin scores well without having learnt anything.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from vfl_repro.data.types import Features, Split
from vfl_repro.errors import UserError

TRAIN_SHARE = 0.60
VALIDATION_SHARE = 0.15


class Rows(NamedTuple):
    """The row numbers of each split."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def stratified_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """A shuffle that spaces each class evenly, so that any stretch of it is a stratified sample.

    Unlike scikit-learn's splitters it takes a class of one member, which lands in the middle.
    """
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    counts = np.bincount(labels)
    by_class = np.argsort(labels[shuffled], kind="stable")
    rank = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    position = np.empty(len(labels))
    position[by_class] = (rank + 0.5) / np.repeat(counts, counts)
    return shuffled[np.argsort(position, kind="stable")]


def split_rows(
    labels: np.ndarray,
    seed: int,
    is_train: np.ndarray | None = None,
    validation_share: float = 0.1,
    groups: np.ndarray | None = None,
) -> Rows:
    """Split 60/15/25. Or keep a given test set, and take the validation rows from the rest.

    Rows with the same number in `groups` stay together, apart from those of a given test set.
    """
    groups = np.arange(len(labels)) if groups is None else groups
    if is_train is None or is_train.all():
        ends = np.round(np.cumsum([TRAIN_SHARE, VALIDATION_SHARE]) * len(labels)).astype(int)
        rows = Rows(*_cut(labels, groups, ends, seed))
    else:
        known = np.flatnonzero(is_train)
        test = np.flatnonzero(~is_train)
        ends = np.array([max(1, round(len(known) * validation_share))])
        held, train = _cut(labels[known], groups[known], ends, seed)
        rows = Rows(known[train], known[held], test[stratified_order(labels[test], seed)])
    if len(np.unique(labels[rows.train])) < 2 or not len(rows.validation) or not len(rows.test):
        raise UserError(
            f"{len(labels):,} samples are too few for a training, a validation and a test split. "
            "Use more, with several samples of at least two classes. Rows that repeat count as one."
        )
    return rows


def _cut(labels: np.ndarray, groups: np.ndarray, ends: np.ndarray, seed: int) -> list[np.ndarray]:
    """Shuffle the groups, and cut them where the count of their rows is nearest to the `ends`."""
    rare_first = np.argsort(np.bincount(labels)[labels], kind="stable")
    _, first, sizes = np.unique(groups[rare_first], return_index=True, return_counts=True)
    shuffled = stratified_order(labels[rare_first[first]], seed)  # a group has its rarest class
    parts = np.empty(len(sizes), dtype=int)
    parts[shuffled] = np.searchsorted(ends, np.cumsum(sizes[shuffled]) - sizes[shuffled] / 2)
    order = stratified_order(labels, seed)
    part_of = parts[np.unique(groups, return_inverse=True)[1]][order]
    return [order[part_of == part] for part in range(len(ends) + 1)]


def gather(
    shares: Sequence[Features], labels: np.ndarray, rows: Rows
) -> tuple[Split, Split, Split]:
    """The training, validation and test split of each client's share."""

    def split(chosen: np.ndarray) -> Split:
        return Split(tuple(share[chosen] for share in shares), labels[chosen])

    return split(rows.train), split(rows.validation), split(rows.test)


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
    groups = np.arange(rows.shape[0])
    notes = []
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
            crowded = sizes > 1
            tied = np.zeros_like(tied)
            joined = groups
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

    has_key = key >= 0
    count = groups.max() + 1
    links = (np.ones(has_key.sum()), (groups[has_key], count + key[has_key]))
    graph = sparse.coo_matrix(links, shape=(count + key.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1][groups]
