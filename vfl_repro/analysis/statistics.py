"""Intervals and curves: pure functions over arrays."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000
Z_95 = 1.959964


class Interval(NamedTuple):
    """An estimate with its 95% interval; each field is a scalar or an array of one shape."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def bootstrap(values: ArrayLike) -> Interval:
    """The mean over axis 0 (seeds) with its percentile interval, which is NaN for one seed.

    NaN entries, such as a round with nothing to attack, are left out of their column's mean.
    """
    array = np.asarray(values, dtype=float)
    seeds = len(array)
    present, filled = ~np.isnan(array), np.nan_to_num(array)
    counts = np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES)
    with np.errstate(invalid="ignore"):
        mean = filled.sum(0) / present.sum(0)
        resampled = (counts @ filled) / (counts @ present)
    if seeds < 2:
        return Interval(mean, mean * np.nan, mean * np.nan)
    low, high = np.quantile(np.where(np.isnan(resampled), mean, resampled), [0.025, 0.975], axis=0)
    return Interval(mean, low, high)


def wilson(successes: ArrayLike, trials: ArrayLike) -> Interval:
    """A share with Wilson's interval; NaN where there was no trial."""
    wins, count = np.asarray(successes, dtype=float), np.asarray(trials, dtype=float)
    with np.errstate(invalid="ignore", divide="ignore"):
        share = wins / count
        centre = (wins + Z_95**2 / 2) / (count + Z_95**2)
        half = Z_95 * np.sqrt(wins * (1 - share) + Z_95**2 / 4) / (count + Z_95**2)
    return Interval(share, np.clip(centre - half, 0, share), np.clip(centre + half, share, 1))


def thinning(length: int, most: int) -> slice:
    """At most `most` evenly spaced positions, of which the last is the end."""
    stride = -(-length // most)
    return slice((length - 1) % stride, None, stride)


def block_means(x: ArrayLike, y: ArrayLike, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The last x and the mean y of each run of `size` points, leaving NaN out."""
    xs, ys = np.asarray(x), np.asarray(y, dtype=float)
    starts = np.arange(0, len(ys), size)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.nan_to_num(ys), starts) / np.add.reduceat(~np.isnan(ys), starts)
    return xs[np.minimum(starts + size, len(xs)) - 1], means
