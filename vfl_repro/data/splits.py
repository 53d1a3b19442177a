"""Seeded, stratified splits that keep together the rows that belong together.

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
# Up to so many different rows, with so many copies each, repeat by chance, as yes/no columns do.
FEW_DIFFERENT = 100
MANY_COPIES = 10
LARGEST_SHARE = 0.2  # of the rows: a larger group would unbalance the splits
NO_ID = -1
TRAIN, VALIDATION, TEST = range(3)


class SplitRows(NamedTuple):
    """The row numbers of each split."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


class Groups(NamedTuple):
    """Which rows belong together.

    Args:
        numbers: A number for each row, the same for rows that must lie in one split. None if there
            are no such rows.
        notes: What was found.
        keys: Each ID, and the copies, as a number for each row. These also have the groups that are
            too large for one split.
    """

    numbers: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    keys: tuple[np.ndarray, ...] = ()

    @property
    def largest(self) -> int:
        """The most rows that belong together. Validation and test rows send messages too."""
        keys = self.keys if self.numbers is None else (self.numbers, *self.keys)
        return max((int(_group_sizes(key).max()) for key in keys), default=1)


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
) -> SplitRows:
    """Split 60/15/25. Or keep a given test set, and take the validation rows from the rest.

    Rows with the same number in `groups` stay together, apart from those of a given test set. Then
    each class has training and test rows, if it has groups enough.
    """
    is_grouped = groups is not None
    groups = np.arange(len(labels)) if groups is None else groups
    if is_train is None or is_train.all():
        ends = np.round(np.cumsum([TRAIN_SHARE, VALIDATION_SHARE]) * len(labels)).astype(int)
        parts = _cut(labels, groups, ends, seed)
        if is_grouped:
            _spread_classes(parts, labels, groups)
        order = stratified_order(labels, seed)
        rows = SplitRows(*(order[parts[order] == part] for part in (TRAIN, VALIDATION, TEST)))
    else:
        known = np.flatnonzero(is_train)
        test = np.flatnonzero(~is_train)
        ends = np.array([max(1, round(len(known) * validation_share))])
        is_held = _cut(labels[known], groups[known], ends, seed) == 0
        order = stratified_order(labels[known], seed)
        rows = SplitRows(
            train=known[order[~is_held[order]]],
            validation=known[order[is_held[order]]],
            test=test[stratified_order(labels[test], seed)],
        )
    if len(np.unique(labels[rows.train])) < 2 or not len(rows.validation) or not len(rows.test):
        raise UserError(
            f"{len(labels):,} samples are too few for a training, a validation and a test split. "
            "Use more, with several samples of at least two classes. Rows that repeat count as one."
        )
    return rows


def groups_of_shares(shares: Sequence[Features], people: np.ndarray | None = None) -> Groups:
    """The rows that belong together, from plain arrays.

    Args:
        shares: Each client's features, dense or sparse, with a row for each sample.
        people: For each row a number from 0 for whom it is about, or `NO_ID`.
    """
    contents = number_shares(shares)[:, None]
    if people is None:
        return find_groups(contents)
    return find_groups(contents, {"groups": people}, declared="groups")


def number_shares(shares: Sequence[Features]) -> np.ndarray:
    """A number for each row, which the rows that are identical in every client's share have."""
    return number_rows(np.column_stack([number_rows(_canonical(share)) for share in shares]))


def rows_of(split: Split, rows: np.ndarray | slice) -> Split:
    return Split(tuple(share[rows] for share in split.features), split.labels[rows])


def stacked(*splits: Split) -> Split:
    """Their rows, one split after the other."""
    shares = [
        sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)
        for parts in zip(*(split.features for split in splits), strict=True)
    ]
    return Split(tuple(shares), np.concatenate([split.labels for split in splits]))


def gather(
    shares: Sequence[Features], labels: np.ndarray, rows: SplitRows
) -> tuple[Split, Split, Split]:
    """The training, validation and test split of each client's share."""

    def split(chosen: np.ndarray) -> Split:
        return Split(tuple(share[chosen] for share in shares), labels[chosen])

    return split(rows.train), split(rows.validation), split(rows.test)


def find_groups(
    rows: Features, ids: Mapping[str, np.ndarray] | None = None, declared: str | None = None
) -> Groups:
    """Join rows that are identical or share an ID.

    Args:
        rows: The features of all clients.
        ids: For each ID's name, a number from 0 for each row, or `NO_ID`.
        declared: The ID that the user named. It holds however large its groups are.
    """
    notes = []
    keys = {name: (f"share a value of {name!r}", key) for name, key in (ids or {}).items()}
    copies = number_rows(rows)
    different = copies.max() + 1
    if different <= min(FEW_DIFFERENT, len(copies) / MANY_COPIES):
        notes.append(
            f"Only {different} of the {len(copies):,} rows differ in their features. The repeats "
            "are taken for chance, and lie on both sides of the split."
        )
    else:
        keys[""] = ("repeat another row's features", copies)
    groups = np.arange(len(copies))
    for name, (what, key) in keys.items():
        largest = np.inf if name == declared else max(2, LARGEST_SHARE * len(groups))
        groups, tied = _tie(groups, key, largest)
        crowded = (_group_sizes(key) > 1) & ~tied
        if tied.any():
            notes.append(f"{tied.sum():,} rows {what}. Each such group lies in one split.")
        if crowded.any():
            notes.append(
                f"{crowded.sum():,} rows {what} in groups too large for one split. They lie on "
                "both sides, which can raise the accuracy."
            )
    numbers = groups if groups.max() + 1 < len(groups) else None
    return Groups(numbers, tuple(notes), tuple(key for _, key in keys.values()))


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


def _canonical(share: Features) -> Features:
    """The share in a form where equal rows have equal bytes."""
    if not sparse.issparse(share):
        return np.asarray(share) + 0  # which turns -0 into 0
    matrix = sparse.csr_matrix(share, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def _cut(labels: np.ndarray, groups: np.ndarray, ends: np.ndarray, seed: int) -> np.ndarray:
    """Each row's part, when the shuffled groups are cut as near as can be to the `ends`."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    shuffled = stratified_order(_rarest_classes(labels, group_of), seed)
    middles = np.cumsum(sizes[shuffled]) - sizes[shuffled] / 2
    parts = np.empty(len(sizes), dtype=int)
    parts[shuffled] = np.searchsorted(ends, middles)
    return parts[group_of]


def _spread_classes(parts: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> None:
    """Move groups until every class has training rows, and then test rows, where it can."""
    for target in (TRAIN, TEST):
        for label in np.setdiff1d(labels, labels[parts == target]):
            if not (labels[parts == target] == label).any():  # an earlier move may have brought it
                _move_a_group(parts, labels, groups, label=label, target=target)


def _move_a_group(
    parts: np.ndarray, labels: np.ndarray, groups: np.ndarray, *, label: int, target: int
) -> None:
    """Move the smallest group with this class that takes no other class out of training."""
    candidates = np.unique(groups[labels == label])
    sizes = np.bincount(groups)
    trained = np.unique(labels[parts == TRAIN])
    for group in candidates[np.argsort(sizes[candidates], kind="stable")]:
        moved = np.where(groups == group, target, parts)
        if not np.isin(trained, labels[moved == TRAIN]).all():
            continue
        for emptied in np.setdiff1d(parts, moved):
            moved = _refill(moved, labels, groups, emptied)
        if len(np.unique(moved)) >= len(np.unique(parts)):
            parts[:] = moved
            return


def _refill(parts: np.ndarray, labels: np.ndarray, groups: np.ndarray, empty: int) -> np.ndarray:
    """The parts, with a group in the `empty` one that its own part can spare."""
    for group in np.unique(groups):
        inside = groups == group
        staying = (parts == parts[inside][0]) & ~inside
        if np.isin(labels[inside], labels[staying]).all():
            return np.where(inside, empty, parts)
    return parts


def _rarest_classes(labels: np.ndarray, group_of: np.ndarray) -> np.ndarray:
    """For each group, the rarest class that it has a row of."""
    rare_first = np.argsort(np.bincount(labels)[labels], kind="stable")
    _, first = np.unique(group_of[rare_first], return_index=True)
    return labels[rare_first[first]]


def _group_sizes(key: np.ndarray) -> np.ndarray:
    """For each row, how many rows share its key."""
    return np.where(key == NO_ID, 1, np.bincount(key + 1)[key + 1])


def _tie(groups: np.ndarray, key: np.ndarray, largest: float) -> tuple[np.ndarray, np.ndarray]:
    """The groups, joined by a key without growing past `largest`, and which rows it ties."""
    sizes = _group_sizes(key)
    tied = (sizes > 1) & (sizes <= largest)  # a larger one is a placeholder, such as the ID 0
    if not tied.any():
        return groups, tied
    joined = _join(groups, np.where(tied, key, NO_ID))
    if np.bincount(joined).max() > max(largest, np.bincount(groups).max()):
        return groups, np.zeros_like(tied)
    return joined, tied


def _join(groups: np.ndarray, key: np.ndarray) -> np.ndarray:
    """The groups, merged wherever their rows share a key."""
    from scipy.sparse.csgraph import connected_components

    has_key = key != NO_ID
    count = groups.max() + 1
    nodes = count + key.max() + 1  # the groups, then the keys
    links = (groups[has_key], count + key[has_key])
    graph = sparse.coo_matrix((np.ones(has_key.sum()), links), shape=(nodes, nodes))
    _, components = connected_components(graph, directed=False)
    return components[groups]
