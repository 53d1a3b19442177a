"""An ensemble as it was read from a library, and the checks that both predict alike."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.errors import UserError
from vfl_repro.federation.own.findings import spread_out, users_code
from vfl_repro.models.trees.columns import TOO_FINE, Column
from vfl_repro.models.trees.convert import Converted, floor32
from vfl_repro.models.trees.ensemble import LEAF, NUMERIC, Ensemble
from vfl_repro.models.trees.top import TreeTop

Scores = Callable[[np.ndarray], np.ndarray]
PROBES = 1024
PROBED_SHARE = 0.3  # of a probe's values, which are moved to a split or left out
MISSING_SHARE = 0.2  # of those
FAILED = "Your model fails on these rows: {}."


@dataclass(frozen=True, kw_only=True, eq=False)
class Reading:
    """An ensemble with its columns in the model's own order.

    Args:
        ensemble: Its plain form.
        columns: How a table's cells become the values of each column.
        library: The name of the library that `scores` asks.
        scores: From rows of such values to that library's own scores, as `ensemble.scores`.
        answers: From a frame of cells to the class numbers that the user's own object gives.
        classes: What the model calls its classes, if it knows.
        category_lists: LightGBM's lists of categories, which do not say whose they are.
        takes_missing: Whether the library accepts NaN.
        absent_is_missing: Whether it takes a sparse matrix's absent entries as missing.
        notes: What a record should say of the reading.
    """

    ensemble: Ensemble
    columns: Sequence[Column]
    library: str = ""
    scores: Scores | None = None
    answers: Callable[[pd.DataFrame], np.ndarray] | None = None
    classes: Any = None
    category_lists: Sequence[Sequence[Any]] = ()
    takes_missing: bool = True
    absent_is_missing: bool = False
    notes: Sequence[str] = ()

    def top(self, rows: np.ndarray, order: np.ndarray, holds_columns: bool) -> TreeTop:
        """The trees as a top, if they score the user's `rows` as their library does.

        `order` has the model's column for each of the rows'. Where the two differ only on made-up
        rows at the splits, the top has a doubt.
        """
        places = np.argsort(order)
        scores = self.scores
        top = TreeTop(
            self.ensemble.with_columns(places),
            library=scores and (lambda joined: scores(joined[:, places])),
            holds_columns=holds_columns,
            takes_missing=self.takes_missing,
        )
        if scores is None:
            return top
        if count := _differing(top, rows):
            raise UserError(
                f"The trees as they were read score {count:,} of your {len(rows):,} rows otherwise "
                f"than {self.library} does, so no result on them would hold for your model."
            )
        return replace(top, doubt=self._doubt(top, rows))

    def _doubt(self, top: TreeTop, rows: np.ndarray) -> str | None:
        for place, column in enumerate(self.columns):
            if len(set(floor32(np.array(column.edges)))) < len(column.edges):
                return TOO_FINE.format(column.name or place + 1)
        if count := _differing(top, probes(top, rows)):
            return (
                f"On {count:,} of {PROBES:,} rows with values at their splits, the trees as they "
                f"were read score otherwise than {self.library} does."
            )
        return None

    def check_answers(self, frame: pd.DataFrame, top: TreeTop, rows: np.ndarray) -> None:
        """`frame` has the user's own cells in the model's order, and `rows` what became of them."""
        if self.answers is None:
            return
        with users_code(FAILED.format), _without_names():
            theirs = self.answers(frame)
        scores = top(rows)
        lead = scores.max(1) - scores[np.arange(len(rows)), theirs]
        if count := int(((lead > top.ensemble.slack) | (theirs < 0)).sum()):
            raise UserError(
                f"Your model's `predict` gives {count:,} of your {len(rows):,} rows another class "
                "than its trees do. It must predict the class with the highest score, from "
                "columns with the types and the categories that it was trained on."
            )


def _without_names() -> warnings.catch_warnings:
    """scikit-learn warns where rows have column names and its training had none, or the reverse."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _differing(top: TreeTop, rows: np.ndarray) -> int:
    with users_code(FAILED.format):
        theirs = top.replay(rows)
    is_alike = np.abs(theirs - top.ensemble.scores(rows)) <= top.ensemble.slack
    return int((~is_alike.all(1)).sum())


def probes(top: TreeTop, rows: np.ndarray) -> np.ndarray:
    """Rows with some values on either side of a split, missing, or of another category."""
    ensemble = top.ensemble
    generator = np.random.default_rng(0)
    probed = rows[spread_out(len(rows), PROBES)]
    for column in np.unique(ensemble.column[ensemble.column != LEAF]).tolist():
        if ensemble.categorical[column]:
            values = np.arange(-1, ensemble.sets.shape[1] + 1, dtype=np.float32)
        else:
            below = ensemble.threshold[ensemble.column == column]
            with np.errstate(over="ignore"):
                values = np.nan_to_num(np.append(below, np.nextafter(below, np.inf)))
        draws = generator.random(PROBES) / PROBED_SHARE
        probed[draws < 1, column] = generator.choice(values, (draws < 1).sum())
        if top.takes_missing:
            probed[draws < MISSING_SHARE, column] = np.nan
    return probed


def columns_of(
    converted: Converted, names: Any, categories: Mapping[int, Sequence[Any]], in_float64: bool
) -> list[Column]:
    """`in_float64` says that the library compares values without rounding them."""
    ensemble = converted.ensemble
    edges: dict[int, set[float]] = {}
    if in_float64:
        numeric = (ensemble.column != LEAF) & (ensemble.category_set == NUMERIC)
        numeric &= np.isfinite(converted.edges)
        pairs = zip(ensemble.column[numeric], converted.edges[numeric].tolist(), strict=True)
        for column, edge in pairs:
            edges.setdefault(column, set()).add(edge)
    return [
        Column(
            name=None if names is None else str(names[place]),
            is_category=place in categories or bool(ensemble.categorical[place]),
            categories=tuple(categories.get(place, ())),
            edges=tuple(sorted(edges.get(place, ()))),
        )
        for place in range(ensemble.width)
    ]


def scoring(converted: Converted, raw: Callable[[np.ndarray], Any]) -> Scores:
    """A library's `raw` scores, in the form of the plain ones."""
    ensemble = converted.ensemble

    def scores(rows: np.ndarray) -> np.ndarray:
        with _without_names():
            given = raw(np.where(ensemble.categorical, np.floor(rows), rows))
        found = converted.scale * np.asarray(given, np.float64).reshape(len(rows), -1)
        return np.pad(found, ((0, 0), (ensemble.classes - found.shape[1], 0)))

    return scores
