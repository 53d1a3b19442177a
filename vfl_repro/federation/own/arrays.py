"""A client's features in any container, as arrays: their rows lined up, and their likely types."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from vfl_repro.data.types import Features
from vfl_repro.errors import UserError
from vfl_repro.federation.own.findings import Findings

# Rounding is harmless while it stays below this share of a column's range.
HARMLESS_ROUNDING = 1e-4
WHOLE_IN_FLOAT64 = 2**53
BY_POSITION = "or pass arrays (.to_numpy()) if the rows already match by position"


@dataclass(frozen=True)
class Input:
    """One argument of a bottom. `name` is its key in a dict; a frame also gives its labels."""

    values: Features
    name: str | None = None
    was_tensor: bool = False
    index: pd.Index | None = None
    columns: pd.Index | None = None

    def __len__(self) -> int:
        return self.values.shape[0]

    def in_order_of(self, index: pd.Index) -> "Input":
        assert self.index is not None
        return replace(self, values=self.values[self.index.get_indexer(index)], index=index)


def read_inputs(share: Any, what: str, samples: int | None, several: bool | None) -> list[Input]:
    """`several` says whether a tuple or list holds inputs rather than rows; None finds out."""
    if isinstance(share, Mapping) and share:
        return [_read(values, f"{what} {name!r}", str(name)) for name, values in share.items()]
    if isinstance(share, tuple | list) and share:
        if several is None:
            lengths = [item.shape[0] if len(getattr(item, "shape", ())) else None for item in share]
            fitting = all(lengths) if isinstance(share, tuple) else set(lengths) == {samples}
            several = fitting and len(share) != samples
        if several:
            return [_read(values, what) for values in share]
    return [_read(share, what)]


def _read(values: Any, what: str, name: str | None = None) -> Input:
    labelled = isinstance(values, pd.DataFrame | pd.Series)
    index = values.index if labelled else None
    columns = values.columns if isinstance(values, pd.DataFrame) else None
    was_tensor = isinstance(values, torch.Tensor)
    return Input(numbers(values, what), name, was_tensor, index=index, columns=columns)


def numbers(values: Any, what: str) -> Features:
    """A dense or CSR array with every value as it was. A missing one is NaN."""
    if sparse.issparse(values):
        return sparse.csr_matrix(values)
    if isinstance(values, pd.DataFrame):
        return _frame(values, what)
    try:
        array = as_array(values)
    except ValueError as error:
        raise UserError(f"{what} have rows of different lengths. Pad them to one.") from error
    if array.dtype == object:
        known = ~pd.isna(array)
        if all(isinstance(cell, Real | np.bool_) for cell in array[known]):
            array = np.array(np.where(known, array, np.nan).tolist())
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise UserError(f"{what} must be arrays of numbers. Encode any text or dates first.")
    return array


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        dense = values.detach().to_dense().cpu()
        return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.where(values.mask, np.nan, values.data)
    return np.asarray(values)


def _frame(frame: pd.DataFrame, what: str) -> np.ndarray:
    if len(set(frame.dtypes)) == 1 and frame.iloc[:0].to_numpy().dtype.kind in "bf":
        return frame.to_numpy()
    columns = []
    others = []
    for name, column in frame.items():
        try:
            columns.append((name, numbers(column, what)))
        except UserError:
            others.append(repr(name))
    if others or not columns:
        raise UserError(
            f"{what} must be arrays of numbers. Encode these columns first: {', '.join(others)}."
            if others
            else f"{what} have no columns. Give the client at least one."
        )
    joined = np.column_stack([column for _, column in columns])
    for name, column in columns:
        if joined.dtype.kind == "f" and _largest_whole(column) > WHOLE_IN_FLOAT64:
            raise UserError(
                f"{what} have whole numbers above 2^53 in column {name!r}, which would lose "
                "precision among the other columns. Pass it as an input of its own, in a tuple."
            )
    return joined


def _largest_whole(array: np.ndarray) -> int:
    whole = array.dtype.kind in "iu" and array.size
    return max(int(array.max()), -int(array.min())) if whole else 0


def stored(values: Features) -> np.ndarray:
    """Every value, or of a sparse matrix those that are not 0."""
    return values if isinstance(values, np.ndarray) else values.data


def rounding_matters(values: Features) -> bool:
    """Whether float32 would change a whole number, or blur the differences within a column."""
    array = stored(values)
    if array.dtype.kind != "f":
        return _largest_whole(array) > 2**24
    if array.dtype.itemsize <= 4 or not array.size:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        error = np.fmax.reduce(np.abs(array - array.astype(np.float32)), axis=0)
        span = np.fmax.reduce(array, axis=0) - np.fmin.reduce(array, axis=0)
        whole = (array == np.round(array)).all(axis=0)
        return bool(
            ((error > 0) & (whole | ((span > 0) & (error > HARMLESS_ROUNDING * span)))).any()
        )


def types_to_try(given: Input, looked_up: bool, double: bool) -> list[np.dtype]:
    """The types that a bottom might take `one` in, the likeliest that keeps its values first.

    `looked_up` says that the bottom has a table of embeddings, and `double` that it is in float64.
    """
    array = stored(given.values)
    floats: list[Any] = [np.float64, np.float32]
    if not double and not rounding_matters(array):
        floats.reverse()
    if array.dtype.kind == "f":
        whole = bool(
            (np.abs(array) <= np.float64(WHOLE_IN_FLOAT64)).all() and (array == array.round()).all()
        )
        types = [*floats, np.int64] if whole else floats
    else:
        exact = [np.int64, array.dtype.newbyteorder("=")]
        if given.was_tensor or _largest_whole(array) >= 2**63:
            exact.reverse()
        first = given.was_tensor or rounding_matters(array) or (looked_up and array.dtype != bool)
        types = exact + floats if first else floats + exact[::-1]
    return list(dict.fromkeys(map(np.dtype, types)))


def line_up(
    shares: Mapping[str, list[Input]], labels: Input | None, found: Findings
) -> dict[str, list[Input]]:
    """The shares, by what messages call them, with frames in the order of the labels.

    Without `labels` any common order will do.
    """
    inputs = [(what, given) for what, share in shares.items() for given in share]
    if not inputs:
        return {}
    anchor_name, anchor = inputs[0] if labels is None else ("the labels", labels)
    wrong = {what: len(given) for what, given in inputs if len(given) != len(anchor)}
    there = f"{len(anchor):,} labels" if labels is not None else f"{len(anchor):,} in {anchor_name}"
    found.problems += [
        f"{what} have {count:,} samples, but there are {there}. Give every client the same "
        "samples, in the same order."
        for what, count in wrong.items()
    ]
    indexed = [(what, given.index) for what, given in inputs if given.index is not None]
    if wrong or not indexed:
        return dict(shares)

    def following(index: pd.Index) -> int:
        return sum(index.equals(other) for _, other in indexed)

    arrays = [given for _, given in inputs if given.index is None]
    if labels is not None and labels.index is not None:
        name = "the labels"
        reference = labels.index
    else:
        name, reference = max(indexed, key=lambda pair: following(pair[1]))
        name = name[0].lower() + name[1:]
        if labels is not None:
            arrays.append(labels)
    # Rows without an index follow the order that most frames have, if there is one.
    sure = not arrays or 2 * following(reference) > len(indexed)
    return {
        what: [
            _matched(given, what, reference, name=name, sure=sure, found=found) for given in share
        ]
        for what, share in shares.items()
    }


def _matched(
    given: Input, what: str, reference: pd.Index, name: str, sure: bool, found: Findings
) -> Input:
    index = given.index
    if index is None or index.equals(reference):
        return given
    same_rows = index.is_unique and reference.is_unique and bool(index.isin(reference).all())
    # 0, 1, 2, ... may name the samples, or only count them after a reset_index.
    counting = any(
        candidate.equals(pd.RangeIndex(len(candidate))) for candidate in (index, reference)
    )
    if same_rows and sure and not counting:
        found.notes.append(f"{what} were put in the order of {name}, by their index.")
        return given.in_order_of(reference)
    if same_rows:
        found.problems.append(
            f"{what} have the index of {name} in another order, and it is not clear which rows "
            f"belong together. Put them in one order with .loc[index], {BY_POSITION}."
        )
    elif counting:
        found.notes.append(
            f"{what} and {name} differ in their index, and one of the two only counts rows. "
            "They were matched by position."
        )
    else:
        found.problems.append(
            f"{what} and {name} differ in their index, which has other samples or repeats some. "
            f"Select the same samples with .loc[index], {BY_POSITION}."
        )
    return given
