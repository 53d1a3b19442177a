"""How many labels a guess gets right. Only this side sees the true ones."""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score

from vfl_repro.errors import UserError
from vfl_repro.inference.labels.geometry import components
from vfl_repro.inference.labels.gradients import joined
from vfl_repro.inference.labels.view import ClientView, Guess

PROBE_INPUTS = 24


def score(scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Accuracy, and for two classes the AUC."""
    found = {"accuracy": float((scores.argmax(1) == labels).mean()) if len(labels) else math.nan}
    if scores.shape[1] == 2:
        both = len(np.unique(labels)) == 2
        found["auc"] = roc_auc_score(labels, scores[:, 1] - scores[:, 0]) if both else math.nan
    return found


def score_guess(
    name: str, guess: Guess, labels: np.ndarray, view: ClientView, left_out: np.ndarray | None
) -> dict[str, float]:
    """On the training rows but those `left_out`, and on the others where the guess has them."""
    trained, classes = view.rounds.shape[1], len(view.frequencies)
    scores = np.asarray(getattr(guess, "scores", None), dtype=np.float64)
    if scores.shape not in ((trained, classes), (len(labels), classes)) or np.isnan(scores).any():
        raise UserError(
            f"The label attack {name} must return a Guess with scores of shape ({trained}, "
            f"{classes}) and no NaN. It gave the shape {scores.shape}."
        )
    scores = np.nan_to_num(scores, posinf=1e300, neginf=-1e300)
    rows = np.arange(trained) if left_out is None else np.delete(np.arange(trained), left_out)
    if not guess.named:
        scores = scores[:, _clusters_of_classes(scores[rows], labels[rows])]
    found = score(scores[rows], labels[rows])
    if len(scores) > trained:
        found |= {f"unseen_{k}": v for k, v in score(scores[trained:], labels[trained:]).items()}
    return found


def _clusters_of_classes(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    if scores.shape[1] == 2:
        # By rank: where one class is rare, accuracy may favour the order that ranks it last.
        return np.array([1, 0] if score(scores, labels)["auc"] < 0.5 else [0, 1])
    counts = np.zeros((scores.shape[1],) * 2)
    np.add.at(counts, (labels, scores.argmax(1)), 1)
    return linear_sum_assignment(counts, maximize=True)[1]


def probe(view: ClientView, labels: np.ndarray) -> dict[str, float]:
    """What a linear reader of the gradients gets on half of the rows, taught the others' labels.

    No client could do this. It tells a defence that works from attacks that failed.
    """
    half = view.rounds.shape[1] // 2
    taught, rest = labels[:half], labels[half : view.rounds.shape[1]]
    if not len(view.gradients) or len(np.unique(taught)) < 2:
        return {}
    count = PROBE_INPUTS + len(view.frequencies)
    points = np.hstack(
        [
            components(joined(view.gradients, view.rounds, scale), count, view.seed)
            for scale in ("sample", "batch")
        ]
    )
    reader = RidgeClassifier(alpha=10.0).fit(points[:half], taught)
    margins = reader.decision_function(points[half:])
    scores = np.full((len(rest), len(view.frequencies)), -1e9)
    scores[:, reader.classes_] = margins if margins.ndim == 2 else np.outer(margins, [-1, 1])
    return score(scores, rest)
