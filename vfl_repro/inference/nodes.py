"""The label check for trees: what a party learns from which rows share a node.

To add up its histograms, a party is told the rows of each node. Rows that share nodes tend to share
a label (ID2Graph, Takahashi et al. 2023). The trained trees and their training rows show the same
sets, so nothing is trained again.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import RidgeClassifier

from vfl_repro.analysis.statistics import auc_interval, exact_share
from vfl_repro.data.shares import standardise
from vfl_repro.errors import UserError
from vfl_repro.federation.check import NOTABLE, Examination, Finding
from vfl_repro.federation.own.validator import Frozen
from vfl_repro.inference.labels.grouping import clustered, principal_components, ranked
from vfl_repro.inference.labels.leak import score, score_guess
from vfl_repro.inference.labels.view import ClientView
from vfl_repro.models.trees.ensemble import LEAF, Ensemble
from vfl_repro.models.trees.subject import training_columns
from vfl_repro.models.trees.top import trees_of
from vfl_repro.records.doubts import BEATEN, Doubt
from vfl_repro.support.randomness import numpy_stream

MOST_ROWS = 6000
FEWEST_ROWS = 20
MOST_ENTRIES = 2_000_000  # of the matrix of rows and nodes; later trees are left out
ROUNDS = (1, 5, 20)  # the attacks read the trees of the first so many, and then all
TAUGHT_INPUTS = 16
ENCRYPTED = (
    "The gradients are taken to be encrypted, as in SecureBoost. In plain text they give away "
    "every label."
)


def measure_nodes(examination: Examination, party: int) -> Finding:
    """Every party is taken to be told the rows of every node."""
    frozen = examination.subject.frozen()
    shares, labels = _training_rows(frozen, examination.seed)
    trees: Any = frozen.top
    reader = _Reader(labels, trees.ensemble.classes, examination.seed)
    in_nodes, taught = examination.shared("nodes", partial(reader.nodes, trees.ensemble, shares))
    alone = reader.own_columns(shares[party])
    metrics: dict[str, Any] = {}
    for kind in alone:
        metrics[f"leak_{kind}"] = max(in_nodes[kind], alone[kind])
        metrics[f"leak_{kind}_baseline"] = alone[kind]
        metrics[f"probe_{kind}"] = taught[kind]
    doubts = [_beaten(kind, metrics) for kind in alone]
    if "auc" in alone:
        test = np.hstack([part.numpy() for part in frozen.embeddings])
        metrics["test_auc"] = score(trees(test), frozen.test.labels)["auc"]
        metric = "leak_auc"
        estimate = auc_interval(metrics[metric], *np.bincount(labels))
    else:
        metric = "leak_accuracy"
        estimate = exact_share(metrics[metric] * len(labels), len(labels))
    return Finding(
        metric=metric,
        **estimate._asdict(),
        baseline=metrics[f"{metric}_baseline"],
        samples=len(labels),
        metrics=metrics,
        doubts=[doubt for doubt in doubts if doubt],
        notes=[ENCRYPTED],
    )


def _training_rows(frozen: Frozen, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Some of them in a random order: each party's columns, and the labels."""
    trees = trees_of(frozen.top)
    if trees is None or not trees.holds_columns:
        raise UserError(
            "The server runs these trees on embeddings, so no party sees their nodes. What the "
            "bottoms' training gave away is not measured: audit the top that trained them."
        )
    if trees.doubt:
        raise UserError(trees.doubt)
    if frozen.training is None or frozen.training_labels is None:
        raise UserError("It needs the training rows. Pass training_features and training_labels.")
    rows = numpy_stream(seed, "rows in nodes").permutation(len(frozen.training_labels))[:MOST_ROWS]
    labels = frozen.training_labels[rows]
    if len(rows) < FEWEST_ROWS or len(np.unique(labels[: len(rows) // 2])) < 2:
        raise UserError("There are too few training rows of some classes to tell. Use more rows.")
    return training_columns(frozen, rows), labels


def _beaten(kind: str, metrics: dict[str, Any]) -> Doubt | None:
    found = metrics[f"leak_{kind}"]
    taught = metrics[f"probe_{kind}"]
    if taught <= found + NOTABLE:
        return None
    text = (
        f"The attacks get an {'AUC' if kind == 'auc' else kind} of {found:.2f}, but a reader that "
        f"is taught half the labels gets {taught:.2f}, so a better attack may find more."
    )
    return Doubt(BEATEN, text, [f"leak_{kind}"], taught)


class _Reader:
    """Runs the attacks, which get no label, and scores them."""

    def __init__(self, labels: np.ndarray, classes: int, seed: int) -> None:
        self.labels = labels
        self.classes = classes
        self.seed = seed
        self.frequencies = np.bincount(labels, minlength=classes) / len(labels)

    def nodes(
        self, ensemble: Ensemble, shares: list[np.ndarray]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """The scores of the best attack, and of the best reader that is taught half the labels."""
        members = memberships(ensemble, np.hstack(shares))
        in_a_round = 1 if self.classes == 2 else self.classes
        ends = [*ensemble.roots, len(ensemble.column)]
        counts = {min(rounds * in_a_round, len(ensemble.roots)) for rounds in ROUNDS}
        found = []
        taught = []
        for count in sorted({*counts, len(ensemble.roots)}):
            first = members[:, : ends[count]]
            points = self._directions(first)
            # Rows of a rare class are split off into small nodes.
            found += self._attacks(points, rarity=-(first @ first.sum(0)))
            taught.append(self._taught(points))
        return self._best(found), self._best(taught)

    def own_columns(self, share: np.ndarray) -> dict[str, float]:
        """Those of the same attacks without the federation."""
        scaled = standardise(share, np.arange(len(share)))
        return self._best(self._attacks(self._directions(scaled), rarity=(scaled**2).sum(1)))

    def _directions(self, rows: Any) -> np.ndarray:
        if not abs(rows).sum():
            return np.zeros((rows.shape[0], 1))
        return principal_components(rows, TAUGHT_INPUTS + self.classes, self.seed)

    def _attacks(self, points: np.ndarray, rarity: np.ndarray) -> list[dict[str, float]]:
        if self.classes == 2:
            ranks = (points[:, 0], -points[:, 0], rarity)
            guesses = [ranked(rank, self.frequencies) for rank in ranks]
        else:
            sizes = (self.classes - 1, points.shape[1])
            guesses = [clustered(points[:, :size], self.classes, self.seed) for size in sizes]
        no_rounds = np.zeros((0, len(points)))
        view = ClientView(
            gradients=no_rounds,
            rounds=no_rounds,
            features=points,
            embeddings=points,
            frequencies=self.frequencies,
            is_image=False,
            seed=self.seed,
        )
        return [score_guess("nodes", guess, self.labels, view) for guess in guesses]

    def _taught(self, points: np.ndarray) -> dict[str, float]:
        half = len(points) // 2
        reader = RidgeClassifier().fit(points[:half], self.labels[:half])
        margins = reader.decision_function(points[half:])
        scores = np.full((len(margins), self.classes), -1e9)
        scores[:, reader.classes_] = margins if margins.ndim == 2 else np.outer(margins, [-1, 1])
        return score(scores, self.labels[half:])

    def _best(self, scores: Iterable[dict[str, float]]) -> dict[str, float]:
        """Guessing the commonest class takes no attack at all."""
        chance = {"accuracy": self.frequencies.max()} | ({"auc": 0.5} if self.classes == 2 else {})
        return pd.DataFrame([chance, *scores]).max().to_dict()


def memberships(ensemble: Ensemble, rows: np.ndarray) -> sparse.csc_array:
    """(rows, nodes), with a 1 at each node below a root that a row passes."""
    trees = max(1, MOST_ENTRIES // (len(rows) * max(1, len(ensemble.levels))))
    nodes = np.tile(ensemble.roots[:trees], len(rows))
    members = np.repeat(np.arange(len(rows)), len(ensemble.roots[:trees]))
    passed = [np.zeros((2, 0), np.int64)]
    for _ in ensemble.levels:
        goes_on = ensemble.column[nodes] != LEAF
        nodes = nodes[goes_on]
        members = members[goes_on]
        left = ensemble.goes_left(nodes, rows[members, ensemble.column[nodes]])
        nodes = np.where(left, ensemble.left[nodes], ensemble.right[nodes])
        passed.append(np.stack([members, nodes]))
    entries = np.hstack(passed)
    shape = len(rows), len(ensemble.column)
    return sparse.csc_array((np.ones(entries.shape[1], np.float32), tuple(entries)), shape)
