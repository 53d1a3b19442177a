"""Which values a client's features can take, read from the data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from vfl_repro.data.types import Features

BLOCK_VALUES = 2**24  # made dense at once
MAX_LEVELS = 2**24  # kept for one input, over all its columns
MAX_CATEGORIES = 1024
REPEATED_SHARE = 0.01  # continuous values repeat by chance, but less often than this


@dataclass(frozen=True)
class Category:
    """Each row of `patterns` is a value that the `columns` can take together."""

    columns: np.ndarray
    patterns: np.ndarray


@dataclass(frozen=True)
class Columns:
    """One input of a bottom, flattened. Columns outside the `categories` are numbers.

    A `discrete` one takes only the values in its row of `levels`, which is sorted.
    """

    low: np.ndarray
    high: np.ndarray
    categories: tuple[Category, ...]
    numbers: np.ndarray
    discrete: np.ndarray  # places in `numbers`
    levels: np.ndarray


def read_columns(features: Features, codes: bool) -> Columns:
    """With `codes`, whole numbers name categories and have no order."""
    is_table = features.ndim <= 2
    shape = features.shape[0], math.prod(features.shape[1:])
    flat = features.reshape(shape) if isinstance(features, np.ndarray) else features.tocsc()
    kind = np.float32 if features.dtype == np.float32 else np.float64
    low, high = np.zeros(shape[1], kind), np.zeros(shape[1], kind)
    seen: dict[int, np.ndarray] = {}
    most = max(256, MAX_LEVELS // shape[1])
    for place, column in enumerate(_columns(flat)):
        finite = column[np.isfinite(column)].astype(kind)
        values = np.unique(finite) if len(finite) else np.zeros(1, kind)
        low[place], high[place] = values[0], values[-1]
        if len(values) < (1 - REPEATED_SHARE) * len(finite) or _whole(values):
            kept = np.linspace(0, len(values) - 1, min(len(values), most)).round().astype(int)
            seen[place] = values[kept]

    flags = [place for place, values in seen.items() if values.tolist() == [0, 1]]
    categories = list(_one_hot(flat, flags)) if is_table else []
    taken = {place for category in categories for place in category.columns.tolist()}
    for place, values in seen.items():
        if codes and place not in taken and _whole(values) and len(values) <= MAX_CATEGORIES:
            categories.append(Category(np.array([place]), values[:, None]))
            taken.add(place)
    numbers = np.array([place for place in range(shape[1]) if place not in taken], np.int64)
    discrete = np.flatnonzero(np.isin(numbers, list(seen)))
    rows = [seen[place] for place in numbers[discrete].tolist()]
    levels = np.zeros((len(rows), max(map(len, rows), default=1)), kind)
    for row, values in zip(levels, rows, strict=True):
        row[: len(values)], row[len(values) :] = values, values[-1]
    return Columns(low, high, tuple(categories), numbers, discrete, levels)


def _whole(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def _dense(flat: Features) -> np.ndarray:
    return flat if isinstance(flat, np.ndarray) else flat.toarray()


def _columns(flat: Features) -> Iterator[np.ndarray]:
    step = max(1, BLOCK_VALUES // flat.shape[0])
    for start in range(0, flat.shape[1], step):
        yield from np.ascontiguousarray(_dense(flat[:, start : start + step]).T)


def _one_hot(flat: Features, flags: list[int]) -> Iterator[Category]:
    """Runs of neighbouring 0-or-1 columns of which no row has two set."""
    runs: list[tuple[list[int], np.ndarray]] = []
    for place, column in zip(flags, _columns(flat[:, flags]), strict=True):
        is_set = column == 1
        if runs and runs[-1][0][-1] == place - 1 and not (runs[-1][1] & is_set).any():
            runs[-1][0].append(place)
            runs[-1][1][is_set] = True
        else:
            runs.append(([place], is_set))
    for places, covered in runs:
        # Sparse flags, such as words, exclude each other by chance.
        if len(places) > 1 and covered.mean() > (0.5 if sparse.issparse(flat) else 0):
            # A missing cell sets none, so that is one more value where the data has it.
            patterns = np.eye(len(places) + (not covered.all()), len(places), dtype=np.float32)
            yield Category(np.array(places), patterns)
