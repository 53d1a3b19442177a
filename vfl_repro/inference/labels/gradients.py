"""Attacks on the gradients. Each reads one epoch's, or joins a row's from all of them."""

import copy
from abc import abstractmethod

import numpy as np

from vfl_repro.errors import require_choice, require_int
from vfl_repro.inference.labels import geometry
from vfl_repro.inference.labels.view import ClientView, Guess, KnownLabels, LabelAttack


def joined(gradients: np.ndarray, rounds: np.ndarray, scale: str) -> np.ndarray:
    """(rows, epochs · width), each gradient divided by its own norm or by its batch's typical one.

    The second keeps how large a gradient is, and evens out noise that is set batch by batch.
    """
    epochs, rows, width = gradients.shape
    result = np.empty((rows, epochs, width), dtype=np.float32)
    for epoch, (values, batches) in enumerate(zip(gradients, rounds, strict=True)):
        if scale == "sample":
            result[:, epoch] = geometry.unit(values)
        else:
            squares = np.einsum("rw,rw->r", values, values, dtype=np.float64)
            batches = batches - batches.min()
            typical = np.bincount(batches, squares)[batches] / np.bincount(batches)[batches]
            result[:, epoch] = values / np.sqrt(typical + 1e-300)[:, None]
    return result.reshape(rows, -1)


class GradientAttack(LabelAttack):
    """Reads `epoch`, counted from 1, or with None all epochs."""

    def __init__(self, epoch: int | None = None, scale: str = "sample") -> None:
        self.epoch = None if epoch is None else require_int("A label attack's epoch", epoch, 1)
        self.scale = require_choice("A label attack's scale", scale, ("sample", "batch"))

    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess | None:
        if not len(view.gradients):
            return None
        last = min(self.epoch or len(view.gradients), len(view.gradients))
        read = slice(last - 1 if self.epoch else 0, last)
        return self.read(joined(view.gradients[read], view.rounds[read], self.scale), view)

    def guess_at(self, epoch: int, view: ClientView, known: KnownLabels | None) -> Guess | None:
        moved = copy.copy(self)
        moved.epoch = self.epoch and epoch
        return moved.guess(view.until(epoch), known)

    @abstractmethod
    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        """`rows` are the gradients, scaled and joined. They may be overwritten."""


class Norm(GradientAttack):
    """Of two classes, the rarer has the larger gradients (Li et al., ICLR 2022)."""

    def __init__(self, epoch: int | None = None) -> None:
        super().__init__(epoch, "batch")

    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        if len(view.frequencies) != 2:
            return None
        return geometry.ranked(np.sqrt(np.einsum("rw,rw->r", rows, rows)), view.frequencies)


class Direction(GradientAttack):
    """Two classes' gradients point opposite ways along the top singular direction."""

    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        if len(view.frequencies) != 2:
            return None
        return geometry.sided(geometry.components(rows, 1, view.seed)[:, 0], view.frequencies)


class Clusters(GradientAttack):
    """K classes' gradients point K ways, in a space of K − 1 dimensions."""

    def read(self, rows: np.ndarray, view: ClientView) -> Guess:
        classes = len(view.frequencies)
        points = geometry.components(rows, classes - 1, view.seed)
        if classes == 2:
            return Guess(np.hstack([points, -points]), named=False)
        return geometry.clustered(geometry.unit(points), classes, view.seed)


class Axes(GradientAttack):
    """Clusters, for noise that may turn a gradient round but keeps its axis, as max-norm's does."""

    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        classes = len(view.frequencies)
        if classes == 2:
            return None  # both lie on one axis
        by_epoch = rows.reshape(len(rows), -1, view.gradients.shape[2]).swapaxes(0, 1)
        so_far = np.zeros_like(by_epoch[0])
        for gradients in by_epoch:
            gradients[np.einsum("rw,rw->r", gradients, so_far) < 0] *= -1
            so_far += gradients
        points = geometry.unit(geometry.components(rows, classes - 1, view.seed))
        return geometry.clustered_by_axis(points, classes, view.seed)


class Sign(GradientAttack):
    """Where the server only sums logits, the one negative entry is the label (Fu et al. 2022)."""

    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        classes, width = len(view.frequencies), view.gradients.shape[2]
        total = rows.reshape(len(rows), -1, width).sum(1)
        if (classes, width) == (2, 1):  # one logit, for the second class
            return Guess(np.hstack([total, -total]))
        return Guess(-total) if width == classes else None
