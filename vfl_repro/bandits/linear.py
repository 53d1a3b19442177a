"""Thompson sampling on a Bayesian linear model of the reward, which never lists the arms."""

from dataclasses import dataclass

import numpy as np

from vfl_repro.bandits.base import Arms, Bandit
from vfl_repro.errors import UserError
from vfl_repro.support.settings import NonNegative, Positive, Settings

MAX_WEIGHTS = 2100  # the posterior is a dense square matrix; this allows 64 clients with pairs
SEARCH_STARTS = 4


@dataclass(eq=False)
class LinearTS(Settings, Bandit):
    """Thompson sampling on a linear model, for more arms than can be listed.

    The reward is a constant, plus a weight for each corrupted client and for each pair of them.

    Args:
        client_scale: The prior standard deviation of a client's weight.
        pair_scale: That of a pair's weight. 0 drops the pairs.
        noise: The standard deviation of a reward around the model's value.
    """

    group = "bandit"

    client_scale: Positive = 0.05
    pair_scale: NonNegative = 0.007
    noise: Positive = 0.02

    def start(self, arms: Arms, rng: np.random.Generator) -> None:
        super().start(arms, rng)
        paired = arms.clients if self.pair_scale > 0 and arms.corrupt > 1 else 0
        pairs = paired * (paired - 1) // 2
        weights = 1 + arms.clients + pairs
        if weights > MAX_WEIGHTS:
            raise UserError(
                f"bandit=linear_ts would need {weights:,} weights, and the limit "
                f"is {MAX_WEIGHTS:,}. Use bandit.pair_scale=0 or fewer clients."
            )
        self._pairs = np.triu_indices(paired, 1)
        prior = [1.0] + [self.client_scale] * arms.clients + [self.pair_scale] * pairs
        self._mean = np.zeros(len(prior))
        self._root = np.diag(prior)  # the covariance is root @ root.T
        self._last = arms.random(rng)

    def choose(self) -> int:
        weights = self._mean + self._root @ self.rng.standard_normal(len(self._mean))
        singles, pair_weights = np.split(weights[1:], [self.arms.clients])
        if not len(pair_weights):
            return self.arms.number(np.argsort(-singles)[: self.arms.corrupt].tolist())
        pairs = np.zeros((len(singles), len(singles)))
        pairs[self._pairs] = pair_weights
        pairs += pairs.T
        # The best arm under pair weights is hard to find, so climb from a few.
        starts = [self._last, *(self.arms.random(self.rng) for _ in range(SEARCH_STARTS - 1))]
        peaks = [_climb(self._mask(start), singles, pairs) for start in starts]
        best = max(peaks, key=lambda mask: mask @ singles + mask @ pairs @ mask / 2)
        self._last = self.arms.number(np.flatnonzero(best).tolist())
        return self._last

    def observe(self, arm: int, reward: float) -> None:
        mask = self._mask(arm)
        features = np.concatenate([[1.0], mask, mask[self._pairs[0]] * mask[self._pairs[1]]])
        # Potter's square-root update: no factorisation, and the covariance stays positive.
        projected = features @ self._root
        variance = projected @ projected + self.noise**2
        gain = self._root @ projected / variance
        self._mean += gain * (reward - features @ self._mean)
        self._root -= np.outer(gain / (1 + self.noise / np.sqrt(variance)), projected)

    def _mask(self, arm: int) -> np.ndarray:
        mask = np.zeros(self.arms.clients)
        mask[list(self.arms.members(arm))] = 1
        return mask


def _climb(mask: np.ndarray, singles: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Swap one client for another, the best swap first, until none helps."""
    while not mask.all():
        inside = np.flatnonzero(mask)
        outside = np.flatnonzero(mask == 0)
        worth = singles + pairs @ mask
        gains = worth[outside] - worth[inside, None] - pairs[inside][:, outside]
        leaver, joiner = divmod(int(gains.argmax()), len(outside))
        if gains[leaver, joiner] <= 1e-12:
            break
        mask[inside[leaver]] = 0
        mask[outside[joiner]] = 1
    return mask
