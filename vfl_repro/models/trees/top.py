"""An ensemble as a federation's top."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vfl_repro.errors import UserError
from vfl_repro.federation.decision import HIGHEST, Decision
from vfl_repro.models.trees.columns import Layout
from vfl_repro.models.trees.ensemble import Ensemble

TIE = 1e-13  # a forest's equal votes differ by no more once they are divided and added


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
        decision: How its scores become a class.
    """

    ensemble: Ensemble
    library: Callable[[np.ndarray], np.ndarray] | None = None
    holds_columns: bool = False
    takes_missing: bool = True
    doubt: str | None = None
    layout: Layout | None = None
    decision: Decision = HIGHEST

    def at(self, decision: Decision) -> "TreeTop":
        """The same trees, deciding in this way."""
        if decision.threshold is None:
            decision = HIGHEST
        elif self.ensemble.classes > 2:
            raise UserError(
                f"A threshold for trees takes two classes, and these have {self.ensemble.classes}. "
                "Leave it out, or train the trees on the positive class against the rest."
            )
        elif not self.ensemble.has_probabilities:
            raise UserError(
                "These trees were trained on the hinge loss, so they have no probabilities. Leave "
                "threshold out."
            )
        return self if decision == self.decision else replace(self, decision=decision)

    @property
    def border(self) -> float:
        """The lead of the positive's score at which it is decided."""
        if self.decision.threshold is None or self.ensemble.outputs == "logits":
            return self.decision.log_odds
        return 2 * self.decision.threshold - 1

    def classes(self, scores: np.ndarray) -> np.ndarray:
        """The decisions for (rows, classes) scores."""
        return self.decision.of_array(scores, self.ensemble.outputs)

    def _without_rounding(self, scores: np.ndarray) -> np.ndarray:
        """Votes that make up the threshold reach it, as in a library that adds them first."""
        threshold = self.decision.threshold
        if threshold is None or self.ensemble.outputs == "logits":
            return scores
        return np.where(np.abs(scores - threshold) <= TIE, threshold, scores)

    def __call__(self, joined: np.ndarray) -> np.ndarray:
        """The (rows, classes) scores. Where rounding settles the class, they are the library's."""
        rows = np.asarray(joined, np.float32)
        scores = self.ensemble.scores(rows)
        if self.library is None:
            return self._without_rounding(scores)
        second, best = np.sort(scores)[:, -2:].T
        is_close = np.abs(best - second - abs(self.border)) <= self.ensemble.slack
        if is_close.any():
            scores[is_close] = self.library(rows[is_close])
        return scores

    def replay(self, joined: np.ndarray) -> np.ndarray:
        """The (rows, classes) scores of the model as it is deployed."""
        return (self.library or self)(np.asarray(joined, np.float32))


def trees_of(top: Any) -> TreeTop | None:
    """The trees that a frozen model's top is, if it is any."""
    return top if isinstance(top, TreeTop) else None
