"""Scaling fitted on the training rows alone."""

import numpy as np
from scipy import sparse

LARGEST_SCORE = 1e6  # an outlier among the test rows must not overflow a model


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and spread, without its NaNs."""
    known = values.astype(np.float64)
    counts = np.maximum((~np.isnan(known)).sum(axis=0), 1)
    mean = np.nansum(known, axis=0) / counts
    spread = np.sqrt(np.nansum((known - mean) ** 2, axis=0) / counts)
    spread[spread <= 1e-12 * np.abs(mean)] = 1  # a constant column, up to rounding
    return mean, spread


def standardise(values: np.ndarray, train: np.ndarray, scale: bool = True) -> np.ndarray:
    """Give each column of (samples, features) mean 0 and variance 1. NaN becomes the mean.

    Without `scale`, only the NaNs change.
    """
    mean, spread = moments(values[train])
    if not scale:
        return np.where(np.isnan(values), mean, values).astype(np.float32)
    scores = np.nan_to_num((values - mean) / spread, copy=False)
    scores[:, np.isnan(values[train]).all(axis=0)] = 0
    return scores.clip(-LARGEST_SCORE, LARGEST_SCORE, out=scores).astype(np.float32)


def scale_sparse(values: sparse.csr_matrix, train: np.ndarray) -> sparse.csr_matrix:
    """Divide each column by its largest magnitude, which keeps the zeros."""
    known = values[train]
    largest = np.zeros(values.shape[1], dtype=np.float64)
    np.maximum.at(largest, known.indices, np.abs(known.data))
    largest[largest == 0] = 1
    scores = (values.data / largest[values.indices]).clip(-LARGEST_SCORE, LARGEST_SCORE)
    content = (scores.astype(np.float32), values.indices, values.indptr)
    return sparse.csr_matrix(content, shape=values.shape)
