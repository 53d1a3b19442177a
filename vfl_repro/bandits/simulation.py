"""Bandits on simulated arms with Gaussian rewards."""

import math

import numpy as np
import pandas as pd

from vfl_repro.bandits.base import Arms, Bandit, checked_choice
from vfl_repro.support.progress import progress
from vfl_repro.support.settings import NonNegative, Proportion, checked, whole_number

MAX_ROUNDS = 5_000_000


class GaussianArms:
    """Arms whose rewards are Gaussian, with the means 0, 1/levels, 2/levels … repeated.

    Args:
        arms: The arms.
        levels: How many different means there are.
        best_mean: If given, the mean of the last arm.
        variance: The variance of a reward.
        shuffle_seed: If given, it shuffles the means, which then owe nothing to an arm's clients.
    """

    def __init__(
        self,
        arms: Arms,
        levels: int = 100,
        best_mean: float | None = None,
        variance: float = 0.1,
        shuffle_seed: int | None = None,
    ) -> None:
        count = arms.listed("The simulation")
        levels = min(whole_number("levels", levels, 1), count)
        self.arms = arms
        self.deviation = math.sqrt(checked("variance", variance, NonNegative))
        self.means = np.arange(count) % levels / levels
        if best_mean is not None:
            self.means[-1] = checked("best_mean", best_mean, Proportion)
        if shuffle_seed is not None:
            np.random.default_rng(shuffle_seed).shuffle(self.means)


def simulate(bandit: Bandit, problem: GaussianArms, rounds: int, seed: int) -> pd.DataFrame:
    """A row per round. Rewards are clipped to [0, 1]; regret counts the unclipped means."""
    rounds = whole_number("rounds", rounds, 1, MAX_ROUNDS)
    bandit_rng, reward_rng = np.random.default_rng(seed).spawn(2)
    bandit.start(problem.arms, bandit_rng)
    rows = []
    with progress("Rounds", rounds) as advance:
        for number, noise in enumerate(reward_rng.normal(0, problem.deviation, rounds), 1):
            arm = checked_choice(bandit)
            reward = min(1.0, max(0.0, problem.means[arm] + noise))
            rows.append({"round": number, "arm": arm, "reward": reward, **bandit.status()})
            bandit.observe(arm, reward)
            advance()
    table = pd.DataFrame(rows)
    table["regret"] = (problem.means.max() - problem.means[table["arm"]]).cumsum()
    return table
