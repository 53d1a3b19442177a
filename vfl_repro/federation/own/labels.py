"""Labels as class numbers from 0, and the signs that they are not the model's own."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from vfl_repro.errors import UserError
from vfl_repro.federation.own.arrays import Input, as_array, numbers
from vfl_repro.federation.own.findings import Findings

# How much accuracy another reading must gain before it is worth a note.
CLEAR_GAIN = 0.1
MAX_MATCHED_CLASSES = 1000


def read_labels(labels: Any, known: Any = None) -> Input:
    """Whole numbers, one for each sample. `known` is a scikit-learn model's `classes_`."""
    index = labels.index if isinstance(labels, pd.DataFrame | pd.Series) else None
    if known is not None and (given := as_array(labels)).shape[1:] in ((), (1,)):
        places = pd.Index(known).get_indexer(given.reshape(-1))
        if (places >= 0).all():
            labels = places
    array = numbers(labels, "The labels")
    array = array if isinstance(array, np.ndarray) else array.toarray()
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)
    whole = np.isfinite(array).all() and (array == array.astype(np.float64).round()).all()
    if array.ndim == 1 and np.isfinite(array).all() and not whole:
        raise UserError(
            "The labels have fractions, as the target of a regression does. Only classification is "
            "supported: give a class number from 0 for each sample, such as `target > threshold`."
        )
    if array.ndim != 1 or not len(array) or not whole:
        raise UserError(
            "The labels must hold one class number, from 0, for each test sample. Leave out the "
            "samples that have none."
        )
    return Input(array.astype(np.int64), index=index)


def from_zero(labels: Input, classes: int | None, found: Findings) -> tuple[Input, list[str]]:
    """The labels numbered like the top's outputs, and what the user calls each class."""
    values = labels.values
    low = int(values.min())
    high = int(values.max())
    if (low, high) == (-1, 1) and not (values == 0).any() and classes in (2, None):
        found.notes.append("The labels are -1 and +1, and were read as classes 0 and 1.")
        return replace(labels, values=(values > 0).astype(np.int64)), ["-1", "+1"]
    if low == 1 and high == classes:
        found.notes.append(
            f"The labels run from 1 to {high}, and were read as classes 0 to {high - 1}."
        )
        return replace(labels, values=values - 1), [str(n + 1) for n in range(high)]
    if low < 0:
        raise UserError(
            f"The labels go down to {low}, but must hold one class number, from 0, for each test "
            "sample. Leave out the samples that have none."
        )
    if classes is not None and high >= classes:
        raise UserError(
            f"The labels go up to {high}, but the top model has {classes} classes. "
            "Number the labels from 0, in the order of the model's outputs."
        )
    return labels, []


def predictions(values: np.ndarray, outputs: str) -> np.ndarray:
    if values.shape[1] > 1:
        return values.argmax(1)
    return (values[:, 0] > (0 if outputs == "logits" else 0.5)).astype(np.int64)


def other_readings(values: np.ndarray, outputs: str, labels: np.ndarray) -> list[str]:
    """Notes on a model that would be far more accurate if its outputs meant something else."""
    predicted = predictions(values, outputs)
    needed = max((predicted == labels).mean(), np.bincount(labels).max() / len(labels)) + CLEAR_GAIN
    classes = max(2, values.shape[1])
    if classes <= MAX_MATCHED_CLASSES:
        confusion = np.zeros((classes, classes))
        np.add.at(confusion, (labels, predicted), 1)
        # Above a half, since among many classes chance alone finds a better order.
        if confusion[linear_sum_assignment(-confusion)].sum() / len(labels) > max(needed, 0.5):
            return [
                "The model would be far more accurate with its classes in another order. Check "
                "that label k is the top's output k, counting from 0."
            ]
    if values.shape[1] == 1:
        order = np.argsort(values[:, 0])
        right = (labels == 1).sum() + np.cumsum(np.where(labels[order] == 0, 1, -1))
        cuts = np.diff(values[order, 0], append=np.inf) > 0
        if right[cuts].max() / len(labels) > needed:
            return [
                f"The top's one output means class 1 above {0 if outputs == 'logits' else 0.5} by "
                "default, and another threshold would be far more accurate. If you decide at "
                "another, give it as threshold."
            ]
    return []
