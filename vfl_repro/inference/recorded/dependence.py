"""A control: messages that are filed under the wrong rows have nothing to do with those rows."""

import numpy as np
from scipy.stats import rankdata

from vfl_repro.data.shares import standardise
from vfl_repro.inference.labels.grouping import principal_components
from vfl_repro.support.randomness import numpy_stream

MOST_ROWS = 20_000
DIRECTIONS = 64
SHUFFLES = 30
CLEARLY = 5  # standard deviations above what shuffled rows give


def depends_on(messages: np.ndarray, rows: np.ndarray) -> bool:
    """Whether both halves of a training's `messages` clearly depend on `rows`.

    Args:
        messages: (epochs, rows, width).
        rows: What is known of each row, (rows, ...).
    """
    known = _ranked_directions(rows[:MOST_ROWS])
    halves = np.array_split(messages[:, :MOST_ROWS], min(2, len(messages)))
    return all(_beats_shuffles(known, _ranked_directions(half.mean(0))) for half in halves)


def _ranked_directions(values: np.ndarray) -> np.ndarray:
    """Ranks, so that no outlier decides."""
    flat = np.nan_to_num(values.reshape(len(values), -1), posinf=0.0, neginf=0.0)
    scaled = standardise(flat, np.arange(len(flat)))
    if not scaled.any():
        return np.zeros((len(flat), 1))
    points = principal_components(scaled, DIRECTIONS, seed=0)
    spreads = points.std(0)
    ranks = rankdata(points[:, spreads > 1e-4 * spreads.max()], axis=0)
    return ranks / len(ranks) - (ranks / len(ranks)).mean(0)


def _beats_shuffles(first: np.ndarray, second: np.ndarray) -> bool:
    def agreement(other: np.ndarray) -> float:
        return float(np.square(first.T @ other).sum())

    generator = numpy_stream(0, "shuffled messages")
    shuffled = [agreement(generator.permutation(second)) for _ in range(SHUFFLES)]
    return bool(agreement(second) > np.mean(shuffled) + CLEARLY * np.std(shuffled))
