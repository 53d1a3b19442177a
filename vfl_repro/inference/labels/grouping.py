"""Directions and clusters in a cloud of rows, found without any label."""

import warnings
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.extmath import randomized_svd

from vfl_repro.inference.labels.view import Guess
from vfl_repro.support.progress import check_time

FITTED_ROWS = 5000  # rows are in a random order, so the first are a fair sample
FITTED_PER_CLUSTER = 10
RESTARTS = 8
MOST_CLUSTERS = 400  # over all restarts: among many clusters, one start is about as good as another
MANY_DIRECTIONS = 100
ITERATIONS = 25
# Above this share, the frequencies do not tell which side of a direction the rarer class is on.
NEARLY_EVEN = 0.4


def unit(rows: np.ndarray) -> np.ndarray:
    """Each row with a length of 1, or 0."""
    # Scaled first, since the squares of a well-fitted sample's gradient underflow.
    tiny = np.finfo(rows.dtype).tiny
    scaled = rows / np.maximum(np.abs(rows).max(-1, keepdims=True), tiny)
    return scaled / np.maximum(np.linalg.norm(scaled, axis=-1, keepdims=True), tiny)


def components(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The rows along their top singular directions, each with a mean square of 1."""
    check_time()
    count = min(count, *rows.shape)
    iterations = 7 if count <= MANY_DIRECTIONS else 1
    left, values, _ = randomized_svd(rows, count, n_iter=iterations, random_state=seed)
    above_rounding = values > 1e-5 * values[0]
    return np.where(above_rounding, left, 0) * np.sqrt(len(left))


def principal_components(rows: Any, count: int, seed: int) -> np.ndarray:
    """The rows, centred, along the directions of most variance, with a total variance of 1."""
    check_time()
    if sparse.issparse(rows) and count >= min(rows.shape):
        rows = rows.toarray()
    with np.errstate(invalid="ignore"):  # rows that are all alike
        points = PCA(min(count, *rows.shape), random_state=seed).fit_transform(rows)
    return points / (np.sqrt(points.var(0).sum()) or 1.0)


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
    named = frequencies.min() < NEARLY_EVEN
    return ranked(np.copysign(1, skew) * projection, frequencies, named)


def halved(projection: np.ndarray) -> Guess:
    """Two clusters: the rows on each side of zero."""
    return Guess(np.column_stack([projection, -projection]), named=False)


def clustered(rows: np.ndarray, count: int, seed: int, restarts: int = RESTARTS) -> Guess:
    """`count` clusters, by k-means."""
    check_time()
    fitted = _fitted_rows(rows, count)
    filled = min(count, len(fitted))
    means = KMeans(filled, n_init=_restarts(count, restarts), random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # equal rows
        means.fit(fitted)
    scores = np.full((len(rows), count), -np.inf)
    scores[:, :filled] = -(means.transform(rows) ** 2)
    return Guess(scores, named=False)


def clustered_by_axis(directions: np.ndarray, count: int, seed: int) -> Guess:
    """Like k-means on unit rows, where a row and its opposite are the same."""
    fitted = _fitted_rows(directions, count)
    generator = np.random.default_rng(seed)
    starts = (_axes_far_apart(fitted, count, generator) for _ in range(_restarts(count, RESTARTS)))
    found = (_settled_axes(fitted, start) for start in starts)
    best = max(found, key=lambda axes: np.abs(fitted @ axes.T).max(1).sum())
    return Guess(np.abs(directions @ best.T), named=False)


def _fitted_rows(rows: np.ndarray, clusters: int) -> np.ndarray:
    return rows[: max(FITTED_ROWS, FITTED_PER_CLUSTER * clusters)]


def _restarts(clusters: int, most: int) -> int:
    return min(most, max(1, MOST_CLUSTERS // clusters))


def _axes_far_apart(rows: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """A start as in k-means++: a row is the likelier the further it is from the axes so far."""
    chosen = generator.integers(len(rows), size=1).tolist()
    cosines = np.zeros(len(rows))  # with the nearest axis
    while len(chosen) < count:
        check_time()
        cosines = np.maximum(cosines, np.abs(rows @ rows[chosen[-1]]))
        weights = (1 - cosines**2).clip(1e-12) ** 2
        chosen.append(generator.choice(len(rows), p=weights / weights.sum()))
    return rows[chosen]


def _settled_axes(rows: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Each axis moves to the mean of its nearest rows, turned to its side."""
    numbers = np.arange(len(rows))
    for _ in range(ITERATIONS):
        check_time()
        cosines = rows @ axes.T
        nearest = np.abs(cosines).argmax(1)
        members = sparse.coo_array(
            (cosines[numbers, nearest], (nearest, numbers)), shape=(len(axes), len(rows))
        )
        axes = unit(members @ rows)
    return axes
