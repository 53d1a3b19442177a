"""The label attacks.

Most read the gradients: one epoch's, or all that a row received, joined. The last four use the
client's trained bottom, and so also reach rows that were never trained on.
"""

import copy
import math
import warnings
from abc import abstractmethod

import numpy as np
from scipy import fft
from sklearn.linear_model import LogisticRegression

from vfl_repro.inference import settings
from vfl_repro.inference.labels.grouping import (
    clustered,
    clustered_by_axis,
    components,
    halved,
    principal_components,
    ranked,
    sided,
    unit,
)
from vfl_repro.inference.labels.mixture import (
    MOST_STEPS,
    ROWS_PER_DIRECTION,
    GaussianMixture,
    explained,
    own_knowledge,
    whitened,
)
from vfl_repro.inference.labels.view import ClientView, Guess, KnownLabels, LabelAttack
from vfl_repro.support.progress import check_time

PURSUED_EPOCHS = 10
SPARE_DIRECTIONS = 24  # that are searched, beyond the K − 1 in which K classes' means lie
LABELS_FOR_IMAGES = 4
LABELS_FOR_TABLES = 20
HEAD_INPUTS = 64
HEAD_STEPS = 300
TAUGHT_ROWS = 10_000  # rows are in a random order, so the first are a fair sample
SCORES_BETWEEN_CHECKS = 10**8  # that a head computes, in about a second or two


def joined(gradients: np.ndarray, rounds: np.ndarray, scale: settings.Scale) -> np.ndarray:
    """(rows, epochs · width), each gradient divided by its own norm or by its batch's typical one.

    The second keeps how large a gradient is, and evens out noise that is set batch by batch.
    """
    epochs, rows, width = gradients.shape
    result = np.empty((rows, epochs, width), dtype=np.float32)
    for epoch, values in enumerate(gradients):
        check_time()
        if scale == "sample":
            result[:, epoch] = unit(values)
        else:
            result[:, epoch] = values / _typical_norms(values, rounds[epoch])[:, None]
    return result.reshape(rows, -1)


def _typical_norms(gradients: np.ndarray, rounds: np.ndarray) -> np.ndarray:
    """For each row, the root mean square of the norms in its batch."""
    squares = np.einsum("rw,rw->r", gradients, gradients, dtype=np.float64)
    batches = rounds - rounds.min()
    means = np.bincount(batches, squares)[batches] / np.bincount(batches)[batches]
    return np.sqrt(means + 1e-300)


def beyond_own_knowledge(rows: np.ndarray, own: np.ndarray, view: ClientView) -> np.ndarray:
    """The directions on which the epochs of the joined gradients agree, apart from the basis `own`.

    Each epoch is whitened first, so that a faint direction counts as much as a loud one. This is a
    canonical correlation analysis of the epochs.
    """
    by_epoch = rows.reshape(len(rows), -1, view.gradients.shape[2]).swapaxes(0, 1)
    stride = math.ceil(len(by_epoch) / PURSUED_EPOCHS)
    unexplained = (gradients - explained(gradients, own) for gradients in by_epoch[::-stride])
    parts = [whitened(gradients, view.seed) for gradients in unexplained]
    spare = min(SPARE_DIRECTIONS, len(rows) // ROWS_PER_DIRECTION)
    return components(np.hstack(parts), view.classes - 1 + spare, view.seed)


def pooled(rows: np.ndarray, view: ClientView) -> np.ndarray:
    """The top K − 1 directions of the joined gradients' mean and trend over the epochs.

    A class's direction turns slowly. Pooling keeps it, and leaves far fewer directions of noise to
    tell it from.
    """
    by_row = rows.reshape(len(rows), -1, view.gradients.shape[2])
    epochs = by_row.shape[1]
    waves = fft.dct(np.eye(epochs, dtype=np.float32), axis=0, norm="ortho")[:2]
    sums = (waves @ by_row).reshape(len(rows), -1)
    return components(sums - sums.mean(0), view.classes - 1, view.seed)


class GradientAttack(LabelAttack):
    """The base of an attack that reads `epoch`, counted from 1, or with None all epochs."""

    epoch: int | None
    scale: settings.Scale

    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess | None:
        heard = len(view.gradients)
        if not heard:
            return None
        epochs = slice(None)
        if self.epoch is not None:
            last = min(self.epoch, heard)
            epochs = slice(last - 1, last)
        return self.read(joined(view.gradients[epochs], view.rounds[epochs], self.scale), view)

    def guess_at(self, epoch: int, view: ClientView, known: KnownLabels | None) -> Guess | None:
        attack = copy.copy(self)
        if self.epoch is not None:
            attack.epoch = epoch
        return attack.guess(view.until(epoch), known)

    @abstractmethod
    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        """`rows` are the gradients, scaled and joined. They may be overwritten."""


class Norm(settings.NormSettings, GradientAttack):
    """Of two classes, the rarer has the larger gradients (Li et al., ICLR 2022).

    Args:
        epoch: The epoch that is read, counted from 1. None joins them all.
    """

    scale = "batch"

    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        if view.classes != 2:
            return None
        return ranked(np.sqrt(np.einsum("rw,rw->r", rows, rows)), view.frequencies)


class Direction(settings.DirectionSettings, GradientAttack):
    """Two classes' gradients point opposite ways along the top singular direction.

    Args:
        epoch: The epoch that is read, counted from 1. None joins them all.
        scale: "sample" divides a gradient by its own norm, and "batch" by its batch's typical one.
    """

    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        if view.classes != 2:
            return None
        return sided(components(rows, 1, view.seed)[:, 0], view.frequencies)


class Clusters(settings.ClustersSettings, GradientAttack):
    """K classes' gradients point K ways, in a space of K − 1 dimensions, where k-means finds them.

    Args:
        epoch: The epoch that is read, counted from 1. None joins them all.
        scale: "sample" divides a gradient by its own norm, and "batch" by its batch's typical one.
    """

    def read(self, rows: np.ndarray, view: ClientView) -> Guess:
        points = components(rows, view.classes - 1, view.seed)
        if view.classes == 2:
            return halved(points[:, 0])
        return clustered(unit(points), view.classes, view.seed)


class Axes(settings.AxesSettings, GradientAttack):
    """Clusters, for noise that may turn a gradient round but keeps its axis, as max-norm's does.

    Args:
        epoch: The epoch that is read, counted from 1. None joins them all.
        scale: "sample" divides a gradient by its own norm, and "batch" by its batch's typical one.
    """

    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        if view.classes == 2:
            return None  # both lie on one axis
        # Each epoch's gradient is turned to agree with the row's earlier ones.
        by_epoch = rows.reshape(len(rows), -1, view.gradients.shape[2]).swapaxes(0, 1)
        so_far = np.zeros_like(by_epoch[0])
        for gradients in by_epoch:
            opposed = np.einsum("rw,rw->r", gradients, so_far) < 0
            gradients[opposed] *= -1
            so_far += gradients
        points = unit(components(rows, view.classes - 1, view.seed))
        return clustered_by_axis(points, view.classes, view.seed)


class Pursuit(settings.PursuitSettings, GradientAttack):
    """Projection pursuit: the directions in which whitened gradients fall into the classes.

    A penalty on the embeddings, such as a bottleneck, buries the label under a far larger term
    that follows from the client's own features. The client takes out what those explain.

    Args:
        epoch: The epoch that is read, counted from 1. None joins up to 10, evenly spaced.
    """

    scale = "batch"
    is_slow = True

    def read(self, rows: np.ndarray, view: ClientView) -> Guess:
        own = own_knowledge(view)
        points = beyond_own_knowledge(rows, own, view)
        return GaussianMixture(points, view.frequencies, nuisance=own).search(view.seed).guess()


class Mixture(settings.MixtureSettings, GradientAttack):
    """For noisy gradients: a Gaussian mixture with the classes' sizes, in the pooled epochs.

    The groups that it finds then teach a linear reader of the client's own features, which serves
    as each row's prior.

    Args:
        epoch: The epoch that is read, counted from 1. None pools them all.
    """

    scale = "batch"

    def read(self, rows: np.ndarray, view: ClientView) -> Guess:
        mixture = GaussianMixture(pooled(rows, view), view.frequencies)
        found = mixture.search(view.seed)
        # Given many steps, two groups drift towards any split that the features predict well.
        steps = 1 if view.classes == 2 else MOST_STEPS
        return mixture.refined(found.chances, steps, hints=own_knowledge(view)).guess()


class Sign(settings.SignSettings, GradientAttack):
    """Where the server only sums logits, the one negative entry is the label (Fu et al. 2022).

    Args:
        epoch: The epoch that is read, counted from 1. None adds them all up.
        scale: "sample" divides a gradient by its own norm, and "batch" by its batch's typical one.
    """

    def read(self, rows: np.ndarray, view: ClientView) -> Guess | None:
        width = view.gradients.shape[2]
        total = rows.reshape(len(rows), -1, width).sum(1)
        if view.classes == 2 and width == 1:  # one logit, for the second class
            return Guess(np.hstack([total, -total]))
        return Guess(-total) if width == view.classes else None


class Embeddings(settings.EmbeddingsSettings, LabelAttack):
    """Training sorts two classes along the embeddings' top direction (Sun et al. 2022)."""

    reads_gradients = False

    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess | None:
        if view.classes != 2:
            return None
        return sided(principal_components(view.embeddings, 1, view.seed)[:, 0], view.frequencies)


class EmbeddingClusters(settings.EmbeddingClustersSettings, LabelAttack):
    """Clusters of the trained embeddings, for any number of classes and with no sign to guess."""

    reads_gradients = False

    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess:
        points = principal_components(view.embeddings, view.classes - 1, view.seed)
        if view.classes == 2:
            return halved(points[:, 0])
        return clustered(points, view.classes, view.seed)


class Completion(settings.CompletionSettings, LabelAttack):
    """A linear head on the trained bottom, fitted to a few known labels (Fu et al. 2022).

    Args:
        labels: How many are known of each class. None is 4 for images, and otherwise 20.
    """

    reads_gradients = False

    def labels_needed(self, view: ClientView) -> int:
        return self.labels or (LABELS_FOR_IMAGES if view.is_image else LABELS_FOR_TABLES)

    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess:
        assert known is not None
        points = principal_components(view.embeddings, HEAD_INPUTS, view.seed)
        head = _fitted_head(points[known.rows], known.labels, view.classes)
        return Guess(_chances(head, points, view.frequencies))


class SelfTraining(settings.SelfTrainingSettings, LabelAttack):
    """Trains a classifier on the labels that the client has inferred, and so labels new rows too.

    The classifier is a linear head on the client's embeddings and features. Its `teacher` is the
    strongest of the run's other attacks that know no label, if any. It takes no arguments.
    """

    is_slow = True
    teacher: LabelAttack = Clusters()

    def taught_by(self, teacher: LabelAttack) -> "SelfTraining":
        attack = copy.copy(self)
        attack.teacher = teacher
        return attack

    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess | None:
        inferred = self.teacher.guess(view, None)
        if inferred is None:
            return None
        scores = np.asarray(inferred.scores)[: view.training_rows]
        labels = scores.argmax(1)
        taught = labels[:TAUGHT_ROWS]
        if len(np.unique(taught)) < 2:
            return inferred
        sources = (view.embeddings, view.features)
        points = np.hstack([principal_components(rows, HEAD_INPUTS, view.seed) for rows in sources])
        head = _fitted_head(points[: len(taught)], taught, view.classes)
        frequencies = np.bincount(labels, minlength=view.classes) / len(labels)
        unseen = _chances(head, points[view.training_rows :], frequencies)
        return Guess(np.vstack([scores, unseen]), inferred.named)


def _chances(head: LogisticRegression, points: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """(rows, classes). The head weighs the classes alike, and they need not be."""
    scores = np.zeros((len(points), len(frequencies)))
    scores[:, head.classes_] = head.predict_proba(points) * frequencies[head.classes_]
    return scores / scores.sum(1, keepdims=True)


def _fitted_head(points: np.ndarray, labels: np.ndarray, classes: int) -> LogisticRegression:
    """A large one is fitted in stages, so that a time limit can stop it."""
    stage = min(HEAD_STEPS, max(10, SCORES_BETWEEN_CHECKS // (len(points) * classes)))
    head = LogisticRegression(C=10.0, class_weight="balanced", max_iter=stage, warm_start=True)
    for _ in range(math.ceil(HEAD_STEPS / stage)):
        check_time()
        # It warns if a stage does not converge, and if there are few rows for each class.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            head.fit(points, labels)
        if head.n_iter_.max() < stage:
            break
    return head
