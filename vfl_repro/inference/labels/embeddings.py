"""Attacks on the client's trained bottom. They also reach rows that were never trained on."""

import warnings
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from vfl_repro.errors import require_int
from vfl_repro.inference.labels import geometry
from vfl_repro.inference.labels.view import ClientView, Guess, KnownLabels, LabelAttack

LABELS_FOR_IMAGES, LABELS_FOR_TABLES = 4, 20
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
        return geometry.sided(_principal(view.embeddings, 1, view.seed)[:, 0], view.frequencies)


class EmbeddingClusters(LabelAttack):
    """The same for any number of classes, and with no need to guess a sign."""

    reads_gradients = False

    def guess(self, view: ClientView, known: KnownLabels | None) -> Guess:
        classes = len(view.frequencies)
        points = _principal(view.embeddings, classes - 1, view.seed)
        if classes == 2:
            return Guess(np.hstack([points, -points]), named=False)
        return geometry.clustered(points, classes, view.seed)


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
