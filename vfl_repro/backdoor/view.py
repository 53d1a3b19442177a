"""All that a client knows while it cheats. A backdoor attack receives these, and nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Generator, Tensor


@dataclass(frozen=True)
class PartyView:
    """What the client holds before the training. Rows are numbered in a private random order.

    Args:
        features: Its own, of the training rows: (rows, features), dense or sparse.
        columns: The places among those features of each column. A category has several.
        is_image: Whether the features are pixels.
        known: The rows that it knows to be of the target class.
        budget: How many rows it may alter, over the whole training.
        alters: What `poison` gets and the trigger changes: "embedding" or "features".
        classes: Their number.
        epochs: Of the training.
        generator: For the attack's random draws.
    """

    features: Any
    columns: Sequence[Sequence[int]]
    is_image: bool
    known: Tensor
    budget: int
    alters: Literal["embedding", "features"]
    classes: int
    epochs: int
    generator: Generator

    @property
    def rows(self) -> int:
        return self.features.shape[0]


@dataclass(frozen=True)
class Trigger:
    """A change to a client's embedding, or to its flattened features.

    Args:
        shift: Is added to each row, times a strength.
        cells: Replace the row's own values first, wherever they are not NaN.
    """

    shift: Tensor | None = None
    cells: Tensor | None = None

    def on(self, values: Tensor, strength: float = 1.0) -> Tensor:
        """(rows, width) values with the trigger."""
        if self.cells is not None:
            cells = self.cells.to(values)
            values = torch.where(cells.isnan(), values, cells)
        if self.shift is not None:
            values = values + strength * self.shift.to(values)
        return values


class BackdoorAttack(ABC):
    """The base of an attack that plants a trigger in training. Its tensors are on the CPU.

    Attributes:
        view: What the client holds. `begin` sets it.
        trigger: What to apply at prediction time. Set it before the training ends.
        alters_target_rows: Whether it means to alter only rows of the target class. If it then
            misses that class, its success is withheld.
    """

    view: PartyView
    trigger: Trigger | None = None
    alters_target_rows = True

    def begin(self, view: PartyView) -> None:
        """Called once, before the training."""
        self.view = view

    @abstractmethod
    def poison(self, epoch: int, rows: Tensor, values: Tensor) -> Tensor:
        """What to use in place of a batch's honest values.

        Args:
            epoch: Counted from 0.
            rows: The batch's rows, as the view numbers them.
            values: Their embeddings or features, (rows, width). Features are moved to the nearest
                valid values afterwards.
        """

    def hear(self, epoch: int, rows: Tensor, gradients: Tensor) -> None:  # noqa: B027
        """Called with the (rows, width) gradients that come down for a batch, if any do."""
