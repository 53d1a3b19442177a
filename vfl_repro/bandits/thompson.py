"""Gaussian Thompson sampling, and E-TS (Yao et al., ICLR 2024), which prunes its arms."""

import logging

import numpy as np

from vfl_repro.bandits.base import Arms, Bandit
from vfl_repro.errors import require_choice, require_int, require_number

# The power of 1/(n+1) that gives the posterior's standard deviation.
POSTERIORS = {"variance": 0.5, "std": 1.0}

log = logging.getLogger(__name__)


class ThompsonSampling(Bandit):
    """After n pulls the posterior's variance, or with "std" its deviation, is 1/(n+1).

    `scale` multiplies the standard deviation.
    """

    def __init__(self, posterior: str = "variance", scale: float = 1.0) -> None:
        self._power = POSTERIORS[require_choice("bandit.posterior", posterior, POSTERIORS)]
        self.scale = require_number("bandit.scale", scale, above=True)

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
        self._deviations[arm] = self.scale / (self.pulls[arm] + 1) ** self._power


class EmpiricalMaxTS(ThompsonSampling):
    """TS for `warmup` rewarded rounds (2N if None), then TS over the competitive set.

    `maximum="integer"` and `competitive="authors"` follow its authors' code, and not their text.
    """

    def __init__(
        self,
        warmup: int | None = None,
        posterior: str = "variance",
        scale: float = 1.0,
        maximum: str = "real",
        competitive: str = "paper",
    ) -> None:
        super().__init__(posterior, scale)
        self.maximum = require_choice("bandit.maximum", maximum, ("real", "integer"))
        self.competitive = require_choice("bandit.competitive", competitive, ("paper", "authors"))
        self.warmup = None if warmup is None else require_int("bandit.warmup", warmup)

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
        rounds = self.rewarded + (self.competitive == "authors")
        well_tried = self.pulls >= min(-(-rounds // self.arms.count), self.pulls.max())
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
        self.maxima[arm] = max(
            self.maxima[arm], int(reward) if self.maximum == "integer" else reward
        )
        self.mean_maxima[arm] += (self.maxima[arm] - self.mean_maxima[arm]) / self.pulls[arm]

    def status(self) -> dict[str, float]:
        return {"competitive": self._competitors}
