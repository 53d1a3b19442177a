"""How many cells of the private rows came back, by TabLeak's rule (Vero et al. 2023)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vfl_repro.leakage.inversion import require_finite
from vfl_repro.leakage.rows.population import Population

TOLERANCE, EXACT = 0.319, 0.01  # of a column's standard deviation


@dataclass(frozen=True)
class Cells:
    """A guess at the private rows, paired with them: `order[n]` stands for row n.

    `values` has an array for each column. `right` and `exact` are (rows, columns).
    """

    order: np.ndarray
    values: list[np.ndarray]
    right: np.ndarray
    exact: np.ndarray


class CellScorer:
    """Guesses are always paired by optimal assignment, so that one baseline serves for all."""

    def __init__(self, population: Population, private: Tensor) -> None:
        self.population, self.columns = population, population.columns
        self.true = self._decoded(private)

    def score(self, guess: Tensor) -> Cells:
        require_finite(guess, "Its rows cannot be scored.")
        values = self._decoded(guess)
        hits = np.zeros((len(guess), len(guess)), np.float32)
        for number, column in enumerate(values):
            gaps = self._gaps(number, self.true[number][:, None], column)
            # Among equally right pairings, the one with the most exact cells.
            hits += (gaps <= TOLERANCE) + np.float32(1e-3 / len(values)) * (gaps <= EXACT)
        hits += np.eye(len(guess), dtype=np.float32) / 100  # a tie goes to the guess's own order
        order = linear_sum_assignment(hits, maximize=True)[1]
        values = [column[order] for column in values]
        gaps = np.stack([self._gaps(n, self.true[n], one) for n, one in enumerate(values)], axis=1)
        return Cells(order, values, gaps <= TOLERANCE, gaps <= EXACT)

    def side_by_side(self, cells: Cells) -> pd.DataFrame:
        """Each true row above its recovery, under the columns' names."""
        count = len(cells.order)
        names = pd.Series([column.name for column in self.columns])
        parties = pd.Series([column.party for column in self.columns])
        clashes = names.duplicated(keep=False) | names.isin(["row", "kind"])
        table = {"row": np.arange(count).repeat(2), "kind": ["true", "recovered"] * count}
        for name, *pair in zip(
            names.mask(clashes, parties + ": " + names), self.true, cells.values, strict=True
        ):
            table[name] = np.stack(pair, axis=1).ravel()
        return pd.DataFrame(table)

    def _decoded(self, samples: Tensor) -> list[np.ndarray]:
        features = self.population.features(samples)
        return [column.coding.cells(features[:, column.features]) for column in self.columns]

    def _gaps(self, number: int, true: np.ndarray, guess: np.ndarray) -> np.ndarray:
        column = self.columns[number]
        if column.coding.categories:
            return (true != guess).astype(np.float32)
        # A constant column counts as right, for the baseline too.
        return np.abs(true - guess) / (column.spread or np.inf)
