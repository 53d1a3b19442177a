"""What a layer must offer to have a bound, and the affine layers. `curves` has the others.

A layer maps flat (rows, values) tensors. One with several inputs takes them side by side.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vfl_repro.models.winograd import EXTRA_TERMS, amplification

ROUNDING = 2.0**-23  # twice the relative error of one operation in float32
TINY = 1e-30  # added to every magnitude, which covers what underflow loses
LARGEST = 1e30  # a larger value counts as one that may have overflowed
ENDLESS = 1e100  # stands for infinity, and gives 0 when multiplied by 0


class Ends(NamedTuple):
    """The lowest and the highest that each of some (samples, values) can be."""

    low: Tensor
    high: Tensor

    @property
    def magnitude(self) -> Tensor:
        return self.low.abs().maximum(self.high.abs()).detach() + TINY

    def within(self, other: "Ends") -> "Ends":
        return Ends(self.low.maximum(other.low), self.high.minimum(other.high))


class Layer(ABC):
    """It has `size` outputs. If it `mixes` values, intervals lose how its outputs are related."""

    size: int
    mixes = False

    @abstractmethod
    def run(self, values: Tensor) -> Tensor:
        """The outputs in exact arithmetic."""

    def ends(self, inputs: Ends) -> Ends:
        """Of the exact outputs. This default is for a layer that never falls as an input rises."""
        return Ends(self.run(inputs.low), self.run(inputs.high))

    def error(self, inputs: Ends) -> Tensor | None:
        """How far float32 can stray from each exact output. It is NaN where that can give NaN."""
        return None


def unless_overflowing(error: Tensor, *magnitudes: Tensor) -> Tensor:
    """The error, or NaN for the samples in which one of these is too large."""
    for magnitude in magnitudes:
        error = error.masked_fill(magnitude.amax(1, keepdim=True) > LARGEST, torch.nan)
    return error


class Affine(Layer):
    """`apply(x) + bias`, where an output is a sum of `terms` products.

    `bias_size` is the magnitude of what the bias was summed from, if that is more than its own.
    """

    mixes = True

    def __init__(self, bias: Tensor, terms: int, bias_size: Tensor | None = None) -> None:
        self.bias = bias
        self.terms = terms
        self.size = len(bias)
        self.bias_size = (bias.abs() if bias_size is None else bias_size) + TINY

    @abstractmethod
    def apply(self, values: Tensor) -> Tensor:
        """The linear part, without the bias."""

    @abstractmethod
    def spread(self, radius: Tensor) -> Tensor:
        """`apply` with the magnitudes of the weights."""

    @abstractmethod
    def pull(self, weights: Tensor) -> Tensor:
        """(samples, rows, outputs) weights on the outputs as weights on the inputs."""

    def run(self, values: Tensor) -> Tensor:
        return self.apply(values) + self.bias

    def ends(self, inputs: Ends) -> Ends:
        centre = (inputs.high + inputs.low) / 2
        radius = (inputs.high - inputs.low) / 2
        centre = self.run(centre)
        radius = self.spread(radius)
        return Ends(centre - radius, centre + radius)

    def error(self, inputs: Ends) -> Tensor | None:
        """In any order of summation."""
        magnitude = inputs.magnitude
        summed = self.summed(magnitude) + self.bias_size
        return unless_overflowing((self.terms + 4) * ROUNDING * summed, magnitude, summed)

    def summed(self, magnitude: Tensor) -> Tensor:
        """The magnitudes of all the terms that the kernel adds up for each output."""
        return self.spread(magnitude)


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
    """A factor for each value, such as batch norm's in evaluation mode."""

    mixes = False

    def __init__(self, factor: Tensor, bias: Tensor, bias_size: Tensor | None = None) -> None:
        super().__init__(bias, 2, bias_size)
        self.factor = factor

    def apply(self, values: Tensor) -> Tensor:
        return values * self.factor

    def spread(self, radius: Tensor) -> Tensor:
        return radius * self.factor.abs()

    def pull(self, weights: Tensor) -> Tensor:
        return weights * self.factor

    def error(self, inputs: Ends) -> Tensor:
        """An overflow gives infinity, which a clamp can take. Only a factor of 0 gives NaN."""
        magnitude = inputs.magnitude
        summed = self.spread(magnitude) + self.bias_size
        overflown = torch.full_like(self.factor, ENDLESS).masked_fill(self.factor == 0, torch.nan)
        error = (self.terms + 4) * ROUNDING * summed
        return torch.where(summed.maximum(magnitude) > LARGEST, overflown + error, error)


class Gather(Affine):
    """Slices, joins and reorders. An output at the place `width`, past the inputs, is its bias."""

    mixes = False

    def __init__(self, places: Tensor, width: int, bias: Tensor) -> None:
        super().__init__(bias, 0)
        self.places = places
        self.width = width

    def apply(self, values: Tensor) -> Tensor:
        return functional.pad(values, (0, 1))[:, self.places]

    def spread(self, radius: Tensor) -> Tensor:
        return self.apply(radius)

    def pull(self, weights: Tensor) -> Tensor:
        pulled = weights.new_zeros(*weights.shape[:2], self.width + 1)
        return pulled.index_add(2, self.places, weights)[..., :-1]

    def ends(self, inputs: Ends) -> Ends:
        return Layer.ends(self, inputs)

    def error(self, inputs: Ends) -> None:
        return None


class Sum(Affine):
    """Reads its inputs in the shape of the 3-D `factors`, and adds them along the middle axis."""

    def __init__(self, factors: Tensor) -> None:
        groups, terms, length = factors.shape
        super().__init__(factors.new_zeros(groups * length), terms)
        self.factors = factors

    def apply(self, values: Tensor) -> Tensor:
        return (values.unflatten(1, self.factors.shape) * self.factors).sum(2).flatten(1)

    def spread(self, radius: Tensor) -> Tensor:
        return (radius.unflatten(1, self.factors.shape) * self.factors.abs()).sum(2).flatten(1)

    def pull(self, weights: Tensor) -> Tensor:
        return (weights.unflatten(2, (len(self.factors), 1, -1)) * self.factors).flatten(2)

    def summed(self, magnitude: Tensor) -> Tensor:
        # A mean adds before it divides, and the total must not overflow either.
        total = magnitude.unflatten(1, self.factors.shape).sum(2).flatten(1)
        return unless_overflowing(self.spread(magnitude), total)


class Variance(Affine):
    """Layer norm's mean of each group's squared deviations, plus `eps`.

    Its inputs are those squares and then the values themselves, which only set the error: a kernel
    finds the variance in one pass over the values, so its rounding grows with their mean.
    """

    def __init__(self, eps: Tensor, length: int) -> None:
        super().__init__(eps, length)

    def _groups(self, values: Tensor) -> Tensor:
        return values.unflatten(1, (2, self.size, self.terms))

    def apply(self, values: Tensor) -> Tensor:
        return self._groups(values)[:, 0].mean(2)

    def spread(self, radius: Tensor) -> Tensor:
        return self.apply(radius)

    def pull(self, weights: Tensor) -> Tensor:
        pulled = (weights / self.terms).repeat_interleave(self.terms, dim=2)
        return functional.pad(pulled, (0, pulled.shape[2]))

    def summed(self, magnitude: Tensor) -> Tensor:
        return self.apply(magnitude) + 4 * self._groups(magnitude)[:, 1].amax(2).square()


class LinearMap(Affine):
    """A `function(values, weight)` that is linear in both, such as a convolution or a mean-pool.

    It takes a batch of the given `shape` for each sample, whose first axis is nearly always 1.
    """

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

    def _with(self, values: Tensor, weight: Tensor) -> Tensor:
        return self.function(values.reshape(-1, *self.shape[1:]), weight).reshape(len(values), -1)

    def apply(self, values: Tensor) -> Tensor:
        return self._with(values, self.weight)

    def spread(self, radius: Tensor) -> Tensor:
        return self._with(radius, self.weight.abs()).abs()

    def pull(self, weights: Tensor) -> Tensor:
        rows = weights.flatten(0, 1)
        transposed = torch.func.vjp(self.apply, rows.new_zeros(len(rows), *self.shape))[1]
        return transposed(rows)[0].reshape(*weights.shape[:2], -1)


class Winograd(LinearMap):
    """A `SmallMapConv` on a small map, whose kernel adds large terms that mostly cancel."""

    def summed(self, magnitude: Tensor) -> Tensor:
        _, channels, side, _ = self.shape
        maps = magnitude.reshape(-1, channels, side * side)
        products = torch.einsum("oct,sci->soit", self.weight.abs().flatten(2), maps)
        factors = torch.as_tensor(amplification(side)).to(maps)
        summed = torch.einsum("soit,pit->sop", products, factors).reshape(len(magnitude), -1)
        # It sums over the channels alone. A GPU runs the plain kernel, with all the terms.
        share = (channels + EXTRA_TERMS + 4) / (self.terms + 4)
        return (share * summed).maximum(self.spread(magnitude))
