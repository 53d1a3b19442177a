"""The plain form of an ensemble of trees, whichever library made it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vfl_repro.errors import UserError

LEAF = -1
NUMERIC = -1
BLOCK_PATHS = 2**18  # rows times trees that are walked at once
BY_NODE = ("column", "threshold", "left", "right", "missing_left", "category_set", "value")
ARRAYS = (*BY_NODE, "roots", "sets", "base")


@dataclass(frozen=True, kw_only=True, eq=False)
class Ensemble:
    """The nodes of all trees in flat arrays. A row's scores are `base` plus its leaves' values.

    Rows are float32. At a split, a missing value (NaN) goes left if `missing_left`, a number if it
    is at most `threshold`, and a category if its code is in the split's set. A code is the whole
    part of a value. The class with the highest score is predicted, and the first of equal ones.

    Args:
        roots: Each tree's first node. A tree's nodes lie together, and children after parents.
        column: The column that each node splits on, or `LEAF`.
        threshold: The largest float32 that goes left.
        left, right: The children. A leaf is its own.
        missing_left: Whether a missing value goes left.
        category_set: A categorical split's row of `sets`, or `NUMERIC`.
        sets: (categorical splits, codes), True where a code goes left. Any other value goes right.
        value: (nodes, classes), which is 0 but at leaves. A forest's is already divided by its
            number of trees. With two classes and one logit, the first class scores 0.
        base: Each class's score before any tree.
        width: The number of columns.
        outputs: What the scores are: "logits" or "probabilities".
        precision: The relative rounding error of one addition in the library that runs it.
        has_probabilities: Whether its scores stand for any, which a hinge loss's do not.
    """

    roots: np.ndarray
    column: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    right: np.ndarray
    missing_left: np.ndarray
    category_set: np.ndarray
    sets: np.ndarray
    value: np.ndarray
    base: np.ndarray
    width: int
    outputs: str = "logits"
    precision: float = 2.0**-53
    has_probabilities: bool = True

    @property
    def classes(self) -> int:
        return len(self.base)

    @cached_property
    def tree(self) -> np.ndarray:
        """The tree of each node."""
        return np.searchsorted(self.roots, np.arange(len(self.column)), side="right") - 1

    @cached_property
    def levels(self) -> list[np.ndarray]:
        """The splits at each depth, from the roots down."""
        levels = []
        nodes = self.roots
        while len(splits := nodes[self.column[nodes] != LEAF]):
            levels.append(splits)
            nodes = np.concatenate([self.left[splits], self.right[splits]])
        return levels

    @cached_property
    def categorical(self) -> np.ndarray:
        """For each column, whether a split reads it as a category."""
        return np.isin(np.arange(self.width), self.column[self.category_set != NUMERIC])

    @cached_property
    def slack(self) -> float:
        """The most by which the library's rounding can move the difference of two scores."""
        largest = np.maximum.reduceat(np.abs(self.value), self.roots).sum(0) + np.abs(self.base)
        # A few more steps turn the scores into probabilities, which can round to a tie.
        return float(2 * self.precision * (len(self.roots) + 4) * max(largest.max(), 1))

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ARRAYS}

    def with_columns(self, places: np.ndarray) -> "Ensemble":
        """The same trees, for rows that have each column at its place in `places`."""
        return replace(self, column=np.where(self.column == LEAF, LEAF, places[self.column]))

    def clipped(self, low: np.ndarray, high: np.ndarray) -> "Ensemble":
        """The same trees behind a clip of each column, which takes a missing value as `low`."""
        if self.categorical.any():
            raise UserError("Trees on categories cannot take a clip. Leave threat.clip out.")
        can_go_left = low[self.column] <= self.threshold
        threshold = np.where(high[self.column] <= self.threshold, np.inf, self.threshold)
        threshold = np.where(can_go_left, threshold, -np.inf)
        return replace(self, threshold=threshold, missing_left=can_go_left)

    def require_whole(self) -> None:
        """Refuse arrays from a file that are no trees."""
        nodes = np.arange(len(self.column))
        splits = self.column != LEAF
        is_whole = all(len(getattr(self, name)) == len(nodes) for name in BY_NODE) and (
            np.array_equal(np.sort([*self.roots, *self.left[splits], *self.right[splits]]), nodes)
            and (np.minimum(self.left, self.right) > nodes)[splits].all()
            and ((self.left == nodes) & (self.right == nodes))[~splits].all()
            and LEAF <= self.column.min() <= self.column.max() < self.width
            and self.category_set.max() < len(self.sets)
            and np.isfinite(self.value + self.base).all()
            and not np.isnan(self.threshold).any()
        )
        if not is_whole:
            raise UserError("The model is damaged: its nodes do not form trees. Save it again.")

    def goes_left(self, nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Whether each value goes left at its node. The two arrays are broadcast."""
        nodes, values = np.broadcast_arrays(nodes, np.asarray(values, np.float32))
        left = np.array(values <= self.threshold[nodes])
        if len(self.sets):
            chosen = self.category_set[nodes] != NUMERIC
            codes = values[chosen]
            known = (codes >= 0) & (codes < self.sets.shape[1])
            places = np.where(known, codes, 0).astype(np.int64)
            left[chosen] = known & self.sets[self.category_set[nodes[chosen]], places]
        return np.where(np.isnan(values), self.missing_left[nodes], left)

    def leaves(self, rows: np.ndarray) -> np.ndarray:
        """The node at which each of (rows, width) ends in each tree: (rows, trees)."""
        nodes = np.tile(self.roots, (len(rows), 1))
        for _ in self.levels:
            values = np.take_along_axis(rows, self.column[nodes], axis=1)
            nodes = np.where(self.goes_left(nodes, values), self.left[nodes], self.right[nodes])
        return nodes

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """(rows, classes), in float64."""
        scores = np.tile(self.base, (len(rows), 1))
        step = max(1, BLOCK_PATHS // len(self.roots))
        for start in range(0, len(rows), step):
            leaves = self.leaves(rows[start : start + step])
            scores[start : start + step] += self.value.take(leaves.T, axis=0).sum(0)
        return scores

    def predict(self, rows: np.ndarray) -> np.ndarray:
        return self.scores(rows).argmax(1)
