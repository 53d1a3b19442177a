"""All that a curious client knows. A label attack receives these types, and nothing else."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ClientView:
    """What a client holds after the training.

    Rows are in a private random order: the training rows, then some that were never trained on.

    Args:
        gradients: Those that it received, (epochs, training rows, width). There are no epochs if
            none were sent.
        rounds: In which round each gradient came, (epochs, training rows).
        features: Its own, of all rows: (rows, features), dense or sparse.
        embeddings: What its trained bottom makes of them, (rows, width).
        frequencies: The classes' shares of the training rows.
        is_image: Whether the features are pixels.
        seed: For the attack's own random draws.
    """

    gradients: np.ndarray
    rounds: np.ndarray
    features: Any
    embeddings: np.ndarray
    frequencies: np.ndarray
    is_image: bool
    seed: int

    @property
    def classes(self) -> int:
        return len(self.frequencies)

    @property
    def training_rows(self) -> int:
        return self.rounds.shape[1]

    def until(self, epoch: int) -> "ClientView":
        """With the gradients of only the first epochs."""
        return replace(self, gradients=self.gradients[:epoch], rounds=self.rounds[:epoch])

    def alone(self) -> "ClientView":
        """What the client would have without the federation: its features, and no gradients."""
        return replace(self.until(0), embeddings=self.features)


@dataclass(frozen=True)
class KnownLabels:
    """The few labels that an attack has asked for.

    Args:
        rows: Training rows, as the view numbers them.
        labels: Their classes, numbered from 0.
    """

    rows: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Guess:
    """What a label attack answers.

    Args:
        scores: (rows, classes), for the training rows or for all. A row's highest is its guess.
        named: False if the columns are clusters, which the scoring then matches to the classes.
    """

    scores: np.ndarray
    named: bool = True


class LabelAttack(ABC):
    """The base of an attack by which a client infers the labels.

    Attributes:
        reads_gradients: If so, it is skipped where none were sent, and also run on each shorter
            training, for the curve by epoch.
        is_slow: If so, it gets a curve only where it is the strongest attack.
    """

    reads_gradients = True
    is_slow = False

    def labels_needed(self, view: ClientView) -> int:
        """For each class. An attack that needs any does not count towards `leak_auc`."""
        return 0

    @abstractmethod
    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess | None:
        """The labels, or None where the attack does not apply.

        Args:
            view: What the client holds.
            known: The labels that `labels_needed` asks for, or None.
        """

    def guess_at(self, epoch: int, view: ClientView, known: KnownLabels | None) -> Guess | None:
        """The point of the curve at `epoch`, counted from 1."""
        return self.guess(view.until(epoch), known)
