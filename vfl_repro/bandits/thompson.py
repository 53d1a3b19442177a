"""Gaussian Thompson sampling, and E-TS (Yao et al., ICLR 2024), which prunes its arms."""

import logging
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vfl_repro.bandits.base import Arms, Bandit
from vfl_repro.support.settings import Natural, Positive, Settings

# The power of 1/(n+1) that gives the posterior's standard deviation.
POSTERIORS = {"variance": 0.5, "std": 1.0}
Posterior = Literal["variance", "std"]

log = logging.getLogger(__name__)


class _GaussianPosteriors(Bandit):
    """Keeps a posterior for each arm's mean, and plays the arm whose draw from it is highest."""

    posterior: Posterior
    scale: float

    def start(self, arms: Arms, rng: np.random.Generator) -> None:
        super().start(arms, rng)
        count = arms.listed("Thompson sampling")
        self.pulls = np.zeros(count, dtype=np.int64)
        self.means = np.zeros(count)
        self._deviations = np.full(count, self.scale)

    def choose(self) -> int:
        return int(self._samples(slice(None)).argmax())

    def _samples(self, among: slice | np.ndarray) -> np.ndarray:
        """A draw from each of these arms' posteriors."""
        deviations = self._deviations[among]
        return self.means[among] + deviations * self.rng.standard_normal(len(deviations))

    def observe(self, arm: int, reward: float) -> None:
        self.pulls[arm] += 1
        self.means[arm] += (reward - self.means[arm]) / self.pulls[arm]
        self._deviations[arm] = self.scale / (self.pulls[arm] + 1) ** POSTERIORS[self.posterior]


@dataclass(eq=False)
class ThompsonSampling(Settings, _GaussianPosteriors):
    """Gaussian Thompson sampling (TS).

    Args:
        posterior: What is 1/(n+1) after n pulls of an arm: its posterior's "variance", as in the
            E-TS paper, or its "std", as in its authors' code.
        scale: Multiplies the posterior's standard deviation.
    """

    group = "bandit"

    posterior: Posterior = "variance"
    scale: Positive = 1.0


@dataclass(eq=False)
class EmpiricalMaxTS(Settings, _GaussianPosteriors):
    """E-TS: Thompson sampling that after a warm-up draws only among the competitive arms.

    Args:
        warmup: The rewarded rounds of plain Thompson sampling. None is twice the number of arms.
        posterior: As for `ThompsonSampling`.
        scale: Multiplies the posterior's standard deviation.
        maximum: An arm's running maximum is "real", or as in the authors' code an "integer", which
            stays 0 until a reward is 1.
        competitive: Whose rule picks the competitive set: "paper", or "authors" for their code's.
    """

    group = "bandit"

    warmup: Natural | None = None
    posterior: Posterior = "variance"
    scale: Positive = 1.0
    maximum: Literal["real", "integer"] = "real"
    competitive: Literal["paper", "authors"] = "paper"

    def start(self, arms: Arms, rng: np.random.Generator) -> None:
        super().start(arms, rng)
        self._warmup = 2 * arms.count if self.warmup is None else self.warmup
        if self._warmup < arms.count:
            log.warning(
                f"bandit.warmup={self._warmup} is too short to try each of the {arms.count:,} "
                f"arms. The paper recommends {2 * arms.count:,} to {5 * arms.count:,}."
            )
        self.rewarded = 0
        self.maxima = np.zeros(arms.count)
        self.mean_maxima = np.ones(arms.count)
        self._competitors = arms.count

    def competitive_set(self) -> np.ndarray:
        """The arms whose mean running maximum reaches the best mean of a well-tried arm."""
        rounds = self.rewarded + 1 if self.competitive == "authors" else self.rewarded
        well_tried = self.pulls >= min(math.ceil(rounds / self.arms.count), self.pulls.max())
        leader = np.where(well_tried, self.means, -np.inf).argmax()
        competitive = self.mean_maxima >= self.means[leader]
        competitive[leader] = True  # rounding, or an integer maximum, could leave it out
        return np.flatnonzero(competitive)

    def choose(self) -> int:
        warming_up = self.rewarded < self._warmup
        authors = self.competitive == "authors"
        if warming_up and not authors:
            return super().choose()
        competitive = self.competitive_set()
        self._competitors = len(competitive)
        if warming_up:
            return super().choose()
        if not authors:
            return int(competitive[self._samples(competitive).argmax()])
        scores = np.zeros(self.arms.count)  # so an outsider wins if every draw is negative
        scores[competitive] = self._samples(competitive)
        return int(scores.argmax())

    def observe(self, arm: int, reward: float) -> None:
        super().observe(arm, reward)
        self.rewarded += 1
        counted = int(reward) if self.maximum == "integer" else reward
        self.maxima[arm] = max(self.maxima[arm], counted)
        self.mean_maxima[arm] += (self.maxima[arm] - self.mean_maxima[arm]) / self.pulls[arm]

    def status(self) -> dict[str, float]:
        return {"competitive": self._competitors}
