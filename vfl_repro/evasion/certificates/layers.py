"""The layers that have a bound. Each maps flat (rows, values) tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

ROUNDING = 2.0**-23  # twice the relative error of one operation in float32


class Affine(ABC):
    """`apply(x) + bias`, where an output is a sum of `terms` products.

    `bias_size` is the magnitude of what the bias was summed from, if that is more than its own.
    """

    def __init__(self, bias: Tensor, terms: int, bias_size: Tensor | None = None) -> None:
        self.bias = bias
        self.terms = terms
        self.size = len(bias)
        self.bias_size = bias.abs() if bias_size is None else bias_size

    @abstractmethod
    def apply(self, values: Tensor) -> Tensor:
        """The linear part, without the bias."""

    @abstractmethod
    def spread(self, radius: Tensor) -> Tensor:
        """`apply` with the magnitudes of the weights."""

    @abstractmethod
    def pull(self, weights: Tensor) -> Tensor:
        """(samples, rows, outputs) weights on the outputs as weights on the inputs."""

    def error(self, magnitude: Tensor) -> Tensor:
        """How far float32 can stray from the true output, in any order of summation."""
        return (self.terms + 4) * ROUNDING * (self.spread(magnitude) + self.bias_size)


class Dense(Affine):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__(bias, weight.shape[1])
        self.weight = weight
        self._magnitudes = weight.abs()

    def apply(self, values: Tensor) -> Tensor:
        return values @ self.weight.T

    def spread(self, radius: Tensor) -> Tensor:
        return radius @ self._magnitudes.T

    def pull(self, weights: Tensor) -> Tensor:
        return weights @ self.weight


class Scale(Affine):
    """A factor for each value, such as batch norm's in evaluation mode. It loosens no bound."""

    def __init__(self, factor: Tensor, bias: Tensor, bias_size: Tensor | None = None) -> None:
        super().__init__(bias, 2, bias_size)
        self.factor = factor

    def apply(self, values: Tensor) -> Tensor:
        return values * self.factor

    def spread(self, radius: Tensor) -> Tensor:
        return radius * self.factor.abs()

    def pull(self, weights: Tensor) -> Tensor:
        return weights * self.factor


class LinearMap(Affine):
    """Any `function(values, weight)` that is linear in both: a convolution, a mean, a shuffle."""

    def __init__(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        shape: tuple[int, ...],
        weight: Tensor,
        bias: Tensor,
        terms: int,
    ) -> None:
        super().__init__(bias, terms)
        self.function = function
        self.shape = shape
        self.weight = weight

    def apply(self, values: Tensor) -> Tensor:
        return self.function(values.reshape(-1, *self.shape), self.weight).flatten(1)

    def spread(self, radius: Tensor) -> Tensor:
        return self.function(radius.reshape(-1, *self.shape), self.weight.abs()).flatten(1)

    def pull(self, weights: Tensor) -> Tensor:
        rows = weights.flatten(0, 1)
        transposed = torch.func.vjp(self.apply, rows.new_zeros(len(rows), *self.shape))[1]
        return transposed(rows)[0].reshape(*weights.shape[:2], -1)


class Lines(NamedTuple):
    """`lower * x <= output <= upper * x + shift`, where x is the input at `sources`.

    Where `free`, any `lower` from 0 to 1 holds.
    """

    lower: Tensor
    upper: Tensor
    shift: Tensor
    free: Tensor | None = None
    sources: Tensor | None = None


def _chord(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The slope and shift of the lowest line above ReLU from `low` to `high`."""
    crosses = (low < 0) & (high > 0)
    slope = torch.where(crosses, high / torch.where(crosses, high - low, 1), (low >= 0).to(low))
    return slope, torch.where(crosses, -low * slope, 0)


class Relu:
    def __init__(self, size: int) -> None:
        self.size = size

    def apply(self, values: Tensor) -> Tensor:
        return values.relu()

    def lines(self, low: Tensor, high: Tensor) -> Lines:
        crosses = (low < 0) & (high > 0)
        upper, shift = _chord(low, high)
        return Lines(torch.where(crosses, (high > -low).to(low), upper), upper, shift, crosses)


class MaxPool:
    """`windows` is (outputs, places): the inputs of which each output is the largest."""

    def __init__(self, windows: Tensor) -> None:
        self.windows = windows
        self.size = len(windows)

    def apply(self, values: Tensor) -> Tensor:
        return values[:, self.windows].amax(2)

    def lines(self, low: Tensor, high: Tensor) -> Lines:
        """In the input x with the highest floor: x <= max <= r + relu(x - r), r the others' top."""
        outputs = torch.arange(self.size, device=low.device)
        sources = self.windows[outputs, low[:, self.windows].argmax(2)]
        floor = low.gather(1, sources)
        ceiling = high.gather(1, sources)
        others = self.windows != sources.unsqueeze(2)
        rival = torch.where(others, high[:, self.windows], floor.unsqueeze(2)).amax(2)
        slope, shift = _chord(floor - rival, ceiling - rival)
        return Lines(torch.ones_like(slope), slope, shift + (1 - slope) * rival, sources=sources)


Layer = Affine | Relu | MaxPool
