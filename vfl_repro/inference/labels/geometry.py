"""Directions and clusters in a cloud of rows, found without any label."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.extmath import randomized_svd

from vfl_repro.inference.labels.view import Guess

FITTED_ROWS = 5000  # rows are in a random order, so the first are a fair sample
RESTARTS, ITERATIONS = 8, 25
# Above this share, the frequencies do not tell which side of a direction the rarer class is on.
NEARLY_EVEN = 0.4


def unit(rows: np.ndarray) -> np.ndarray:
    # Scaled first, since the squares of a well-fitted sample's gradient underflow.
    tiny = np.finfo(rows.dtype).tiny
    scaled = rows / np.maximum(np.abs(rows).max(-1, keepdims=True), tiny)
    return scaled / np.maximum(np.linalg.norm(scaled, axis=-1, keepdims=True), tiny)


def components(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The rows along their top singular directions, each with a mean square of 1."""
    left, values, _ = randomized_svd(rows, min(count, *rows.shape), n_iter=7, random_state=seed)
    return left * (values > 1e-5 * values[0]) * np.sqrt(len(left))


def ranked(score: np.ndarray, frequencies: np.ndarray, named: bool = True) -> Guess:
    """For two classes: the highest scores are the rarer class, as many as its share."""
    rare = int(frequencies.argmin())
    scores = np.zeros((len(score), 2))
    scores[:, 1 - rare] = np.quantile(score, 1 - frequencies[rare])
    scores[:, rare] = score
    return Guess(scores, named)


def sided(projection: np.ndarray, frequencies: np.ndarray) -> Guess:
    """For two classes along a direction of unknown sign: the rarer one is the longer tail."""
    skew = np.mean((projection - projection.mean()) ** 3)
    return ranked(np.copysign(1, skew) * projection, frequencies, frequencies.min() < NEARLY_EVEN)


def clustered(rows: np.ndarray, count: int, seed: int) -> Guess:
    """By k-means."""
    means = KMeans(count, n_init=RESTARTS, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # equal rows
        means.fit(rows[:FITTED_ROWS])
    return Guess(-(means.transform(rows) ** 2), named=False)


def clustered_by_axis(directions: np.ndarray, count: int, seed: int) -> Guess:
    """Like k-means on unit rows, where a row and its opposite are the same."""
    some, generator = directions[:FITTED_ROWS], np.random.default_rng(seed)
    found = []
    for _ in range(RESTARTS):
        axes = some[generator.integers(len(some), size=1)]
        while len(axes) < count:
            far = (1 - np.abs(some @ axes.T).max(1).astype(float) ** 2).clip(1e-12) ** 2
            axes = np.vstack([axes, some[generator.choice(len(some), p=far / far.sum())]])
        for _ in range(ITERATIONS):
            cosines = some @ axes.T
            nearest = np.abs(cosines).argmax(1)[:, None] == np.arange(count)
            axes = unit((cosines * nearest).T @ some)
        found.append(axes)
    best = max(found, key=lambda axes: np.abs(some @ axes.T).max(1).sum())
    return Guess(np.abs(directions @ best.T), named=False)
