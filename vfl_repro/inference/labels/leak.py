"""Hands each label attack its view, and sets what it found beside what needed no federation.

How many labels a guess gets right. Only this side sees the true ones.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score

from vfl_repro.errors import UserError
from vfl_repro.inference.labels.attacks import components, joined
from vfl_repro.inference.labels.view import ClientView, Guess, KnownLabels, LabelAttack
from vfl_repro.inference.trial import Leak, Trial
from vfl_repro.support.progress import progress
from vfl_repro.support.randomness import numpy_stream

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
    trained = view.rounds.shape[1]
    classes = len(view.frequencies)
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
    taught = labels[:half]
    rest = labels[half : view.rounds.shape[1]]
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


KNOWN_DRAWS = 5  # a few labels make a noisy result, so it is the mean over several draws of them
NOTABLE = 0.03  # of AUC or accuracy


def view_of(trial: Trial) -> tuple[ClientView, np.ndarray]:
    """The curious client's view, and the true labels in its order."""
    train = trial.data.train
    test = trial.data.test
    tape = trial.tape
    unseen = numpy_stream(trial.seed, "private numbering of the test rows").permutation(len(test))
    parts = [(train, trial.rows), (test, unseen)]
    shares: list[Any] = [split.features[trial.party][rows] for split, rows in parts]
    if sparse.issparse(shares[0]):
        features = sparse.vstack(shares, format="csr")
    else:
        features = np.concatenate(shares, dtype=np.float32).reshape(len(train) + len(test), -1)
        np.nan_to_num(features, copy=False, posinf=0.0, neginf=0.0)
    embeddings = torch.cat([trial.embedded(*part) for part in parts]).cpu().numpy()
    heard = [values[: tape.epochs_heard].numpy() for values in (tape.values, tape.rounds)]
    counts = np.bincount(train.labels, minlength=len(trial.data.class_names))
    for shared in (*heard, embeddings, getattr(features, "base", None)):
        if isinstance(shared, np.ndarray):
            shared.flags.writeable = False  # one attack must not spoil the next one's view
    view = ClientView(
        heard[0],
        heard[1],
        features,
        embeddings,
        counts / len(train),
        shares[0].ndim == 4,
        trial.attackers_seed,
    )
    return view, np.concatenate([split.labels[rows] for split, rows in parts]).astype(np.int64)


def measure(trial: Trial, attacks: Mapping[str, LabelAttack]) -> Leak:
    view, labels = view_of(trial)
    kinds = ["auc", "accuracy"] if len(view.frequencies) == 2 else ["accuracy"]
    epochs = trial.curve_epochs()
    rows = []
    curves = pd.DataFrame({"epoch": epochs})
    skipped = []
    with progress("Label attacks", len(attacks)) as advance:
        for name, attack in attacks.items():
            if found := _run(name, attack, view, labels, trial.seed):
                alone = _run(name, attack, view.alone(), labels, trial.seed)
                found |= {f"baseline_{kind}": alone[kind] for kind in kinds if alone}
                rows.append({"attack": name, **found})
                if attack.reads_gradients and not found["labels_known"]:
                    curves[name] = [_at(e, name, attack, view, labels, kinds[0]) for e in epochs]
            else:
                skipped.append(name)
            advance()
    if not rows and len(view.gradients):
        raise UserError(
            f"None of the label attacks {', '.join(attacks)} applies to {len(view.frequencies)} "
            f"classes and embeddings of width {view.gradients.shape[2]}. Leave label_attack out."
        )
    columns = [f"{form}{kind}" for form in ("", "unseen_", "baseline_") for kind in kinds]
    table = pd.DataFrame(rows, columns=["attack", "labels_known", "matched", *columns])
    metrics = _metrics(table, kinds, float(view.frequencies.max()))
    metrics |= {f"probe_{kind}": value for kind, value in probe(view, labels).items()}
    curves[f"leak_{kinds[0]}"] = curves.iloc[:, 1:].max(axis=1)
    notes = _notes(table, curves, metrics, kinds[0])
    return Leak(metrics, curves, {"attacks": table}, notes, details={"not_applicable": skipped})


def _run(
    name: str, attack: LabelAttack, view: ClientView, labels: np.ndarray, seed: int
) -> dict[str, Any]:
    """Empty if the attack does not apply."""
    if attack.reads_gradients and not len(view.gradients):
        return {}
    needed = attack.labels_needed(view)
    found = []
    for draw in range(KNOWN_DRAWS if needed else 1):
        generator = numpy_stream(seed, "known labels", draw)
        known = _known(labels[: view.rounds.shape[1]], needed, generator) if needed else None
        left_out = None if known is None else known.rows.copy()
        if (guess := attack.guess(view, known)) is None:
            return {}
        found.append(score_guess(name, guess, labels, view, left_out))
        about = {
            "labels_known": 0 if known is None else len(known.rows),
            "matched": not guess.named,
        }
    return about | pd.DataFrame(found).mean().to_dict()


def _at(
    epoch: int, name: str, attack: LabelAttack, view: ClientView, labels: np.ndarray, kind: str
) -> float:
    guess = attack.guess_at(epoch, view, None)
    return np.nan if guess is None else score_guess(name, guess, labels, view, None)[kind]


def _known(labels: np.ndarray, count: int, generator: np.random.Generator) -> KnownLabels:
    """`count` rows of each class, but at most half of a small one's."""
    classes = (np.flatnonzero(labels == one) for one in np.unique(labels))
    rows = np.concatenate(
        [generator.choice(own, min(count, -(-len(own) // 2)), replace=False) for own in classes]
    )
    return KnownLabels(rows, labels[rows])


def _metrics(table: pd.DataFrame, kinds: list[str], majority: float) -> dict[str, Any]:
    blind = table[table["labels_known"] == 0]
    informed = table[table["labels_known"] > 0]
    metrics: dict[str, Any] = {}
    for kind in kinds:
        # Guessing the commonest class takes no attack at all.
        chance = 0.5 if kind == "auc" else majority
        metrics[f"leak_{kind}"] = max([chance, *blind[kind].dropna()]) if len(blind) else None
        metrics[f"leak_{kind}_baseline"] = max([chance, *blind[f"baseline_{kind}"].dropna()])
        if len(informed):
            metrics[f"completion_{kind}"] = informed[kind].max()
            metrics[f"baseline_{kind}"] = informed[f"baseline_{kind}"].max()
    if blind[kinds[0]].notna().any():
        metrics["strongest_attack"] = blind["attack"][blind[kinds[0]].idxmax()]
    return metrics


def _notes(
    table: pd.DataFrame, curves: pd.DataFrame, metrics: dict[str, Any], kind: str
) -> list[str]:
    """How to read the leak, and each sign that it is larger than the attacks found."""
    notes = []
    leak = metrics[f"leak_{kind}"]
    if leak is None:
        return ["No attack that knows no label was run, so the leak is not measured."]
    if table["matched"][table["attack"] == metrics.get("strongest_attack")].any():
        notes.append(
            "The strongest attack finds groups of rows, which the scoring matches to the classes. "
            "To name them, the client needs one label from each."
        )
    rivals = {
        "an attack only has its sign wrong": 1 - table["auc"].min() if kind == "auc" else 0.0,
        "another epoch shows more than the one that is read": curves[f"leak_{kind}"].max(),
        "a reader that is taught half the labels does better": metrics.get(f"probe_{kind}", 0.0),
    }
    signs = [sign for sign, value in rivals.items() if value > leak + NOTABLE]
    if signs:
        notes.append(f"leak_{kind} may understate the leak: {'; '.join(signs)}.")
    return notes
