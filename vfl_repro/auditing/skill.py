"""How well a model decides on one set of rows, and what another model loses against it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy
import torch

from vfl_repro.analysis.statistics import Estimate
from vfl_repro.auditing.scope import Scope
from vfl_repro.auditing.target import Target
from vfl_repro.errors import UserError
from vfl_repro.evasion.victim import Victim
from vfl_repro.federation.batches import in_order
from vfl_repro.federation.check import balanced_accuracy
from vfl_repro.support.runtime import full_precision

Z = 1.96  # for a 95% interval


@dataclass(frozen=True)
class Skill:
    """One model's decisions and AUC.

    Args:
        labels: Each row's class.
        right: Whether the model gives the row that class.
        auc: Of the positive class against the rest, or without one the mean over all classes.
        influence: What each row adds to the AUC's error. Two models' can be paired.
        positive: The class whose recall counts, if there is one.
    """

    labels: np.ndarray
    right: np.ndarray
    auc: float
    influence: np.ndarray
    positive: int | None

    @classmethod
    def of(
        cls, scores: np.ndarray, labels: np.ndarray, right: np.ndarray, positive: int | None
    ) -> Self:
        """`scores` has a column for each class, in which higher is likelier."""
        present = np.unique(labels).tolist()
        if len(present) < 2 or positive not in (None, *present):
            raise UserError("An AUC needs rows of each class, and one has none. Use more rows.")
        ranked = present if positive is None else [positive]
        each = [_auc(scores[:, label], labels == label) for label in ranked]
        aucs, influences = zip(*each, strict=True)
        return cls(labels, right, float(np.mean(aucs)), np.mean(influences, axis=0), positive)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(
            labels=np.array(stored["labels"]),
            right=np.array(stored["right"]),
            auc=stored["auc"],
            influence=np.array(stored["influence"]),
            positive=stored["positive"],
        )

    @property
    def recall(self) -> float | None:
        if self.positive is None:
            return None
        return float(self.right[self.labels == self.positive].mean())

    @property
    def false_alarms(self) -> float | None:
        """Only of two classes, where every other wrong decision is one."""
        if self.positive is None or len(np.unique(self.labels)) > 2:
            return None
        return float(1 - self.right[self.labels != self.positive].mean())

    @property
    def balanced_accuracy(self) -> float:
        return balanced_accuracy(self.right, self.labels)

    @property
    def lead(self) -> float:
        """The balanced accuracy, less that of guessing."""
        return self.balanced_accuracy - 1 / len(np.unique(self.labels))

    @property
    def summary(self) -> dict[str, float | None]:
        return {
            "auc": self.auc,
            "recall": self.recall,
            "false_alarms": self.false_alarms,
            "accuracy": float(self.right.mean()),
        }

    def auc_lost_by(self, other: "Skill") -> Estimate:
        """With the paired interval of DeLong et al. (1988)."""
        lost = self.auc - other.auc
        error = float(np.linalg.norm(self.influence - other.influence))
        return Estimate(lost, lost - Z * error, lost + Z * error)

    def recall_lost_by(self, other: "Skill") -> Estimate | None:
        """With the paired interval of Agresti and Min (2005)."""
        if self.positive is None:
            return None
        positives = self.labels == self.positive
        lost = (self.right & ~other.right)[positives].sum()
        won = (~self.right & other.right)[positives].sum()
        count = positives.sum() + 2
        middle = (lost - won) / count
        error = np.sqrt(lost + won + 1 - (lost - won) ** 2 / count) / count
        value = (lost - won) / positives.sum()
        return Estimate(value, max(-1.0, middle - Z * error), min(1.0, middle + Z * error))


def skill_of(target: Target, scope: Scope) -> Skill:
    victim = target.victim
    right = target.right(scope.threat)
    return Skill.of(_log_odds(victim), target.labels, right, victim.decision.positive)


def _auc(scores: np.ndarray, is_positive: np.ndarray) -> tuple[float, np.ndarray]:
    """The AUC, and each row's influence on it. A tie counts half."""
    ranks = scipy.stats.rankdata(scores)
    positives = int(is_positive.sum())
    negatives = len(scores) - positives
    # A row's rank among all, less that in its own class, counts the other class's rows below it.
    negatives_below = ranks[is_positive] - scipy.stats.rankdata(scores[is_positive])
    positives_below = ranks[~is_positive] - scipy.stats.rankdata(scores[~is_positive])
    auc = float(negatives_below.mean() / negatives)
    influence = np.empty(len(scores))
    influence[is_positive] = (negatives_below / negatives - auc) / _spread_over(positives)
    influence[~is_positive] = (1 - positives_below / positives - auc) / _spread_over(negatives)
    return auc, influence


def _spread_over(count: int) -> float:
    """So that the squares add up to the unbiased variance of a mean."""
    return np.sqrt(count * max(1, count - 1))


@torch.no_grad()
def _log_odds(victim: Victim) -> np.ndarray:
    """(rows, classes). Near 1, probabilities and their logarithms would round to ties."""
    batches = (victim.embeddings[rows].clone() for rows in in_order(len(victim.labels)))
    with full_precision():
        scores = torch.cat([victim.top(batch) for batch in batches]).cpu().double()
    best = scores.argmax(1, keepdim=True)
    rest = (-scores.exp()).log1p()
    rest_of_best = scores.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
    return (scores - rest.scatter(1, best, rest_of_best)).numpy()
