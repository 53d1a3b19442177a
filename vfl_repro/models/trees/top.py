"""An ensemble as a federation's top."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from vfl_repro.models.trees.columns import Layout
from vfl_repro.models.trees.ensemble import Ensemble


@dataclass(frozen=True, eq=False)
class TreeTop:
    """A function of the joined embeddings, which are the ensemble's columns in order.

    It is no module, since a module is taken to have gradients.

    Args:
        ensemble: The trees in their plain form.
        library: From the same rows to the (rows, classes) scores that the user's own library gives
            them, on the scale of `ensemble.scores`. None if there is no such library.
        holds_columns: Whether the clients hold the columns themselves, and answer the splits on
            them. Otherwise the server runs the trees on what their bottoms send.
        takes_missing: Whether a value may be missing.
        doubt: Why the plain form may not be the model as it is deployed. Nothing is then proved.
        layout: How the parties' tables become its columns, if it reads their cells.
    """

    ensemble: Ensemble
    library: Callable[[np.ndarray], np.ndarray] | None = None
    holds_columns: bool = False
    takes_missing: bool = True
    doubt: str | None = None
    layout: Layout | None = None

    def __call__(self, joined: np.ndarray) -> np.ndarray:
        """The (rows, classes) scores. Where rounding settles the class, they are the library's."""
        rows = np.asarray(joined, np.float32)
        scores = self.ensemble.scores(rows)
        if self.library is not None:
            second, best = np.sort(scores)[:, -2:].T
            if (is_close := best - second <= self.ensemble.slack).any():
                scores[is_close] = self.library(rows[is_close])
        return scores

    def replay(self, joined: np.ndarray) -> np.ndarray:
        """The (rows, classes) scores of the model as it is deployed."""
        return (self.library or self)(np.asarray(joined, np.float32))


def trees_of(top: Any) -> TreeTop | None:
    """The trees that a frozen model's top is, if it is any."""
    return top if isinstance(top, TreeTop) else None
