"""RMIA (Zarifzadeh et al. 2024), and how many members a score finds at few false positives."""

import math

import numpy as np
from scipy.special import logsumexp
from scipy.stats import binom

from vfl_repro.analysis.statistics import Estimate, exact_share

FALSE_POSITIVES = 0.01
TAIL = 0.025  # on each side of an interval
# With fewer, it is likely that none of them lies above the true threshold, which then has no bound.
FEWEST_OUTSIDERS = math.ceil(math.log(TAIL) / math.log(1 - FALSE_POSITIVES))


def rmia(target: np.ndarray, references: np.ndarray) -> np.ndarray:
    """The logarithm of each row's probability under the target, over its mean under the references.

    The paper counts how many rows of the population this ratio beats, which ranks the rows alike.

    Args:
        target: The log-probability of each row's true class, (rows,).
        references: The same under models of which half were trained on that row, (models, rows).
    """
    return target - logsumexp(references, axis=0, b=1 / len(references))


class Ranking:
    """The rows in the order of an attack's scores. An outsider is a row that is no member.

    Args:
        scores: Higher for a row that looks more like a member.
        is_member: The truth.
        generator: Breaks ties, as an attacker would by tossing a coin.
    """

    def __init__(
        self, scores: np.ndarray, is_member: np.ndarray, generator: np.random.Generator
    ) -> None:
        ranked = is_member[np.lexsort((generator.random(len(scores)), -scores))]
        self.members = int(ranked.sum())
        self.outsiders = len(ranked) - self.members
        # Entry n is how many members rank above all outsiders but the first n.
        self._found = np.append(ranked.cumsum()[~ranked], self.members)

    @property
    def auc(self) -> float:
        return float(self._found[:-1].mean() / self.members)

    def true_positives(self, false_positives: float = FALSE_POSITIVES) -> float:
        """The share of the members that it finds while it accuses this share of the outsiders."""
        return float(self._found[math.floor(false_positives * self.outsiders)] / self.members)

    def estimate(self) -> Estimate:
        """That at 1%. The interval allows for chance in the threshold as well as in the members."""
        fewest, most = binom.ppf([TAIL, 1 - TAIL], self.outsiders, FALSE_POSITIVES).astype(int)
        low = exact_share(self._found[fewest - 1], self.members).low if fewest else 0.0
        high = exact_share(self._found[most], self.members).high
        return Estimate(self.true_positives(), low, high)
