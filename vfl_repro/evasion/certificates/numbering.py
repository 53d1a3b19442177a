"""Builds a graph, by giving a number to each value that a model computes.

Slices, joins and reshapes only move the numbers about. So a layer's inputs show by their numbers
which node, which of its values and which sample each came from.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vfl_repro.evasion.certificates.graph import Input, NoBoundError, Node
from vfl_repro.evasion.certificates.layers import Gather, Layer

ROWS = 3  # samples that are traced, which shows operations across them
ACROSS = "an operation across samples"


@dataclass(frozen=True)
class Traced:
    """Stands for a tensor that depends on the inputs, and holds the numbers of its values."""

    numbers: Tensor
    dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> torch.Size:
        return self.numbers.shape


Operand = Traced | Tensor | float


class Numbering:
    """The nodes so far. Their layers compute in `dtype`, and the first has `width` values.

    Value v of sample s has the number 1 + ROWS * v + s, and constant c has the number -c.
    """

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.nodes: list[Node] = []
        self._starts = [0]  # each node's first value, and then the next node's
        self._constants = torch.zeros(1, dtype=dtype)
        self.inputs = self._append(Input(width), ())

    def _append(self, layer: Layer, inputs: Sequence[int]) -> Tensor:
        """The (ROWS, size) numbers of a new node."""
        self.nodes.append(Node(layer, tuple(inputs)))
        self._starts.append(self._starts[-1] + layer.size)
        values = torch.arange(self._starts[-2], self._starts[-1])
        return 1 + ROWS * values + torch.arange(ROWS).unsqueeze(1)

    def tensor(self, constant: Tensor | float | Sequence[float]) -> Tensor:
        """In the type of the layers."""
        if isinstance(constant, Tensor):
            return constant.to(self.dtype)
        return torch.tensor(constant, dtype=self.dtype)

    def numbered(self, constants: Tensor) -> Tensor:
        """Numbers for constants that are put beside traced values."""
        first = len(self._constants)
        self._constants = torch.cat([self._constants, self.tensor(constants).flatten().cpu()])
        return -torch.arange(first, len(self._constants)).view(constants.shape)

    def node(self, numbers: Tensor) -> int:
        """The place of a node with just these values, which are in the order of their samples."""
        if not numbers.numel() or numbers.numel() % ROWS:
            raise NoBoundError(ACROSS)
        numbers = numbers.reshape(ROWS, -1)
        traced = numbers > 0
        values = _alike(torch.where(traced, numbers - 1 - torch.arange(ROWS).unsqueeze(1), -ROWS))
        if (values % ROWS).any():
            raise NoBoundError(ACROSS)
        values = values // ROWS
        starts = torch.tensor(self._starts)
        owners = torch.bucketize(values, starts, right=True) - 1
        sources = owners[traced[0]].unique().tolist() or [0]
        owned = torch.cat([torch.arange(*self._starts[place : place + 2]) for place in sources])
        if len(sources) == 1 and torch.equal(values, owned):
            return int(sources[0])
        places = torch.where(traced[0], torch.bucketize(values, owned), len(owned))
        bias = _alike(self._constants[-numbers.clamp(max=0)])
        self._append(Gather(places, len(owned), bias), sources)
        return len(self.nodes) - 1

    def grouped(self, make: Callable[[int], Layer], *groups: Tensor) -> Tensor:
        """The (groups, outputs) numbers of a layer that treats each row of its inputs alone.

        `make` gets the count of such rows in a sample. They may be in any order of samples.
        """
        order = _by_sample(groups)
        inputs = [self.node(numbers[order]) for numbers in groups]
        outputs = self._append(make(len(order) // ROWS), inputs)
        return outputs.view(len(order), -1)[order.argsort()]

    def elementwise(self, make: Callable[..., Layer], *operands: Operand) -> Traced:
        """A layer on the traced operands. `make` gets its size, and the others by value."""
        traced = [operand.numbers for operand in operands if isinstance(operand, Traced)]
        constants = [self.tensor(other) for other in operands if not isinstance(other, Traced)]
        shape = torch.broadcast_tensors(*traced, *constants)[0].shape
        groups = [numbers.expand(shape).reshape(-1, 1) for numbers in traced]

        def with_constants(size: int) -> Layer:
            order = _by_sample(groups)
            spread = [constant.expand(shape).flatten()[order] for constant in constants]
            return make(size, *(_alike(constant.view(ROWS, size)) for constant in spread))

        return Traced(self.grouped(with_constants, *groups).view(shape))

    def along(
        self, make: Callable[[int, int], Layer], given: Traced, dims: Sequence[int]
    ) -> Tensor:
        """A layer on each group of values along `dims`, which keep a length of 1.

        `make` gets the count of the groups in a sample, and their length.
        """
        axes = sorted(dim % len(given.shape) for dim in dims)
        length = math.prod(given.shape[axis] for axis in axes)
        moved = given.numbers.movedim(axes, list(range(-len(axes), 0))).reshape(-1, length)
        outputs = self.grouped(lambda count: make(count, length), moved)
        return outputs.view([1 if axis in axes else size for axis, size in enumerate(given.shape)])


def _by_sample(groups: Sequence[Tensor]) -> Tensor:
    """The order that sorts rows by their sample. A row of constants is taken to be in its place."""
    highest = torch.cat(list(groups), dim=1).amax(1)
    in_place = torch.arange(len(highest)) * ROWS // len(highest)
    if len(highest) % ROWS:
        raise NoBoundError(ACROSS)
    return torch.where(highest > 0, (highest - 1) % ROWS, in_place).argsort(stable=True)


def _alike(rows: Tensor) -> Tensor:
    """The one row that every sample has."""
    if (rows != rows[0]).any():
        raise NoBoundError(ACROSS)
    return rows[0]
