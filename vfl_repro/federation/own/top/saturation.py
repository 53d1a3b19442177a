"""Getting at the logits behind probabilities that have rounded to 0 or 1.

There an attack finds no slope, and the model would look safer than the same one without its last
softmax or sigmoid.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vfl_repro.federation.own.copies import is_patched

SMALLEST_PROBABILITY = 1e-30
SURE = 1 - 1e-3  # beyond this, float32 leaves 1 - p too few digits
ROUNDING = 1e-6


def without_last_layer(net: Any, columns: int) -> nn.Sequential | None:
    """A plain stack less the layer that makes its probabilities. That keeps its fast path."""
    if type(net) is not nn.Sequential or not len(net) or is_patched(net) or is_patched(net[-1]):
        return None
    squashes = type(net[-1]) is (nn.Sigmoid if columns == 1 else nn.Softmax)
    return nn.Sequential(*list(net)[:-1]) if squashes else None


def is_saturated(probabilities: Tensor) -> bool:
    sure = probabilities.shape[1] == 1 and bool((probabilities > SURE).any())
    return sure or bool((probabilities < SMALLEST_PROBABILITY).any())


def log_probabilities(values: Tensor, outputs: str) -> Tensor:
    """With a column for each class, also where `values` has one for two."""
    if outputs == "logits":
        return nn.functional.pad(values, (int(values.shape[1] == 1), 0)).log_softmax(1)
    both = torch.cat([1 - values, values], dim=1) if values.shape[1] == 1 else values
    return both.clamp_min(SMALLEST_PROBABILITY).log()


def unsaturated(answer: Callable[[], Tensor]) -> Tensor:
    """The logarithms of the probabilities that `answer` returns, from its own logits.

    Only rows that those logits explain are replaced, so a rule that overrides them still holds.
    """
    with _LastSquash() as watched:
        probabilities = answer()
    rounded, logits = log_probabilities(probabilities, "probabilities"), watched.logits
    if logits is None or logits.shape[:1] != rounded.shape[:1]:
        return rounded
    exact = log_probabilities(logits.reshape(len(rounded), -1).to(rounded), "logits")
    if exact.shape != rounded.shape:
        return rounded
    explained = (exact.exp() - rounded.exp()).abs().amax(1, keepdim=True) <= ROUNDING
    return torch.where(explained, exact, rounded)


class _LastSquash(TorchFunctionMode):
    """Remembers what went into the last softmax or sigmoid. It cannot see into TorchScript."""

    logits: Tensor | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if args and getattr(function, "__name__", None) in ("softmax", "sigmoid"):
            self.logits = args[0]
        return function(*args, **kwargs or {})
