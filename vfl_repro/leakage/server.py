"""All that the server knows. An inversion receives these types and the model, nothing else.

That is the `Setting`, an `Observation` of each round, and the kind of `Distortion` that a defence
causes, but not its random draws.

The seed that an inversion gets is a hash of the run's, and replays none of the workers' batches or
noise. Trying small seeds until one matches would, except for the noise of `sample_clipping`, which
also depends on the images.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vfl_repro.leakage.layouts import Layout, Shape
from vfl_repro.support.cache import digest
from vfl_repro.support.settings import checked, whole_number

ORDER_ERRORS = 4  # standard errors by which an entry must undercut the Gaussian of its rank
LEAST_VARIANCE = 0.01  # in squared steps, since the expected entries are not exact
TAIL = 8  # largest entries, whose errors are far from Gaussian


@dataclass(frozen=True)
class Knowledge:
    """Side knowledge: each column's values in the population, and nothing of how columns relate.

    Args:
        marginals: (draws, features) in [0, 1], with each column shuffled by itself.
        categories: The run of features of each one-hot column.
        is_table: Whether the features are a table's columns, and not pixels.
    """

    marginals: Tensor
    categories: tuple[slice, ...] = ()
    is_table: bool = True


@dataclass(frozen=True)
class Setting:
    """A federation before its first round.

    Args:
        layout: How the workers share the images.
        images: The number of private samples, N.
        batch_size: The number in a round, K.
        shape: Of one sample: (channels, height, width).
        classes: The number of classes.
        labels_given: Whether the server is told each batch's labels.
        seed: Of the weights, the batches and the defence's draws.
        knowledge: What the server knows of the population, if anything.
    """

    layout: Layout
    images: int
    batch_size: int
    shape: Shape
    classes: int
    labels_given: bool = False
    seed: int = 0
    knowledge: Knowledge | None = None

    def __post_init__(self) -> None:
        for name in ("images", "batch_size"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), low=1))
        checked("labels_given", self.labels_given, bool)
        self.layout.check(self.images, self.batch_size)
        self.layout.part_shape(self.shape)  # refuses a shape that cannot be tiled

    def public(self) -> "Setting":
        """What an inversion is handed. Its seed, a hash, replays none of the workers' draws."""
        return replace(self, seed=int(digest("the server's seed", self.seed)[:15], 16))

    @property
    def part_shape(self) -> Shape:
        return self.layout.part_shape(self.shape)

    @property
    def epoch_rounds(self) -> int:
        return math.ceil(self.images / self.batch_size)


def batch_in_order(setting: Setting, number: int) -> Tensor:
    """The indices of that round if the batches came in order: the guess when they are hidden."""
    first = number * setting.batch_size
    return torch.arange(first, first + setting.batch_size) % setting.images


class Distortion:
    """Unbiased noise of one size on every entry. It stands for any defence that says no more."""

    censors = False  # whether each entry is either exact or tells next to nothing
    varies = False  # whether an entry's noise depends on its true value

    def weights(self, sent: Tensor) -> Tensor:
        """How far to trust a matrix's entries: (rows, 1), or 0 and 1 for each if it `censors`."""
        return sent.new_ones(len(sent), 1)

    def weights_near(self, sent: Tensor, expected: Tensor) -> Tensor:
        """A weight for each entry, if it `varies`. `expected` predicts some of the rows."""
        return torch.ones_like(expected)


class Rounded(Distortion):
    """An entry lies within one step of what was sent. The nearer to a level, the less it varies."""

    varies = True

    def __init__(self, levels: int) -> None:
        self.levels = levels

    def weights(self, sent: Tensor) -> Tensor:
        step = self._step(sent)
        moved = (sent.abs() / step).clamp(max=1).mean(1, keepdim=True)
        return 1 / (step.square() * (moved / (1 + 5 * moved) + LEAST_VARIANCE))

    def weights_near(self, sent: Tensor, expected: Tensor) -> Tensor:
        step = self._step(sent)
        share = (expected / step).abs_().frac_()
        variance = torch.addcmul(share, share, share, value=-1).add_(LEAST_VARIANCE)
        return variance.mul_(step.square()).reciprocal_()

    def _step(self, sent: Tensor) -> Tensor:
        return (sent.abs().max() / self.levels).clamp(min=1e-12)


class Pruned(Distortion):
    """An entry is exact, or lies below the smallest that was sent."""

    censors = True

    def weights(self, sent: Tensor) -> Tensor:
        return (sent != 0).to(sent)


class Capped(Distortion):
    """An entry is exact, or was cut to the entry of its rank in a Gaussian vector."""

    censors = True

    def weights(self, sent: Tensor) -> Tensor:
        sizes = sent.abs()
        ranked = torch.from_numpy(np.sort(sizes.cpu().numpy(), axis=None))
        count = len(ranked)
        ranks = torch.linspace(0, count - 1, min(count, 512)).long()
        # The size that a Gaussian vector has at each rank, and its standard error.
        share = (ranks + 1) / (count + 1)
        gaussian = torch.special.ndtri((1 + share) / 2)
        density = (2 / torch.pi) ** 0.5 * (-gaussian.square() / 2).exp()
        error = (share * (1 - share) / count).sqrt() / density
        # No entry exceeds its cap, so this bounds the Gaussian's scale from below.
        bounds = ranked[ranks] / (gaussian + ORDER_ERRORS * error)
        scale = torch.where(count - ranks > TAIL, bounds, 0).max()
        lowest_caps = scale * (gaussian - ORDER_ERRORS * error)
        below = ranked[ranks[1:]] < lowest_caps[:-1]
        if not below.any():
            return (sizes == 0).to(sent)
        # The longest run of ranks that stay below their caps.
        runs = (~below).cumsum(0)
        longest = (below & (runs == runs[below].mode().values)).nonzero()[:, 0]
        low = float(ranked[ranks[longest[0]]])
        high = float(ranked[ranks[longest[-1] + 1]])
        return ((sizes == 0) | ((sizes >= low) & (sizes <= high))).to(sent)


@dataclass(frozen=True)
class Observation:
    """What the server sees of one round.

    Args:
        round: Its number, from 0.
        gradients: Of the batch's mean loss, by parameter name.
        indices: The samples in the batch, or None if a defence hides them.
        labels: Their classes, or None unless they are given.
        distortion: What the server knows of a defence that changes the gradients.
    """

    round: int
    gradients: dict[str, Tensor]
    indices: Tensor | None
    labels: Tensor | None
    distortion: Distortion | None = None
