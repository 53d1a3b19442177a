"""Turning a file's labels into class numbers."""

from collections.abc import Sequence

import numpy as np

from vfl_repro.data import limits
from vfl_repro.errors import UserError

FEW_FRACTIONS = 20  # such as ratings in half stars


def number_classes(values: np.ndarray, source: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels from 0 in the order of their values, and each class's name."""
    if not np.isfinite(values).all():
        raise UserError(f"{source} has missing or infinite labels. Give every sample a class.")
    distinct, labels = np.unique(values, return_inverse=True)
    if len(distinct) > FEW_FRACTIONS and (distinct % 1).any():
        raise UserError(
            f"{source} has {len(distinct):,} different fractional labels, which look like "
            "measurements. Only classification is supported: group them into classes."
        )
    names = tuple(f"{value + 0.0:.15g}" for value in distinct)  # adding 0 turns -0 into 0
    require_classes(names, len(labels), source)
    return labels.astype(np.int64), names


def require_classes(names: Sequence[str], samples: int, source: str) -> None:
    if not names:
        raise UserError(f"{source} has no labelled samples. Check that the file is complete.")
    if len(names) == 1:
        raise UserError(f"{source} has only one class, {names[0]!r}. Use data with two or more.")
    if len(names) > min(limits.MAX_CLASSES, max(10, samples // 2)):
        raise UserError(
            f"{source} has {len(names):,} classes for {samples:,} samples. Use labels with at "
            f"most {limits.MAX_CLASSES:,} classes and several samples of each."
        )
