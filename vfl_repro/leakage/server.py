"""All that the server knows. An inversion receives these types and the model, nothing else."""

from dataclasses import dataclass, replace

from torch import Tensor

from vfl_repro.errors import require_flag, require_int
from vfl_repro.federation.layouts import Layout, Shape
from vfl_repro.leakage.distortion import Distortion
from vfl_repro.support.cache import digest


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
