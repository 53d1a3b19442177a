"""One pass of a box through a graph: the ends of each node, and bounds that go back through them.

Intervals (Gowal et al. 2018) run forwards. CROWN (Zhang et al. 2018) runs backwards: it replaces
each layer by its lines, until only the leaves are left.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vfl_repro.evasion.certificates.curves import Bend, Lines, Lookup, Relu
from vfl_repro.evasion.certificates.graph import Graph, side_by_side
from vfl_repro.evasion.certificates.layers import ENDLESS, Affine, Dense, Ends
from vfl_repro.support.progress import check_time

CHUNK_WEIGHTS = 2**19  # held at one node at a time. It keeps a CPU's caches warm
TILTS = -1  # in a key of `Tuning.settings`, since they serve every node that is bounded

# From a ReLU's place and the weights on its outputs: those on its inputs, and what the bound gains.
Relax = Callable[[int, Tensor], tuple[Tensor, Tensor]]


class Choice(NamedTuple):
    """Some `columns` of a leaf, which take one of the `patterns` or the samples' `own` values."""

    columns: Tensor
    patterns: Tensor
    own: Tensor


@dataclass
class Tuning:
    """What α-CROWN keeps from one pass to the next. Each tensor's first axis is the samples.

    Attributes:
        known: The ends that CROWN found, by node.
        units: For each such node, the values whose ends are found anew.
        settings: From 0 to 1, by the node that is bounded and the one that is relaxed. They are
            the slopes under ReLUs, for each row of the bound, and the tilts of other layers.
    """

    known: dict[int, Ends]
    units: dict[int, Tensor] = field(default_factory=dict)
    settings: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    def setting(self, key: tuple[int, int], start: Tensor) -> Tensor:
        if key not in self.settings:
            self.settings[key] = start.detach().clone().requires_grad_()
        return self.settings[key]


class Propagation:
    """The ends of every node for a (samples, inputs) box.

    Args:
        graph: The model.
        box: Its ends may be infinite.
        tighten: Whether the inputs of layers that bend get CROWN's ends in place of intervals.
        rounding: Whether the bounds also hold for the model as float32 computes it.
        tuning: Of α-CROWN, which takes the place of `tighten`.
        categories: Of the inputs. With these, even with none, the first dense layers take one
            value of each category and one row of each table, and not a mix of several.
    """

    def __init__(
        self,
        graph: Graph,
        box: Ends,
        *,
        tighten: bool = False,
        rounding: bool = True,
        tuning: Tuning | None = None,
        categories: Sequence[Choice] | None = None,
    ) -> None:
        self.graph = graph
        self.rounding = rounding
        self.tuning = tuning
        self.ends = [Ends(*(end.clamp(-ENDLESS, ENDLESS) for end in box)) if rounding else box]
        self.errors: dict[int, Tensor] = {}
        self._choices = {0: categories} if categories else {}
        self._lines: dict[int, Lines] = {}
        self._tightened: dict[int, Tensor] = {}
        self._first_layers: dict[int, tuple[Tensor, Tensor]] = {}
        # 0, or NaN for a sample at which the model may give NaN. It is a part of every bound.
        self._void = 0 * self.ends[0].magnitude.sum(1, keepdim=True)
        straight = set(graph.leaves)  # the nodes that are affine in the leaves
        for place, (layer, inputs) in enumerate(graph.nodes[1:], 1):
            if tighten and isinstance(layer, Bend):
                self._tighten_inputs(place)
            if not rounding and isinstance(layer, Bend):
                self.lines(place)  # which fixes the order in which a training's gradients add up
            self.ends.append(self._intervals(place))
            if tuning and place in tuning.known:
                self._retune(place, tuning)
            if place in self.errors:
                self._void = self._void + 0 * self.ends[place].high.detach().sum(1, keepdim=True)
            if categories is not None and isinstance(layer, Lookup):
                self._choices[place] = self._rows_of(place, layer)
            if isinstance(layer, Affine) and straight.issuperset(inputs):
                straight.add(place)
                if self._choices and isinstance(layer, Dense):
                    self._tighten(place, torch.ones_like(layer.bias, dtype=torch.bool))

    def inputs(self, place: int) -> Ends:
        lows, highs = zip(*(self.ends[at] for at in self.graph.nodes[place].inputs), strict=True)
        return Ends(side_by_side(lows), side_by_side(highs))

    def output_ends(self) -> Ends:
        return Ends(*(end + self._void for end in self.ends[-1]))

    def _intervals(self, place: int) -> Ends:
        layer = self.graph.nodes[place].layer
        inputs = self.inputs(place)
        ends = layer.ends(inputs)
        error = layer.error(inputs) if self.rounding else None
        if error is None:
            return ends
        self.errors[place] = error
        return Ends(ends.low - error, ends.high + error)

    def _rows_of(self, place: int, layer: Lookup) -> list[Choice]:
        """For each code, the rows that it can name in any of the samples."""
        rows = layer.rows(self.inputs(place))
        columns = torch.arange(layer.size, device=rows.device).view(rows.shape[1], -1)
        return [
            Choice(
                own, layer.table[int(spans.min()) : int(spans.max()) + 1], layer.table[spans[:, 0]]
            )
            for own, spans in zip(columns, rows.unbind(1), strict=True)
        ]

    # The ends of hidden nodes

    def loose_nodes(self, place: int) -> Iterator[tuple[int, Tensor | None]]:
        """The nodes whose ends set a bent node's lines, with the looseness of each of their values.

        One that only scales or moves values has none, and follows the nodes that it reads.
        """

        def behind(place: int, looseness: Tensor) -> Iterator[tuple[int, Tensor | None]]:
            for source, part in self.graph.by_input(place, looseness):
                layer = self.graph.nodes[source].layer
                if self.graph.mixed[source] < 2:
                    continue
                if isinstance(layer, Affine) and not layer.mixes:
                    yield from behind(source, layer.pull(part.unsqueeze(1)).squeeze(1).abs())
                    yield source, None
                else:
                    yield source, part

        layer = self.graph.nodes[place].layer
        if isinstance(layer, Bend):
            yield from behind(place, layer.looseness(self.inputs(place)))

    def _tighten_inputs(self, place: int) -> None:
        for source, looseness in self.loose_nodes(place):
            if looseness is None:
                self.ends[source] = self._intervals(source)
            else:
                self._tighten(source, (looseness > 0).any(0))

    def _tighten(self, place: int, wanted: Tensor) -> None:
        """CROWN's ends for the `wanted` values of a node, a chunk of them at a time."""
        done = self._tightened.get(place, torch.zeros_like(wanted))
        self._tightened[place] = done | wanted
        units = (wanted & ~done).nonzero().squeeze(1)
        if not len(units):
            return
        choices = [len(choice.patterns) for each in self._choices.values() for choice in each]
        widest = max(len(self._void) * row_width(self.graph, self.ends[0]), *choices, 1)
        found = []
        for chunk in units.split(max(1, CHUNK_WEIGHTS // (2 * widest))):
            check_time()
            found.append(self._ends_of(place, chunk.unsqueeze(0)))
        old = self.ends[place]
        lows, highs = zip(*found, strict=True)
        low = old.low.index_copy(1, units, side_by_side(lows))
        high = old.high.index_copy(1, units, side_by_side(highs))
        self.ends[place] = old.within(Ends(low, high))

    def _retune(self, place: int, tuning: Tuning) -> None:
        low, high = tuning.known[place]
        if (units := tuning.units.get(place)) is not None:
            found = self._ends_of(place, units)
            low = low.scatter(1, units, found.low)
            high = high.scatter(1, units, found.high)
        self.ends[place] = self.ends[place].within(Ends(low, high))

    def _ends_of(self, place: int, units: Tensor) -> Ends:
        """Of a node's (samples or 1, count) values."""
        layer, inputs = self.graph.nodes[place]
        if isinstance(layer, Dense):  # whose rows are at hand, without a product
            rows = layer.weight[units]
            low, high = self._back(torch.cat([rows, -rows], 1), inputs[0], place).chunk(2, dim=1)
            error = self.errors[place].gather(1, units.expand_as(low))
            return Ends(layer.bias[units] + low - error, layer.bias[units] - high + error)
        rows = self._void.new_zeros(*units.shape, layer.size).scatter(2, units.unsqueeze(2), 1)
        low, high = self._back(torch.cat([rows, -rows], 1), place, place).chunk(2, dim=1)
        return Ends(low, -high)

    # Bounds on (samples or 1, rows, outputs) weights times the outputs. Each is (samples, rows)

    def by_intervals(self, weights: Tensor) -> Tensor:
        """The last affine layers are merged with the weights, which is tighter."""
        return self._back(weights, self.graph.output, bounded=None)

    def by_lines(self, weights: Tensor, relax: Relax | None = None) -> Tensor:
        """CROWN's bound. `relax` takes the place of the ReLUs' lines."""
        return self._back(weights, self.graph.output, len(self.graph.nodes), relax)

    def _back(
        self, weights: Tensor, start: int, bounded: int | None, relax: Relax | None = None
    ) -> Tensor:
        """From the node `start`, on behalf of the node `bounded`. With None, it stops at bends."""
        graph = self.graph
        bound = self._void
        pending = {start: weights}
        on_moving: dict[int, Tensor] = {}  # weights on only those values of a leaf that move
        for place in reversed(range(start + 1)):
            layer, inputs = graph.nodes[place]
            if place in on_moving:
                bound = bound + self._worst_move(place, on_moving[place], pending.pop(place, None))
            if place not in pending:
                continue
            weights = pending.pop(place)
            if place in graph.leaves or (bounded is None and isinstance(layer, Bend)):
                bound = self._at_worst_corner(bound, place, weights)
                continue
            if place in self.errors:
                bound = bound - dot(weights.abs(), self.errors[place])
            if graph.is_dense_on_leaf(place) and not self._choices:
                at_centre, moving_weight = self._first_layer(place)
                bound = bound + dot(weights, at_centre)
                _accumulate(on_moving, inputs[0], weights @ moving_weight)
                continue
            if isinstance(layer, Affine):
                shift = weights @ layer.bias
                weights = layer.pull(weights)
            elif relax and isinstance(layer, Relu):
                weights, shift = relax(place, weights)
            else:
                assert bounded is not None
                weights, shift = self._relax(place, weights, bounded)
            bound = bound + shift
            for source, part in graph.by_input(place, weights):
                _accumulate(pending, source, part)
        return bound

    def _first_layer(self, place: int) -> tuple[Tensor, Tensor]:
        """A dense layer's outputs at the centre of its leaf, and its columns for what moves."""
        if place not in self._first_layers:
            layer, (leaf,) = self.graph.nodes[place]
            assert isinstance(layer, Dense)
            low, high = self.ends[leaf]
            moving_weight = layer.weight[:, moving(self.ends[leaf])]
            self._first_layers[place] = layer.run((high + low) / 2), moving_weight
        return self._first_layers[place]

    def _worst_move(self, place: int, weights: Tensor, on_all: Tensor | None) -> Tensor:
        """Away from a leaf's centre. `on_all` are the weights that other paths have brought."""
        low, high = self.ends[place]
        columns = moving(self.ends[place])
        radius = ((high - low) / 2)[:, columns]
        if on_all is None:
            return -dot(weights.abs(), radius)
        return dot(on_all, (high + low) / 2) - dot((weights + on_all[..., columns]).abs(), radius)

    def _at_worst_corner(self, bound: Tensor, place: int, weights: Tensor) -> Tensor:
        """The bound so far, plus the least that the weights make of a node's values."""
        low, high = self.ends[place]
        choices = self._choices.get(place, ())
        free = weights
        if choices:
            free = weights.index_fill(2, torch.cat([choice.columns for choice in choices]), 0)
        bound = bound + dot(free, (high + low) / 2) - dot(free.abs(), (high - low) / 2)
        for columns, patterns, own in choices:
            part = weights[..., columns]
            bound = bound + dot(part, own).minimum((part @ patterns.T).amin(2))
        return bound

    def lines(self, place: int) -> Lines:
        if place not in self._lines:
            layer = self.graph.nodes[place].layer
            assert isinstance(layer, Bend)
            tilt = self._void.new_full((), 0.5).expand(len(self._void), 2, layer.size)
            if self.tuning and layer.tilts:
                tilt = self.tuning.setting((TILTS, place), tilt)
            self._lines[place] = layer.lines(self.inputs(place), tilt)
        return self._lines[place]

    def _relax(self, place: int, weights: Tensor, bounded: int) -> tuple[Tensor, Tensor]:
        """The weights on a bent layer's inputs, and what its lines add to the bound."""
        lines = self.lines(place)
        lower = lines.lower.unsqueeze(1)
        if self.tuning and lines.free is not None:
            slopes = self.tuning.setting((bounded, place), lower.expand(-1, weights.shape[1], -1))
            lower = torch.where(lines.free.unsqueeze(1), slopes, lower)
        positive = weights.relu()
        negative = weights.clamp(max=0)
        shift = dot(negative, lines.above)
        if lines.below is not None:
            shift = shift + dot(positive, lines.below)
        if lower.shape[2] > weights.shape[2]:
            positive = positive.repeat(1, 1, 2)
            negative = negative.repeat(1, 1, 2)
        pulled = torch.addcmul(positive * lower, negative, lines.upper.unsqueeze(1))
        if lines.sources is not None:
            spread = pulled.new_zeros(*pulled.shape[:2], self.inputs(place).low.shape[1])
            pulled = spread.scatter_add(2, lines.sources.unsqueeze(1).expand_as(pulled), pulled)
        return pulled, shift


def _accumulate(totals: dict[int, Tensor], place: int, weights: Tensor) -> None:
    totals[place] = totals[place] + weights if place in totals else weights


def moving(ends: Ends) -> Tensor:
    """The places of the values that can move in some sample."""
    return (ends.high != ends.low).any(0).nonzero().squeeze(1)


def row_width(graph: Graph, box: Ends) -> int:
    """The most weights that one row of a bound has at a node."""
    return max(graph.widest, len(moving(box)))


def dot(weights: Tensor, values: Tensor) -> Tensor:
    """(samples or 1, rows, size) weights times (samples, size) values."""
    if len(weights) == 1:
        return values @ weights[0].T
    if weights.requires_grad and len(weights) == len(values):
        return _Dot.apply(weights, values)
    return (weights @ values.unsqueeze(2)).squeeze(2)


class _Dot(torch.autograd.Function):
    """With the same gradients. torch takes the weights' by a matrix product that is far slower."""

    @staticmethod
    def forward(context: Any, weights: Tensor, values: Tensor) -> Tensor:
        context.save_for_backward(weights, values)
        return (weights @ values.unsqueeze(2)).squeeze(2)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        weights, values = context.saved_tensors
        column = gradient.unsqueeze(2)
        of_values = (weights.mT @ column).squeeze(2) if values.requires_grad else None
        return column * values.unsqueeze(1), of_values
