"""Probes of whether the samples in a batch interact, which would void a guarantee of privacy."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

# The (rows, width) outputs of one batch, given the numbers of its samples.
Answer: TypeAlias = Callable[[np.ndarray], Tensor]

# In batches of one size the sums keep their order, so a guarantee need allow next to no change.
UNCHANGED = 1e-6


@torch.no_grad()
def keeps_samples_apart(model: nn.Module, answer: Answer, count: int) -> bool:
    """Whether a sample's output rests on that sample alone. `answer` runs `model` in its mode.

    It is tried on the samples numbered below `count`.
    """
    for module in model.modules():
        if module.training and list(module.buffers(recurse=False)):
            return False  # running statistics carry a sample into later batches
    if not answer(np.arange(count)).isfinite().all():
        return False
    kept = max(1, count // 2)
    return batch_effect(answer, count, range(kept), others=[0] * (count - kept)) <= UNCHANGED


def batch_effect(
    answer: Answer, count: int, kept: Iterable[int], others: Iterable[int] = ()
) -> float:
    """How far a sample's output moves in another batch, as a share of how much outputs vary.

    The first batch holds the samples numbered below `count`. The second holds those of them that
    are `kept`, followed by `others`. If the two differ in size, rounding alone has a small effect.
    """
    compared = list(kept)
    first = answer(np.arange(count))
    second = answer(np.array([*compared, *others]))
    return gap(first[compared], second[: len(compared)], scale_of=first)


def gap(first: Tensor, second: Tensor, scale_of: Tensor | None = None) -> float:
    """The largest difference, as a share of how much the values vary among samples."""
    if first.shape != second.shape:
        return np.inf
    values = _comparable(first if scale_of is None else scale_of)
    spread = float((values - values.mean(0)).abs().max())
    scale = max(spread, float(values.abs().max()) / 100, 1e-30)
    return float((_comparable(first) - _comparable(second)).abs().max() / scale)


def _comparable(values: Tensor) -> Tensor:
    return values.detach().cpu().double().nan_to_num(0, 0, 0)
