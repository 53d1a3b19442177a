"""Experiments that a bottom and a top must both pass: the same sample gets the same answer."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from torch import Tensor

from vfl_repro.errors import UserError
from vfl_repro.federation.own.findings import Findings

# The (rows, width) outputs for some rows of the probe.
Answer: TypeAlias = Callable[[np.ndarray], Tensor]

# As shares of how much the outputs vary. A batch's size changes the order of sums, a repeat not.
SAME_CALL, SAME_SAMPLE, WRONG = 1e-4, 2e-3, 5e-2


def spread_out(samples: int, count: int) -> np.ndarray:
    """`count` rows from all over the data, which may be sorted by class."""
    return np.linspace(0, samples - 1, count).round().astype(np.int64)


def gap(first: Tensor, second: Tensor, scale_of: Tensor | None = None) -> float:
    """The largest difference, as a share of how much the values vary among samples."""
    first, second, values = (
        each.cpu().double().nan_to_num(0, 0, 0)
        for each in (first, second, first if scale_of is None else scale_of)
    )
    if first.shape != second.shape:
        return np.inf
    scale = max(
        float((values - values.mean(0)).abs().max()), float(values.abs().max()) / 100, 1e-30
    )
    return float((first - second).abs().max() / scale)


def repeats_itself(answer: Answer, count: int) -> bool:
    rows = np.arange(count)
    first = answer(rows)
    return all(gap(first, answer(rows)) <= SAME_CALL for _ in range(2))


def check_batches(answer: Answer, count: int, what: str, found: Findings) -> None:
    # From the end and backwards, since a recurrence along the batch leaves its first rows alone.
    everyone, few = answer(np.arange(count)), np.arange(count)[:-4:-1].copy()
    difference = gap(everyone[few], answer(few), everyone)
    if difference > WRONG:
        raise UserError(
            f"{what} gives a sample an answer that depends on the other samples in its batch. "
            "Look for batch norm without running statistics, a mean or softmax over axis 0, or a "
            "sequence layer without batch_first=True."
        )
    if difference > SAME_SAMPLE:
        found.notes.append(
            f"{what} answers a little differently in another batch, as quantised models do. That "
            "noise can mislead an attack, so also audit the model in float32."
        )


def takes_one_row(answer: Answer, count: int) -> bool:
    """`squeeze()` drops the axis of a lone sample, and what follows may fail or misread it."""
    everyone = answer(np.arange(count))
    try:
        return gap(everyone[:1], answer(np.arange(1)), everyone) <= SAME_SAMPLE
    except Exception:
        return False
