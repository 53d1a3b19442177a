"""What a module returns: where its tensor is, what it means, and the logits behind probabilities.

Where probabilities have rounded to 0 or 1 an attack finds no slope, and the model would look safer
than the same one without its last softmax or sigmoid.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vfl_repro.errors import UserError
from vfl_repro.federation.modules import both_classes
from vfl_repro.federation.own.copies import is_patched
from vfl_repro.federation.own.findings import Findings

# A place in a tuple, a key or an attribute. None is the output itself.
Key: TypeAlias = int | str | None
TOLERANCE = 1e-2  # of a sum of probabilities, which may have been rounded
SMALLEST_PROBABILITY = 1e-30
SURE = 1 - 1e-3  # beyond this, float32 leaves 1 - p too few digits
ROUNDING = 1e-6


def pick(output: Any, key: Key) -> Tensor:
    if key is not None:
        named = isinstance(key, str) and not isinstance(output, Mapping)
        output = getattr(output, str(key)) if named else output[key]
    return output if isinstance(output, Tensor) else torch.from_numpy(np.array(output))


def tensors_in(output: Any, rows: int, names: tuple[str, ...]) -> dict[Key, Tensor]:
    """What could be meant. If something has one of `names`, it is that alone."""
    if hasattr(output, "shape") or (isinstance(output, list) and len(output) == rows):
        return {None: pick(output, None)}
    for name in names:
        item = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if hasattr(item, "shape"):
            return {name: pick(output, name)}
    items: Any = enumerate(output) if isinstance(output, tuple | list) else None
    items = items or (output if isinstance(output, Mapping) else getattr(output, "__dict__", {}))
    arrays = {key: item for key, item in dict(items).items() if len(getattr(item, "shape", ()))}
    if not arrays:
        raise TypeError(f"it returned a {type(output).__name__} with no tensor in it")
    return {key: pick(item, None) for key, item in arrays.items()}


def spoken(key: Key) -> str:
    return f"output {key + 1}" if isinstance(key, int) else repr(key)


def are_probabilities(values: Tensor) -> bool:
    within = bool(((values >= -1e-6) & (values <= 1 + 1e-6)).all())
    return within and (values.shape[1] == 1 or bool(((values.sum(1) - 1).abs() < TOLERANCE).all()))


def meaning(near: Tensor, far: Tensor, stated: str, found: Findings) -> str:
    """Logits or probabilities, from the outputs on real embeddings and on extreme ones."""
    whole = bool((near == near.round()).all() and (far == far.round()).all())
    if near.shape[1] == 1 and whole and near.min() >= 0 and near.max() > 1 and near.std() > 0:
        raise UserError(
            "The top model returns class numbers, not probabilities or logits. Return a score "
            "for each class: with scikit-learn, pass predict_proba."
        )
    if stated == "logits" and all(are_probabilities(x) and (x >= 0).all() for x in (near, far)):
        found.notes.append(
            "The top's outputs are probabilities, not logits, and were read as such."
        )
        return "probabilities"
    if stated == "probabilities" and not are_probabilities(near):
        if near.shape[1] > 1 and are_probabilities(near.exp()):
            found.notes.append("The top's outputs are log-probabilities, and were read as such.")
            return "logits"
        raise UserError(
            f"The top model's outputs are not probabilities: they run from {near.min():.3g} to "
            f"{near.max():.3g}, and must be at least 0 and sum to 1. If they are logits or other "
            "scores of which the largest wins, set outputs to logits."
        )
    return stated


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
    both = both_classes(values, outputs)
    if outputs == "logits":
        return both.log_softmax(1)
    return both.clamp_min(SMALLEST_PROBABILITY).log()


def unsaturated(answer: Callable[[], Tensor]) -> Tensor:
    """The logarithms of the probabilities that `answer` returns, from its own logits.

    Only rows that those logits explain are replaced, so a rule that overrides them still holds.
    """
    with _LastSquash() as watched:
        probabilities = answer()
    rounded = log_probabilities(probabilities, "probabilities")
    logits = watched.logits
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
