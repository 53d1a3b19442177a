"""The layers that are not affine, and the lines between which each of them stays."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vfl_repro.evasion.certificates.layers import ROUNDING, TINY, Ends, Layer, unless_overflowing

POINTS = 8  # of a curve, from whose secants the slopes of its lines are chosen
NARROW = 1e-6  # a range that gets level lines
# The grid of a smooth activation. Beyond it each is straight to within 1e-9.
GRID_END = 24
GRID_STEP = 2.0**-10
# Covers the few last places that a kernel gets wrong, and the 3e-7 that the grid can miss.
SMOOTH_ERROR = 32 * ROUNDING
LARGEST_CODE = 2.0**31 - 1


class Lines(NamedTuple):
    """`lower * x + below <= output <= upper * x + above`, each part (samples, outputs).

    x is the input at the output's place, or else at `sources`. For a layer of two inputs the slopes
    are twice as long, and both products are added. Where `free`, any `lower` from 0 to 1 holds.
    """

    lower: Tensor
    upper: Tensor
    below: Tensor | None
    above: Tensor
    free: Tensor | None = None
    sources: Tensor | None = None


class Bend(Layer):
    """A layer with lines. If it `tilts`, each of its two lines has a setting from 0 to 1."""

    tilts = False

    @abstractmethod
    def lines(self, inputs: Ends, tilt: Tensor) -> Lines:
        """They hold for the exact outputs, whatever the (samples, 2, outputs) `tilt` is."""

    def looseness(self, inputs: Ends) -> Tensor:
        """For each input, how much its lines stand to gain from narrower ends."""
        return inputs.high - inputs.low


def _chord(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The slope and shift of the lowest line above ReLU from `low` to `high`."""
    crosses = (low < 0) & (high > 0)
    slope = torch.where(crosses, high / torch.where(crosses, high - low, 1), (low >= 0).to(low))
    return slope, torch.where(crosses, -low * slope, 0)


class Relu(Bend):
    def __init__(self, size: int) -> None:
        self.size = size

    def run(self, values: Tensor) -> Tensor:
        return values.relu()

    def lines(self, inputs: Ends, tilt: Tensor) -> Lines:
        low, high = inputs
        crosses = (low < 0) & (high > 0)
        upper, above = _chord(low, high)
        lower = torch.where(crosses, (high > -low).to(low), upper)
        return Lines(lower, upper, None, above, free=crosses)

    def looseness(self, inputs: Ends) -> Tensor:
        return _chord(*inputs)[1]


class MaxPool(Bend):
    """`windows` is (outputs, places): the inputs of which each output is the largest."""

    def __init__(self, windows: Tensor) -> None:
        self.windows = windows
        self.size = len(windows)

    def run(self, values: Tensor) -> Tensor:
        return values[:, self.windows].amax(2)

    def lines(self, inputs: Ends, tilt: Tensor) -> Lines:
        """In the input x with the highest floor: x <= max <= r + relu(x - r), r the others' top."""
        low, high = inputs
        outputs = torch.arange(self.size, device=low.device)
        sources = self.windows[outputs, low[:, self.windows].argmax(2)]
        floor = low.gather(1, sources)
        ceiling = high.gather(1, sources)
        others = self.windows != sources.unsqueeze(2)
        rival = torch.where(others, high[:, self.windows], floor.unsqueeze(2)).amax(2)
        slope, shift = _chord(floor - rival, ceiling - rival)
        above = shift + (1 - slope) * rival
        return Lines(torch.ones_like(slope), slope, None, above, sources=sources)


class Curve(Bend):
    """A function f of each value.

    A line of any slope holds once it is moved to the extreme of f(x) - slope * x. That lies at an
    end of the range, or where the slope of f passes the line's.
    """

    tilts = True

    @abstractmethod
    def turns(self, slope: Tensor) -> list[Tensor]:
        """Points among which are all those where the slope of f passes `slope`."""

    def _extremes(self, inputs: Ends, slope: Tensor) -> Ends:
        turns = [turn.clamp(*inputs) for turn in self.turns(slope.detach())]
        points = torch.stack([*inputs, *turns])
        heights = self.run(points) - slope * points
        return Ends(heights.amin(0), heights.amax(0))

    def ends(self, inputs: Ends) -> Ends:
        return self._extremes(inputs, torch.zeros_like(inputs.low))

    def lines(self, inputs: Ends, tilt: Tensor) -> Lines:
        low, high = inputs
        points = low.lerp(high, torch.linspace(0, 1, POINTS).to(low).view(-1, 1, 1))
        left, right = points.chunk(2)
        on_left, on_right = self.run(points).chunk(2)
        wide = high - low > NARROW
        runs = torch.where(wide, right - left.unsqueeze(1), 1)
        secants = wide * (on_right - on_left.unsqueeze(1)) / runs
        lower = _slope_below(secants, tilt[:, 0])
        upper = -_slope_below(-secants, tilt[:, 1])
        below = self._extremes(inputs, lower).low
        above = self._extremes(inputs, upper).high
        return Lines(lower, upper, below, above)


def _slope_below(secants: Tensor, tilt: Tensor) -> Tensor:
    """Of a curve's convex hull, further right as `tilt` grows. At 0.5 its line leaves least room.

    `secants[i, j]` joins point i of the curve's left half to point j of its right half.
    """
    least = secants.amin(1)
    middle = least.amax(0)
    towards = torch.where(tilt < 0.5, middle - least[0], secants[:, -1].amax(0) - middle)
    return middle + (2 * tilt - 1) * towards


class Clamp(Curve):
    """Either end may be infinite."""

    def __init__(self, floor: Tensor, ceiling: Tensor) -> None:
        self.floor = floor
        self.ceiling = ceiling
        self.size = len(floor)

    def run(self, values: Tensor) -> Tensor:
        return values.clamp(self.floor, self.ceiling)

    def turns(self, slope: Tensor) -> list[Tensor]:
        return [self.floor.expand_as(slope), self.ceiling.expand_as(slope)]

    def ends(self, inputs: Ends) -> Ends:
        return Layer.ends(self, inputs)


class Smooth(Curve):
    """`function(x, **settings)`, whose slope has at most one peak and one trough.

    Its second derivative and its distance from 0 or x must be within about `height`. One that is
    `bounded` takes infinity too.
    """

    def __init__(
        self,
        size: int,
        function: Callable[..., Tensor],
        *,
        bounded: bool = False,
        height: float = 1.0,
        **settings: Any,
    ) -> None:
        self.size = size
        self.function = function
        self.bounded = bounded
        self.height = height
        self.settings = settings

    def run(self, values: Tensor) -> Tensor:
        return self.function(values, **self.settings)

    def turns(self, slope: Tensor) -> list[Tensor]:
        turns = []
        for start, sign, slopes in _stretches(self.function, **self.settings):
            steps = torch.searchsorted(slopes.to(slope), (sign * slope).contiguous())
            turns.append(start + GRID_STEP * steps.to(slope))
        return turns

    def error(self, inputs: Ends) -> Tensor:
        if self.bounded:
            return torch.full_like(inputs.low, SMOOTH_ERROR * self.height)
        magnitude = self.height * (1 + inputs.magnitude)
        return unless_overflowing(SMOOTH_ERROR * magnitude, magnitude)


@cache
def _stretches(function: Callable[..., Tensor], **settings: Any) -> list[tuple[float, int, Tensor]]:
    """The parts of the grid on which the slope only rises or only falls.

    Each has its first point, 1 or -1 for its direction, and that times the slope of each step.
    """
    grid = torch.arange(-GRID_END, GRID_END + GRID_STEP, GRID_STEP, dtype=torch.float64)
    slopes = function(grid, **settings).diff() / GRID_STEP
    limits = sorted({0, int(slopes.argmin()), int(slopes.argmax()), len(slopes) - 1})
    stretches = []
    for first, last in pairwise(limits):
        sign = 1 if slopes[last] >= slopes[first] else -1
        rising = (sign * slopes[first : last + 1]).cummax(0).values  # whatever rounding does
        stretches.append((float(grid[first]), sign, rising))
    return stretches


class Square(Curve):
    def __init__(self, size: int) -> None:
        self.size = size

    def run(self, values: Tensor) -> Tensor:
        return values.square()

    def turns(self, slope: Tensor) -> list[Tensor]:
        return [slope / 2]

    def error(self, inputs: Ends) -> Tensor:
        magnitude = inputs.magnitude.square() + TINY
        return unless_overflowing(4 * ROUNDING * magnitude, magnitude)


class InverseRoot(Curve):
    """Of inputs that are known never to be below `floor`."""

    def __init__(self, size: int, floor: float = 0.0) -> None:
        self.size = size
        self.floor = floor

    def run(self, values: Tensor) -> Tensor:
        return values.rsqrt()

    def turns(self, slope: Tensor) -> list[Tensor]:
        return [(-2 * slope).clamp(min=TINY) ** (-2 / 3)]

    def _possible(self, inputs: Ends) -> Ends:
        return Ends(*(end.clamp(min=self.floor) for end in inputs))

    def ends(self, inputs: Ends) -> Ends:
        low, high = self._possible(inputs)
        return Ends(self.run(high), self.run(low))

    def lines(self, inputs: Ends, tilt: Tensor) -> Lines:
        return super().lines(self._possible(inputs), tilt)

    def error(self, inputs: Ends) -> Tensor:
        low = self._possible(inputs).low.detach()
        return unless_overflowing(8 * ROUNDING * self.run(low), 1 / low, inputs.magnitude)


class Product(Bend):
    """Of two inputs, value by value, between McCormick's planes."""

    mixes = True
    tilts = True

    def __init__(self, size: int) -> None:
        self.size = size

    def run(self, values: Tensor) -> Tensor:
        return values[:, : self.size] * values[:, self.size :]

    def ends(self, inputs: Ends) -> Ends:
        firsts, seconds = torch.stack(inputs).chunk(2, dim=2)
        corners = (firsts.unsqueeze(1) * seconds).flatten(0, 1)
        return Ends(corners.amin(0), corners.amax(0))

    def lines(self, inputs: Ends, tilt: Tensor) -> Lines:
        first_low, second_low = inputs.low.chunk(2, dim=1)
        first_high, second_high = inputs.high.chunk(2, dim=1)

        def tangent(first: Tensor, second: Tensor) -> Tensor:
            """The plane that touches at a corner: its two slopes and its shift."""
            return torch.stack([second, first, -first * second], dim=1)

        under = tangent(first_low, second_low).lerp(tangent(first_high, second_high), tilt[:, :1])
        over = tangent(first_low, second_high).lerp(tangent(first_high, second_low), tilt[:, 1:])
        return Lines(under[:, :2].flatten(1), over[:, :2].flatten(1), under[:, 2], over[:, 2])

    def error(self, inputs: Ends) -> Tensor:
        magnitude = self.run(inputs.magnitude) + TINY
        return unless_overflowing(4 * ROUNDING * magnitude, magnitude, inputs.magnitude)


class Truncation(Layer):
    """A cast to whole numbers. It has no lines, so a bound starts afresh from its ends."""

    def __init__(self, size: int) -> None:
        self.size = size

    def run(self, values: Tensor) -> Tensor:
        return values.trunc()

    def error(self, inputs: Ends) -> Tensor:
        too_large = inputs.magnitude > LARGEST_CODE
        return torch.zeros_like(inputs.low).masked_fill(too_large, torch.nan)


class Lookup(Layer):
    """The rows of an embedding `table` for some `codes`. It has no lines either."""

    def __init__(self, table: Tensor, codes: int) -> None:
        self.table = table
        self.size = codes * table.shape[1]

    def run(self, values: Tensor) -> Tensor:
        return self.table[values.round().long()].flatten(1)

    def rows(self, inputs: Ends) -> Tensor:
        """(samples, codes, 2): the first and the last row that each code can name."""
        rows = torch.stack([inputs.low.ceil(), inputs.high.floor()], dim=2).nan_to_num()
        return rows.clamp(0, len(self.table) - 1).long().sort(2).values

    def ends(self, inputs: Ends) -> Ends:
        spans, places = self.rows(inputs).flatten(0, 1).unique(dim=0, return_inverse=True)
        parts = [self.table[first : last + 1] for first, last in spans.tolist()]
        low = torch.stack([part.amin(0) for part in parts])[places]
        high = torch.stack([part.amax(0) for part in parts])[places]
        return Ends(low.view(-1, self.size), high.view(-1, self.size))


class Softmax(Layer):
    """It keeps the order of the classes, so it may end a top. Elsewhere it has no bound."""

    def __init__(self, size: int, name: str) -> None:
        self.size = size
        self.name = name

    def run(self, values: Tensor) -> Tensor:
        return values.softmax(1) if self.name == "softmax" else values.log_softmax(1)
