"""A model as a graph of layers, and what its shape alone says about how to bound it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vfl_repro.evasion.certificates.curves import Bend, Clamp, Curve, Relu
from vfl_repro.evasion.certificates.layers import Affine, Dense, Layer


class NoBoundError(Exception):
    """Its text names what has no bound."""


class Input(Layer):
    """The model's inputs, flat and side by side."""

    def __init__(self, size: int) -> None:
        self.size = size

    def run(self, values: Tensor) -> Tensor:
        return values


class Node(NamedTuple):
    """A layer, and the places of the earlier nodes whose values it takes."""

    layer: Layer
    inputs: tuple[int, ...]


class Graph:
    """The nodes that lead from the input, which is the first, to the one at `output`.

    Attributes:
        nodes: In the order in which they run.
        sizes: How many values each has.
        leaves: The places at which a bound stops, and takes the worst corner of that node's ends.
        mixed: For each node, how many layers that mix values lie between it and a leaf. Up to one,
            intervals are exact.
        widest: The most values that a bound has weights for at one node. A dense layer needs none
            for the values of a leaf that do not move, so such a leaf does not count.
    """

    def __init__(self, nodes: Sequence[Node], output: int) -> None:
        self.nodes = _leading_to(nodes, output)
        self.sizes = [node.layer.size for node in self.nodes]
        self.leaves: set[int] = set()
        self.mixed: list[int] = []
        readers = Counter(source for node in self.nodes for source in node.inputs)
        self.widest = self.sizes[-1]
        for place, (layer, inputs) in enumerate(self.nodes):
            mixed = max((self.mixed[source] for source in inputs), default=0)
            if isinstance(layer, Relu | Curve) and not mixed:
                # A box stays a box. Lines gain only where the input is also used elsewhere.
                is_leaf = isinstance(layer, Clamp) or readers[inputs[0]] == 1
            else:
                is_leaf = not isinstance(layer, Affine | Bend)
            self.mixed.append(0 if is_leaf else mixed + layer.mixes)
            if is_leaf:
                self.leaves.add(place)
            elif not self.is_dense_on_leaf(place):
                self.widest = max(self.widest, sum(self.sizes[source] for source in inputs))

    @property
    def output(self) -> int:
        return len(self.nodes) - 1

    def is_dense_on_leaf(self, place: int) -> bool:
        layer, inputs = self.nodes[place]
        return isinstance(layer, Dense) and inputs[0] in self.leaves

    def run(self, inputs: Tensor) -> Tensor:
        """The outputs for flat inputs."""
        values = [inputs]
        for layer, sources in self.nodes[1:]:
            values.append(layer.run(side_by_side([values[source] for source in sources])))
        return values[-1]

    def by_input(self, place: int, weights: Tensor) -> list[tuple[int, Tensor]]:
        """Each input of a node, with its part of the last axis of `weights`."""
        inputs = self.nodes[place].inputs
        if len(inputs) == 1:
            return [(inputs[0], weights)]
        parts = weights.split([self.sizes[source] for source in inputs], dim=-1)
        return list(zip(inputs, parts, strict=True))


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=1)


def _leading_to(nodes: Sequence[Node], output: int) -> list[Node]:
    needed = {0, output}
    for place in reversed(range(output + 1)):
        if place in needed:
            needed.update(nodes[place].inputs)
    places = {old: new for new, old in enumerate(sorted(needed))}
    return [
        Node(nodes[old].layer, tuple(places[source] for source in nodes[old].inputs))
        for old in places
    ]
