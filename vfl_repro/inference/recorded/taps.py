"""Reads the tensors of a user's training as they pass, and tells which side of the cut they are on.

Every hook here returns None, so none can change a value or a gradient.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

COMPARED_ROWS = 8  # of each batch, against what the top takes
ROUNDINGS = 8  # by which a sum of embeddings may differ from ours


def as_numpy(tensor: Tensor) -> np.ndarray:
    """A float32 copy, which holds any half precision exactly."""
    return tensor.detach().to_dense().to("cpu", torch.float32, copy=True).numpy()


def as_rows(tensor: Tensor) -> np.ndarray:
    return as_numpy(tensor).reshape(len(tensor), -1)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def on_gradient(tensor: Tensor, keep: Callable[[Tensor], None]) -> None:
    """Call `keep` with the tensor's gradient, after all its hooks, even those added later."""
    edge = get_gradient_edge(tensor)
    place = edge.output_nr

    def hook(gradients: Sequence[Tensor | None]) -> None:
        if (gradient := gradients[place]) is not None:
            keep(gradient)

    edge.node.register_prehook(hook)


class BottomCall:
    """What a bottom took and gave in one call. Copies, since later steps may work in place."""

    def __init__(self, arguments: Any) -> None:
        self.inputs = [tensor.detach().clone() for tensor in tensors_in(arguments)]
        self.outputs: list[Tensor] = []  # the first tensor that it returned, if any
        self.node: Node | None = None
        self.is_recorded = False
        self._unhooked: list[Tensor] = []  # the output's gradient, before the user's hooks

    @property
    def was_missed(self) -> bool:
        """Whether it was trained on, and not recorded."""
        return bool(self._unhooked) and not self.is_recorded

    def finish(self, result: Any) -> None:
        output = next(tensors_in(result), None)
        if output is None:
            return
        self.outputs = [output.detach().clone()]
        if output.requires_grad:
            edge = get_gradient_edge(output)
            self.node = edge.node
            self._place = edge.output_nr
            unhooked = self._unhooked  # a hook that held `self` would keep the graph alive
            output.register_hook(lambda gradient: unhooked.append(gradient.detach().clone()))

    def steps_to(self, sent: Tensor) -> list[Node] | None:
        """The operations that made `sent` of the output. None if it was not made of that."""
        if self.node is None or not sent.requires_grad:
            return None
        seen: list[Node] = []
        waiting = [get_gradient_edge(sent).node]
        while waiting:
            node = waiting.pop()
            if node not in seen:
                seen.append(node)
                if node is not self.node:
                    waiting += [earlier for earlier, _ in node.next_functions if earlier]
        return [node for node in seen if node is not self.node] if self.node in seen else None

    def watch(self, steps: list[Node], complain: Callable[[], None]) -> None:
        """`complain` if a hook on the output, or a custom function among `steps`, alters gradients.

        Either may be noise that the party's gradient gets only after the tensor that was sent.
        """
        assert self.node is not None
        unhooked = self._unhooked
        place = self._place

        def at_output(gradients: Sequence[Tensor | None]) -> None:
            if unhooked and _differ(unhooked.pop(), gradients[place]):
                complain()

        if steps:
            self.node.register_prehook(at_output)
        for step in steps:
            if isinstance(step, BackwardCFunction):
                _watch_function(step, complain)


def _watch_function(step: Any, complain: Callable[[], None]) -> None:
    taken: list[Tensor | None] = []

    def before(gradients: Sequence[Tensor | None]) -> None:
        taken.append(None if gradients[0] is None else gradients[0].detach().clone())

    def after(passed_on: Sequence[Tensor | None], _: object) -> None:
        gradient = taken.pop()
        if all(_differ(gradient, passed) for passed in passed_on):
            complain()

    step.register_prehook(before)
    step.register_hook(after)


def _differ(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is not second
    return not np.array_equal(as_numpy(first), as_numpy(second), equal_nan=True)


class TopCall:
    """What the top took in one call."""

    def __init__(self, arguments: Any) -> None:
        tensors = [tensor for tensor in tensors_in(arguments) if tensor.is_floating_point()]
        self._types = {tensor.dtype for tensor in tensors}
        self._inputs = list(map(as_numpy, tensors))

    def took(self, sent: list[np.ndarray], precision: float) -> bool:
        """Whether it took these (rows, width) embeddings: in any layout, added up, or averaged.

        `precision` is the relative rounding of the coarsest type that they were sent in.
        """
        if not self._inputs:
            return False
        firsts = [embeddings[:COMPARED_ROWS] for embeddings in sent]
        return self._holds_every_value(firsts) or self._holds_sum(firsts, precision)

    def _holds_every_value(self, sent: list[np.ndarray]) -> bool:
        values = torch.from_numpy(np.hstack(sent))
        values = values[values.isfinite()]
        taken = np.sort(np.concatenate([array.ravel() for array in self._inputs]))
        is_found = np.zeros(len(values), bool)
        for kind in self._types:
            rounded = as_numpy(values.to(kind))
            places = np.searchsorted(taken, rounded).clip(max=len(taken) - 1)
            is_found |= taken[places] == rounded
        return bool(is_found.all())

    def _holds_sum(self, sent: list[np.ndarray], precision: float) -> bool:
        taken = self._inputs[0][:COMPARED_ROWS]
        if any(embeddings.size != taken.size for embeddings in sent):
            return False
        precision = max(precision, *(torch.finfo(kind).eps for kind in self._types))
        total = np.sum(sent, axis=0)
        slack = ROUNDINGS * precision * np.abs(sent).sum(0).max()
        taken = taken.reshape(total.shape)
        return any(not (np.abs(taken * count - total) > slack).any() for count in (1, len(sent)))
