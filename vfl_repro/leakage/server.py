"""All that the server knows. An inversion receives these types and the model, nothing else.

What the server can tell of a defended gradient from knowing the defence, but not its draws.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vfl_repro.errors import require_flag, require_int
from vfl_repro.leakage.layouts import Layout, Shape
from vfl_repro.support.cache import digest

ORDER_ERRORS = 4  # standard errors by which an entry must undercut the Gaussian of its rank
LEAST_VARIANCE = 0.01  # in squared steps, since the expected entries are not exact
TAIL = 8  # largest entries, whose errors are far from Gaussian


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
        share = (ranks + 1) / (count + 1)
        gaussian = torch.special.ndtri((1 + share) / 2)
        density = (2 / torch.pi) ** 0.5 * (-gaussian.square() / 2).exp()
        error = (share * (1 - share) / count).sqrt() / density
        # No entry exceeds its cap, so this bounds the Gaussian's scale from below.
        scale = (ranked[ranks] / (gaussian + ORDER_ERRORS * error) * (count - ranks > TAIL)).max()
        below = ranked[ranks[1:]] < scale * (gaussian - ORDER_ERRORS * error)[:-1]
        if not below.any():
            return (sizes == 0).to(sent)
        # The longest run of ranks that stay below their caps.
        runs = (~below).cumsum(0)
        first, last = (below & (runs == runs[below].mode().values)).nonzero()[[0, -1], 0]
        low = float(ranked[ranks[first]])
        high = float(ranked[ranks[last + 1]])
        return ((sizes == 0) | ((sizes >= low) & (sizes <= high))).to(sent)


@dataclass(frozen=True)
class Knowledge:
    """Side knowledge: each column's values in the population, and nothing of how columns relate.

    `marginals` is (draws, features) in [0, 1], with each column shuffled by itself. `categories`
    has the run of features of each one-hot column.
    """

    marginals: Tensor
    categories: tuple[slice, ...] = ()
    is_table: bool = True


@dataclass(frozen=True)
class Setting:
    """A federation before its first round. `shape` is (channels, height, width)."""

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
            object.__setattr__(self, name, require_int(name, getattr(self, name), 1))
        require_flag("labels_given", self.labels_given)
        self.layout.check(self.images, self.batch_size)
        self.layout.part_shape(self.shape)

    def public(self) -> "Setting":
        """What an inversion is handed. Its seed, a hash, replays none of the workers' draws."""
        return replace(self, seed=int(digest("the server's seed", self.seed)[:15], 16))

    @property
    def part_shape(self) -> Shape:
        return self.layout.part_shape(self.shape)

    @property
    def epoch_rounds(self) -> int:
        return -(-self.images // self.batch_size)


@dataclass(frozen=True)
class Observation:
    """One round, numbered from 0: the gradient of the batch's mean loss, by parameter name.

    `indices` is None if a defence hides them, and `labels` is None unless they are given.
    `distortion` is what the server knows of a defence that changes the gradients.
    """

    round: int
    gradients: dict[str, Tensor]
    indices: Tensor | None
    labels: Tensor | None
    distortion: Distortion | None = None
