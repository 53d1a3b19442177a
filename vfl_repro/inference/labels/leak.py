"""Measures the leak of the labels. Only this side sees the true ones.

It hands each attack the client's view, scores the guess, and sets that beside what the client
could have had without the federation.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata
from sklearn.linear_model import RidgeClassifier

from vfl_repro.errors import UserError
from vfl_repro.federation.check import NOTABLE
from vfl_repro.inference.labels.attacks import (
    GradientAttack,
    SelfTraining,
    beyond_own_knowledge,
    joined,
    pooled,
)
from vfl_repro.inference.labels.grouping import components
from vfl_repro.inference.labels.mixture import own_knowledge
from vfl_repro.inference.labels.view import ClientView, Guess, KnownLabels, LabelAttack
from vfl_repro.inference.trial import Leak, Trial
from vfl_repro.support.progress import check_time, progress
from vfl_repro.support.randomness import numpy_stream

KNOWN_DRAWS = 5  # a few labels make a noisy result, so it is the mean over several draws of them
MANY_KNOWN = 1000  # labels, which need only one draw
PROBE_INPUTS = 24
NO_BETTER = 0.005  # than always answering the commonest class


def measure(trial: Trial, attacks: Mapping[str, LabelAttack]) -> Leak:
    """Run the attacks as the trial's party."""
    view, labels = view_of(trial)
    kinds = ["auc", "accuracy"] if view.classes == 2 else ["accuracy"]
    main_kind = kinds[0]
    results: list[dict[str, Any]] = []
    # Those that learn from the others come last.
    names = sorted(attacks, key=lambda name: isinstance(attacks[name], SelfTraining))
    skipped = []
    has_unseen_rows = len(labels) > view.training_rows  # a recording may leave none
    with progress("Label attacks", len(attacks)) as advance:
        for name in names:
            attack = attacks[name]
            blind = [result for result in results if not result["labels_known"]]
            if isinstance(attack, SelfTraining) and not has_unseen_rows:
                skipped.append(name)
                advance()
                continue
            if isinstance(attack, SelfTraining) and blind:
                strongest = max(blind, key=lambda result: result[main_kind])
                attack = attack.taught_by(attacks[strongest["attack"]])
            judge = _Judge(name, attack, labels, trial.seed)
            if found := judge.run(view):
                if alone := judge.run(view.alone()):
                    found |= {f"baseline_{kind}": alone[kind] for kind in kinds}
                results.append({"attack": name, **found})
            else:
                skipped.append(name)
            advance()
    if not results and len(view.gradients):
        raise UserError(
            f"None of the label attacks {', '.join(attacks)} applies to {view.classes} "
            f"classes and embeddings of width {view.gradients.shape[2]}. Leave label_attack out."
        )
    columns = [f"{form}{kind}" for form in ("", "unseen_", "baseline_") for kind in kinds]
    table = pd.DataFrame(results, columns=["attack", "labels_known", "matched", *columns])
    metrics = _metrics(table, kinds, majority=float(view.frequencies.max()))
    # Without it the attacks hardly try the rows that were never trained on.
    if has_unseen_rows and any(isinstance(attack, SelfTraining) for attack in attacks.values()):
        metrics |= _on_unseen_rows(table, kinds, labels[view.training_rows :], view)
    metrics |= {f"probe_{kind}": value for kind, value in probe(view, labels).items()}
    epochs = trial.curve_epochs()
    curves = pd.DataFrame({"epoch": epochs})
    for result in results:
        name = result["attack"]
        attack = attacks[name]
        is_worth_it = not attack.is_slow or name == metrics.get("strongest_attack")
        if attack.reads_gradients and not result["labels_known"] and is_worth_it:
            judge = _Judge(name, attack, labels, trial.seed)
            curves[name] = judge.curve(view, epochs, main_kind, final=result[main_kind])
    curves[f"leak_{main_kind}"] = curves.drop(columns="epoch").max(axis=1)
    notes = _notes(table, curves, metrics, main_kind)
    return Leak(metrics, curves, {"attacks": table}, notes, details={"not_applicable": skipped})


def view_of(trial: Trial) -> tuple[ClientView, np.ndarray]:
    """The curious client's view, and the true labels in its order."""
    train = trial.data.train
    test = trial.data.test
    unseen = numpy_stream(trial.seed, "private numbering of the test rows").permutation(len(test))
    parts = [(train, trial.rows), (test, unseen)]
    shares: list[Any] = [split.features[trial.party][rows] for split, rows in parts]
    embeddings = torch.cat([trial.embedded(split, rows) for split, rows in parts])
    counts = np.bincount(train.labels, minlength=len(trial.data.class_names))
    heard = trial.tape.epochs_heard
    view = ClientView(
        gradients=_read_only(trial.tape.values[:heard].numpy()),
        rounds=_read_only(trial.tape.rounds[:heard].numpy()),
        features=_flat_features(shares),
        embeddings=_read_only(embeddings.cpu().numpy()),
        frequencies=counts / len(train),
        is_image=shares[0].ndim == 4,
        seed=trial.attackers_seed,
    )
    labels = np.concatenate([split.labels[rows] for split, rows in parts])
    return view, labels.astype(np.int64)


def _flat_features(shares: list[Any]) -> Any:
    if sparse.issparse(shares[0]):
        return sparse.vstack(shares, format="csr")
    features = np.concatenate(shares, dtype=np.float32)
    np.nan_to_num(features, copy=False, posinf=0.0, neginf=0.0)
    return _read_only(features).reshape(len(features), -1)


def _read_only(values: np.ndarray) -> np.ndarray:
    """One attack must not spoil the next one's view."""
    values.flags.writeable = False
    return values


class _Judge:
    """Runs one attack and scores it."""

    def __init__(self, name: str, attack: LabelAttack, labels: np.ndarray, seed: int) -> None:
        self.name = name
        self.attack = attack
        self.labels = labels
        self.seed = seed

    def run(self, view: ClientView) -> dict[str, Any]:
        """Its row of the table of attacks, which is empty if it does not apply."""
        if self.attack.reads_gradients and not len(view.gradients):
            return {}
        needed = self.attack.labels_needed(view)
        scores = []
        draws = KNOWN_DRAWS if 0 < needed * view.classes < MANY_KNOWN else 1
        for draw in range(draws):
            check_time()
            known = self._known(view, needed, draw) if needed else None
            left_out = None if known is None else known.rows.copy()
            guess = self.attack.guess(view, known)
            if guess is None:
                return {}
            scores.append(score_guess(self.name, guess, self.labels, view, left_out=left_out))
            about = {
                "labels_known": 0 if known is None else len(known.rows),
                "matched": not guess.named,
            }
        return about | pd.DataFrame(scores).mean().to_dict()

    def curve(self, view: ClientView, epochs: list[int], kind: str, final: float) -> list[float]:
        """The score after each of the `epochs`. `final` is that of `run`."""
        joins_epochs = isinstance(self.attack, GradientAttack) and self.attack.epoch is None
        return [
            final
            if joins_epochs and epoch == len(view.gradients)
            else self._at_epoch(epoch, view, kind)
            for epoch in epochs
        ]

    def _at_epoch(self, epoch: int, view: ClientView, kind: str) -> float:
        check_time()
        guess = self.attack.guess_at(epoch, view, None)
        return np.nan if guess is None else score_guess(self.name, guess, self.labels, view)[kind]

    def _known(self, view: ClientView, count: int, draw: int) -> KnownLabels:
        """`count` training rows of each class, but at most half of a small one's."""
        generator = numpy_stream(self.seed, "known labels", draw)
        labels = self.labels[: view.training_rows]
        chosen = []
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            size = min(count, math.ceil(len(members) / 2))
            chosen.append(generator.choice(members, size, replace=False))
        rows = np.concatenate(chosen)
        return KnownLabels(rows, labels[rows])


def score(scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The accuracy of (rows, classes) `scores`, and for two classes their AUC."""
    found = {"accuracy": float((scores.argmax(1) == labels).mean()) if len(labels) else math.nan}
    if scores.shape[1] == 2:
        found["auc"] = _auc(scores[:, 1] - scores[:, 0], labels == 1)
    return found


def utility(
    scores: np.ndarray, labels: np.ndarray, training_labels: np.ndarray
) -> tuple[dict[str, float], list[str]]:
    """The metrics of a model's `scores` on test rows, and a caution if it is of no use."""
    found = score(scores, labels)
    majority = float((labels == np.bincount(training_labels).argmax()).mean())
    metrics = {"clean_accuracy": found["accuracy"], "majority_accuracy": majority}
    if "auc" in found:
        metrics["test_auc"] = found["auc"]
    if found["accuracy"] > majority + NO_BETTER:
        return metrics, []
    return metrics, [
        "The model is no more accurate than always answering the commonest class, so a small "
        "leak says little."
    ]


def _auc(margins: np.ndarray, is_positive: np.ndarray) -> float:
    """By Mann and Whitney's U. Scikit-learn's takes as long as the attacks that it would score."""
    positives = int(is_positive.sum())
    pairs = positives * (len(margins) - positives)
    wins = rankdata(margins)[is_positive].sum() - positives * (positives + 1) / 2
    return float(wins / pairs) if pairs else math.nan


def score_guess(
    name: str,
    guess: Guess,
    labels: np.ndarray,
    view: ClientView,
    left_out: np.ndarray | None = None,
) -> dict[str, float]:
    """On the training rows but those `left_out`, and on the others where the guess has them."""
    trained = view.training_rows
    scores = np.asarray(getattr(guess, "scores", None), dtype=np.float64)
    shapes = [(trained, view.classes), (len(labels), view.classes)]
    if scores.shape not in shapes or np.isnan(scores).any():
        raise UserError(
            f"The label attack {name} must return a Guess with scores of shape ({trained}, "
            f"{view.classes}) and no NaN. It gave the shape {scores.shape}."
        )
    scores = np.nan_to_num(scores, posinf=1e300, neginf=-1e300)
    rows = np.arange(trained) if left_out is None else np.delete(np.arange(trained), left_out)
    if not guess.named:
        scores = scores[:, _clusters_of_classes(scores[rows], labels[rows])]
    found = score(scores[rows], labels[rows])
    if len(scores) > trained:
        unseen = score(scores[trained:], labels[trained:])
        found |= {f"unseen_{kind}": value for kind, value in unseen.items()}
    return found


def _clusters_of_classes(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each class, the column of `scores` that matches it best."""
    classes = scores.shape[1]
    if classes == 2:
        # By rank: where one class is rare, accuracy may favour the order that ranks it last.
        return np.array([1, 0] if score(scores, labels)["auc"] < 0.5 else [0, 1])
    counts = np.zeros((classes, classes))
    np.add.at(counts, (labels, scores.argmax(1)), 1)
    return linear_sum_assignment(counts, maximize=True)[1]


def probe(view: ClientView, labels: np.ndarray) -> dict[str, float]:
    """What a linear reader of the gradients gets on half of the rows, taught the others' labels.

    No client could do this. It tells a defence that works from attacks that failed. It is the
    better of two readers: of the loudest directions, and of those that `Pursuit` searches.
    """
    half = view.training_rows // 2
    if not len(view.gradients) or len(np.unique(labels[:half])) < 2:
        return {}
    count = PROBE_INPUTS + view.classes
    by_sample = components(joined(view.gradients, view.rounds, "sample"), count, view.seed)
    rows = joined(view.gradients, view.rounds, "batch")
    loud = np.hstack([by_sample, components(rows, count, view.seed), pooled(rows, view)])
    faint = beyond_own_knowledge(rows, own_knowledge(view), view)
    readings = [_taught(points, labels, view.classes) for points in (loud, faint)]
    return pd.DataFrame(readings).max().to_dict()


def _taught(points: np.ndarray, labels: np.ndarray, classes: int) -> dict[str, float]:
    """The score on the second half of the points, of a reader that is fitted to the first."""
    check_time()
    half = len(points) // 2
    tested = labels[half : len(points)]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # few rows for each class
        reader = RidgeClassifier(alpha=10.0).fit(points[:half], labels[:half])
    margins = reader.decision_function(points[half:])
    scores = np.full((len(tested), classes), -1e9)
    scores[:, reader.classes_] = margins if margins.ndim == 2 else np.outer(margins, [-1, 1])
    return score(scores, tested)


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
    main_scores = blind[kinds[0]]
    if main_scores.notna().any():
        metrics["strongest_attack"] = blind["attack"][main_scores.idxmax()]
    return metrics


def _on_unseen_rows(
    table: pd.DataFrame, kinds: list[str], labels: np.ndarray, view: ClientView
) -> dict[str, float]:
    """The best of the attacks that know no label. `labels` are those of the unseen rows."""
    blind = table[table["labels_known"] == 0]
    chance = {"auc": 0.5, "accuracy": float((labels == view.frequencies.argmax()).mean())}
    found = {kind: blind[f"unseen_{kind}"].dropna() for kind in kinds}
    return {f"unseen_{kind}": max(chance[kind], *found[kind]) for kind in kinds if len(found[kind])}


def _notes(
    table: pd.DataFrame, curves: pd.DataFrame, metrics: dict[str, Any], kind: str
) -> list[str]:
    """How to read the leak, and each sign that it is larger than the attacks found."""
    leak = metrics[f"leak_{kind}"]
    if leak is None:
        return ["No attack that knows no label was run, so the leak is not measured."]
    notes = []
    strongest = table[table["attack"] == metrics.get("strongest_attack")]
    if strongest["matched"].any():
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
