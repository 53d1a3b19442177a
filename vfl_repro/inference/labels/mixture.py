"""Projection pursuit: find the directions in which points fall into groups of known sizes.

The points are taken for a mixture of Gaussians with one covariance, which expectation-maximisation
fits. The fit does not depend on how much the points vary in a direction, so it finds groups where
k-means and the top singular direction see only the largest noise.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from vfl_repro.inference.labels.grouping import clustered, unit
from vfl_repro.inference.labels.view import ClientView, Guess
from vfl_repro.support.progress import check_time

WIDEST = 64  # directions that whitening keeps
ROWS_PER_DIRECTION = 10  # with fewer, any labelling can be fitted
FAINT = 1e-4  # a direction with less of the mean variance is not scaled up in full
STARTING_DIRECTIONS = 3
MANY_CLASSES = 30  # above this there is one start
TRIAL_STEPS = 8  # for each start. The best one goes on
MOST_STEPS = 40
SETTLED = 2e-5  # a change of the log-likelihood for each row
LEAST_PRIOR = 0.1  # of a class's frequency


def whitened(rows: np.ndarray, seed: int) -> np.ndarray:
    """The centred rows along their main directions, the largest first, with variances up to 1."""
    check_time()
    rows = rows - rows.mean(0)
    if rows.shape[1] > WIDEST:
        left, sizes, _ = randomized_svd(rows, WIDEST, n_iter=2, random_state=seed)
        rows = left * sizes
    covariance = (rows.T @ rows).astype(float) / len(rows)
    variances, directions = np.linalg.eigh(covariance)
    variances = variances.clip(0)
    scales = np.sqrt(variances + FAINT * variances.mean() + 1e-60)
    return rows @ (directions / scales)[:, ::-1].astype(rows.dtype)


def orthonormal(rows: np.ndarray) -> np.ndarray:
    """A basis of the centred columns' span, the largest direction first. Each has a norm of 1."""
    rows = rows - rows.mean(0, dtype=np.float64)
    squares, directions = np.linalg.eigh(rows.T @ rows)
    above_rounding = np.flatnonzero(squares > 1e-6 * squares[-1] + 1e-20)
    kept = above_rounding[::-1][: max(1, len(rows) // ROWS_PER_DIRECTION)]
    return rows @ (directions[:, kept] / np.sqrt(squares[kept]))


def own_knowledge(view: ClientView) -> np.ndarray:
    """An orthonormal basis of what the client knows of the training rows by itself."""
    parts = [view.embeddings[: view.training_rows]]
    if view.features.shape[1] <= WIDEST:  # for wider ones the embeddings stand in
        features = view.features[: view.training_rows]
        parts.append(features.toarray() if sparse.issparse(features) else features)
    finite = [np.nan_to_num(part, posinf=0, neginf=0).astype(float) for part in parts]
    return orthonormal(np.hstack([whitened(part, view.seed) for part in finite])).astype(np.float32)


def explained(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The least-squares fit of (rows, columns) `values`, by a constant and the centred `basis`."""
    return values.mean(0, dtype=float).astype(values.dtype) + basis @ (basis.T @ values)


class Fit(NamedTuple):
    """`chances` is (rows, classes). `likelihood` is the logarithm's mean, but for a constant."""

    chances: np.ndarray
    likelihood: float

    def guess(self) -> Guess:
        return Guess(np.log(self.chances), named=False)


class GaussianMixture:
    """A point is its class's mean, plus a linear function of the nuisance, plus Gaussian noise.

    Args:
        points: (rows, directions), the most promising direction first.
        frequencies: The classes' shares of the rows.
        nuisance: An orthonormal basis of what moves the points besides their class.
    """

    def __init__(
        self, points: np.ndarray, frequencies: np.ndarray, nuisance: np.ndarray | None = None
    ) -> None:
        rows = len(points)
        self.nuisance = np.zeros((rows, 0), np.float32) if nuisance is None else nuisance
        # A class may have no training row.
        self.frequencies = frequencies.clip(0.1 / rows).astype(np.float32)
        # Whitened, but each direction keeps its place.
        basis, triangle = np.linalg.qr(points - explained(points, self.nuisance))
        varies = np.abs(triangle.diagonal()) > 1e-4 * np.sqrt(rows)
        self.points = (basis[:, varies] * np.sqrt(rows)).astype(np.float32)

    def search(self, seed: int) -> Fit:
        """The likeliest fit from several starts."""
        trials = (self.refined(start, TRIAL_STEPS) for start in self._starts(seed))
        best = max(trials, key=lambda fit: fit.likelihood)
        return self.refined(best.chances, MOST_STEPS)

    def refined(self, chances: np.ndarray, steps: int, hints: np.ndarray | None = None) -> Fit:
        """After so many steps at most. The basis `hints` predicts the classes, as their prior."""
        fit = Fit(chances, -np.inf)
        for _ in range(steps):
            check_time()
            before = fit.likelihood
            fit = self._step(fit.chances, hints)
            if abs(fit.likelihood - before) < SETTLED:
                break
        return fit

    def _step(self, chances: np.ndarray, hints: np.ndarray | None) -> Fit:
        means, covariance = self._estimates(chances)
        weights = np.linalg.solve(covariance, means.T).astype(np.float32)
        means = means.astype(np.float32)
        # Taking the nuisance out of the points also took out what it tells of the classes.
        expected = explained(chances, self.nuisance)
        scores = self.points @ weights + np.linalg.multi_dot([expected, means, weights])
        scores -= np.einsum("cd,dc->c", means, weights) / 2
        prior = self.frequencies[None]
        if hints is not None:
            prior = np.maximum(explained(chances, hints), LEAST_PRIOR * self.frequencies)
            prior /= prior.sum(1, keepdims=True)
        log_prior = np.log(prior)
        chances = self._balanced(scores + log_prior)
        surprise = (chances * (np.log(chances) - log_prior)).sum() / len(chances)
        return Fit(chances, -np.linalg.slogdet(covariance)[1] / 2 - surprise)

    def _estimates(self, chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The classes' means and the noise's covariance, by regression of points on classes."""
        rows, directions = self.points.shape
        shares = chances.mean(0, dtype=float)
        told = self.nuisance.T @ chances
        of_classes = np.diag(shares + 1e-5) - np.outer(shares, shares) - told.T @ told / rows
        joint = chances.T @ self.points / rows
        means = np.linalg.solve(of_classes, joint)
        # The little extra keeps groups that lie exactly apart from dividing by zero.
        return means, 1.001 * np.eye(directions) - joint.T @ means

    def _balanced(self, scores: np.ndarray) -> np.ndarray:
        """The softmax, shifted towards the known frequencies (Sinkhorn's scaling)."""
        by_class = np.ascontiguousarray(scores.T)  # NumPy is slow along a short last axis
        chances = np.exp((by_class - by_class.max(0)).clip(-40))
        for _ in range(3):
            chances /= chances.sum(0)
            chances *= (self.frequencies / chances.mean(1))[:, None]
        return (chances / chances.sum(0)).T

    def _starts(self, seed: int) -> Iterator[np.ndarray]:
        """One-hot labellings: cuts across the first directions, or clusters in them."""
        rows, directions = self.points.shape
        classes = len(self.frequencies)
        one_hot = np.eye(classes, dtype=np.float32)
        if not directions:
            yield np.tile(self.frequencies, (rows, 1))
        elif classes == 2:
            leading = self.points[:, :STARTING_DIRECTIONS]
            for projection in np.hstack([leading, -leading]).T:
                is_second = projection > np.quantile(projection, self.frequencies[0])
                yield one_hot[is_second.astype(int)]
        else:
            counts = [classes - 1]
            if classes <= MANY_CLASSES and directions >= classes:
                counts.append(2 * classes + 4)
            for count in counts:
                guess = clustered(unit(self.points[:, :count]), classes, seed, restarts=2)
                found = guess.scores.argmax(1)
                # The largest cluster starts as the commonest class, and so on.
                by_size = np.bincount(found, minlength=classes).argsort()
                yield one_hot[self.frequencies.argsort()[by_size.argsort()[found]]]
