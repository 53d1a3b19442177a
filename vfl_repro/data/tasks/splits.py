"""Seeded, stratified choices of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vfl_repro.data.types import Features, Split
from vfl_repro.errors import UserError

TRAIN_SHARE, VALIDATION_SHARE = 0.60, 0.15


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
        known, test = np.flatnonzero(is_train), np.flatnonzero(~is_train)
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
