"""Attacks on the client's trained bottom. They also reach rows that were never trained on.

Directions and clusters in a cloud of rows, found without any label.

Attacks on the gradients. Each reads one epoch's, or joins a row's from all of them.
"""

import copy
import warnings
from abc import abstractmethod
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.utils.extmath import randomized_svd

from vfl_repro.errors import require_choice, require_int
from vfl_repro.inference.labels.view import ClientView, Guess, KnownLabels, LabelAttack

FITTED_ROWS = 5000  # rows are in a random order, so the first are a fair sample
RESTARTS = 8
ITERATIONS = 25
# Above this share, the frequencies do not tell which side of a direction the rarer class is on.
NEARLY_EVEN = 0.4


def unit(rows: np.ndarray) -> np.ndarray:
    # Scaled first, since the squares of a well-fitted sample's gradient underflow.
    tiny = np.finfo(rows.dtype).tiny
    scaled = rows / np.maximum(np.abs(rows).max(-1, keepdims=True), tiny)
    return scaled / np.maximum(np.linalg.norm(scaled, axis=-1, keepdims=True), tiny)


def components(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The rows along their top singular directions, each with a mean square of 1."""
    left, values, _ = randomized_svd(rows, min(count, *rows.shape), n_iter=7, random_state=seed)
    return left * (values > 1e-5 * values[0]) * np.sqrt(len(left))


def ranked(score: np.ndarray, frequencies: np.ndarray, named: bool = True) -> Guess:
    """For two classes: the highest scores are the rarer class, as many as its share."""
    rare = int(frequencies.argmin())
    scores = np.zeros((len(score), 2))
    scores[:, 1 - rare] = np.quantile(score, 1 - frequencies[rare])
    scores[:, rare] = score
    return Guess(scores, named)


def sided(projection: np.ndarray, frequencies: np.ndarray) -> Guess:
    """For two classes along a direction of unknown sign: the rarer one is the longer tail."""
    skew = np.mean((projection - projection.mean()) ** 3)
    return ranked(np.copysign(1, skew) * projection, frequencies, frequencies.min() < NEARLY_EVEN)


def clustered(rows: np.ndarray, count: int, seed: int) -> Guess:
    """By k-means."""
    means = KMeans(count, n_init=RESTARTS, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # equal rows
        means.fit(rows[:FITTED_ROWS])
    return Guess(-(means.transform(rows) ** 2), named=False)


def clustered_by_axis(directions: np.ndarray, count: int, seed: int) -> Guess:
    """Like k-means on unit rows, where a row and its opposite are the same."""
    some = directions[:FITTED_ROWS]
    generator = np.random.default_rng(seed)
    found = []
    for _ in range(RESTARTS):
        axes = some[generator.integers(len(some), size=1)]
        while len(axes) < count:
            far = (1 - np.abs(some @ axes.T).max(1).astype(float) ** 2).clip(1e-12) ** 2
            axes = np.vstack([axes, some[generator.choice(len(some), p=far / far.sum())]])
        for _ in range(ITERATIONS):
            cosines = some @ axes.T
            nearest = np.abs(cosines).argmax(1)[:, None] == np.arange(count)
            axes = unit((cosines * nearest).T @ some)
        found.append(axes)
    best = max(found, key=lambda axes: np.abs(some @ axes.T).max(1).sum())
    return Guess(np.abs(directions @ best.T), named=False)


def joined(gradients: np.ndarray, rounds: np.ndarray, scale: str) -> np.ndarray:
    """(rows, epochs · width), each gradient divided by its own norm or by its batch's typical one.

    The second keeps how large a gradient is, and evens out noise that is set batch by batch.
    """
    epochs, rows, width = gradients.shape
    result = np.empty((rows, epochs, width), dtype=np.float32)
    for epoch, (values, batches) in enumerate(zip(gradients, rounds, strict=True)):
        if scale == "sample":
            result[:, epoch] = unit(values)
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
        return ranked(np.sqrt(np.einsum("rw,rw->r", rows, rows)), view.frequencies)


class Direction(GradientAttack):
    """Two classes' gradients point opposite ways along the top singular direction."""

    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        if len(view.frequencies) != 2:
            return None
        return sided(components(rows, 1, view.seed)[:, 0], view.frequencies)


class Clusters(GradientAttack):
    """K classes' gradients point K ways, in a space of K − 1 dimensions."""

    def read(self, rows: np.ndarray, view: ClientView) -> Guess:
        classes = len(view.frequencies)
        points = components(rows, classes - 1, view.seed)
        if classes == 2:
            return Guess(np.hstack([points, -points]), named=False)
        return clustered(unit(points), classes, view.seed)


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
        points = unit(components(rows, classes - 1, view.seed))
        return clustered_by_axis(points, classes, view.seed)


class Sign(GradientAttack):
    """Where the server only sums logits, the one negative entry is the label (Fu et al. 2022)."""

    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        classes = len(view.frequencies)
        width = view.gradients.shape[2]
        total = rows.reshape(len(rows), -1, width).sum(1)
        if (classes, width) == (2, 1):  # one logit, for the second class
            return Guess(np.hstack([total, -total]))
        return Guess(-total) if width == classes else None


LABELS_FOR_IMAGES = 4
LABELS_FOR_TABLES = 20
HEAD_INPUTS = 64


def _principal(rows: Any, count: int, seed: int) -> np.ndarray:
    """Centred, along the directions of most variance, with a total variance of 1."""
    if sparse.issparse(rows) and count >= min(rows.shape):
        rows = rows.toarray()
    with np.errstate(invalid="ignore"):  # rows that are all alike
        points = PCA(min(count, *rows.shape), random_state=seed).fit_transform(rows)
    return points / (np.sqrt(points.var(0).sum()) or 1.0)


class Embeddings(LabelAttack):
    """Training sorts two classes along the embeddings' top direction (Sun et al. 2022)."""

    reads_gradients = False

    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess | None:
        if len(view.frequencies) != 2:
            return None
        return sided(_principal(view.embeddings, 1, view.seed)[:, 0], view.frequencies)


class EmbeddingClusters(LabelAttack):
    """The same for any number of classes, and with no need to guess a sign."""

    reads_gradients = False

    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess:
        classes = len(view.frequencies)
        points = _principal(view.embeddings, classes - 1, view.seed)
        if classes == 2:
            return Guess(np.hstack([points, -points]), named=False)
        return clustered(points, classes, view.seed)


class Completion(LabelAttack):
    """A linear head on the bottom, from a few known `labels` for each class (Fu et al. 2022)."""

    reads_gradients = False

    def __init__(self, labels: int | None = None) -> None:
        name = "label_attack.completion.labels"
        self.labels = None if labels is None else require_int(name, labels, 1)

    def labels_needed(self, view: ClientView) -> int:
        return self.labels or (LABELS_FOR_IMAGES if view.is_image else LABELS_FOR_TABLES)

    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess:
        assert known is not None
        points = _principal(view.embeddings, HEAD_INPUTS, view.seed)
        head = LogisticRegression(C=10.0, class_weight="balanced", max_iter=300)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            head.fit(points[known.rows], known.labels)
        # The known labels are balanced, and the classes need not be.
        scores = np.zeros((len(points), len(view.frequencies)))
        scores[:, head.classes_] = head.predict_proba(points) * view.frequencies[head.classes_]
        return Guess(scores / scores.sum(1, keepdims=True))
