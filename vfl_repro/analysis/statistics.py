"""Intervals and curves: pure functions over arrays."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.stats, which takes a second, on first use
from numpy.typing import ArrayLike

# The range of a quantity, by its name or a word of it.
RANGES = {
    **dict.fromkeys(("asr", "accuracy", "auc", "share", "success", "tpr", "recall"), (0.0, 1.0)),
    **dict.fromkeys(("regret", "queries", "competitive", "epsilon", "seconds"), (0.0, math.inf)),
    "final_mean": (0.0, 1.0),
    "r2": (-math.inf, 1.0),
}


class Interval(NamedTuple):
    """An estimate with its 95% interval; each field is a scalar or an array of one shape."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Estimate(NamedTuple):
    """One number with its interval."""

    value: float
    low: float
    high: float


def student(values: ArrayLike) -> Interval:
    """The mean over axis 0 (replicates) with Student's interval, which is NaN for one replicate.

    NaN entries, such as a round with nothing to attack, are left out of their column.
    """
    array = np.ma.masked_invalid(np.asarray(values, dtype=float))
    count = array.count(0)
    mean = np.ma.filled(array.mean(0), np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        squares = np.ma.filled(((array - mean) ** 2).sum(0), np.nan)
        error = np.sqrt(squares / count / (count - 1))
    half = scipy.stats.t.ppf(0.975, count - 1) * error
    return Interval(mean, mean - half, mean + half)


def in_range(ends: ArrayLike, name: str, values: ArrayLike) -> np.ndarray:
    """The ends of intervals, cut to what the quantity of this name can be.

    Nothing is cut from a gain, or from a quantity whose `values` belie its name.
    """
    words = [name, *name.split("_")]
    seen = np.asarray(values, dtype=float)
    low, high = next((RANGES[word] for word in words if word in RANGES), (-math.inf, math.inf))
    if "gain" in words or (seen < low).any() or (seen > high).any():
        return np.asarray(ends, dtype=float)
    return np.clip(np.asarray(ends, dtype=float), low, high)


def wilson(successes: ArrayLike, trials: ArrayLike) -> Interval:
    """A share with Wilson's interval; NaN where there was no trial."""
    return Interval(*np.vectorize(_wilson, otypes="ddd")(successes, trials))


@cache  # thousands of arms have few distinct counts
def _wilson(successes: int, trials: int) -> tuple[float, ...]:
    if not trials:
        return np.nan, np.nan, np.nan
    # The interval does not depend on p, and this one spares SciPy the search for a p-value.
    test = scipy.stats.binomtest(int(successes), int(trials), p=successes / trials)
    return test.statistic, *test.proportion_ci(method="wilson")


def exact_share(successes: float, trials: int, miss: float = 0.05) -> Estimate:
    """Clopper and Pearson's interval, which misses the truth with a chance of at most `miss`."""
    if not trials:
        return Estimate(np.nan, 0.0, 1.0)
    failures = trials - successes
    beta = scipy.special.betaincinv
    low = beta(successes, failures + 1, miss / 2) if successes else 0
    high = beta(successes + 1, failures, 1 - miss / 2) if failures else 1
    return Estimate(float(successes / trials), float(low), float(high))


def auc_interval(auc: float, positives: int, negatives: int) -> Estimate:
    """Newcombe's 95% score interval (2006), which does not collapse at an AUC of 1."""
    grid = np.linspace(0, 1, 10_001)
    half = (positives + negatives) / 2 - 1
    spread = 1 + half * ((1 - grid) / (2 - grid) + grid / (1 + grid))
    variance = grid * (1 - grid) * spread / (positives * negatives)
    fits = np.append(grid[(grid - auc) ** 2 <= 1.96**2 * variance], auc)
    return Estimate(auc, float(fits.min()), float(fits.max()))


def thinning(length: int, most: int) -> slice:
    """At most `most` evenly spaced positions, of which the last is the end."""
    stride = math.ceil(length / most)
    return slice((length - 1) % stride, None, stride)


def block_means(x: ArrayLike, y: ArrayLike, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The last x and the mean y of each run of `size` points, leaving NaN out."""
    xs = np.asarray(x)
    ys = np.asarray(y, dtype=float)
    starts = np.arange(0, len(ys), size)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.nan_to_num(ys), starts) / np.add.reduceat(~np.isnan(ys), starts)
    return xs[np.minimum(starts + size, len(xs)) - 1], means
