"""All that a curious client knows. A label attack receives these types, and nothing else."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ClientView:
    """Rows are in a private random order: the training rows, then some never trained on.

    `gradients` is (epochs, training rows, width), with no epochs if none were sent, and `rounds`
    says in which round each came. `features` (flat, dense or sparse) and the trained bottom's
    `embeddings` cover all rows. `frequencies` are the classes' shares of the training rows.
    """

    gradients: np.ndarray
    rounds: np.ndarray
    features: Any
    embeddings: np.ndarray
    frequencies: np.ndarray
    is_image: bool
    seed: int

    def until(self, epoch: int) -> "ClientView":
        return replace(self, gradients=self.gradients[:epoch], rounds=self.rounds[:epoch])

    def alone(self) -> "ClientView":
        """What the client would have without the federation: its features, and no gradients."""
        return replace(self.until(0), embeddings=self.features)


@dataclass(frozen=True)
class KnownLabels:
    rows: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Guess:
    """`scores` is (rows, classes), for the training rows or for all. A row's highest is its guess.

    Unless `named`, the columns are clusters, which the scoring matches to the classes.
    """

    scores: np.ndarray
    named: bool = True


class LabelAttack(ABC):
    # One that reads gradients is also run on each shorter training, for the curve by epoch.
    reads_gradients = True

    def labels_needed(self, view: ClientView) -> int:
        """For each class. An attack that needs any does not count towards `leak_auc`."""
        return 0

    @abstractmethod
    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess | None:
        """None where the attack does not apply."""

    def guess_at(self, epoch: int, view: ClientView, known: KnownLabels | None) -> Guess | None:
        """The point of the curve at `epoch`, counted from 1."""
        return self.guess(view.until(epoch), known)
