"""Bandits on 16 clients, where arms are too many to try. Each is tuned on validation samples."""

import logging
from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.common import SEEDS, SMALL, TUNING_SEED, Row, grid, over_seeds, spelt, victim
from vfl_repro import bandits
from vfl_repro.bandits import Arms, Bandit
from vfl_repro.bandits.simulation import GaussianArms, simulate
from vfl_repro.evasion import Server, SignHunter, Threat
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.rounds.callback import arrivals
from vfl_repro.evasion.settings import RoundSettings

# Plays a bandit with a seed, and gives the true mean of the arm played in each round.
Play = Callable[[Bandit, int], np.ndarray]

CLIENTS = 16
TUNING_SEEDS = range(TUNING_SEED, TUNING_SEED + 3)
BUDGET = 100
LATE = slice(275, 300)
POOL = 256
BATCH = 128
ROUNDS = 4000
HALF_ROUNDS = 600
# The deviation's two forms are both covered, and widths down to a thirtieth of the paper's.
WIDTHS = {"posterior": ("variance", "std"), "scale": (0.03, 0.1, 0.3, 1.0)}
POLICIES: dict[str, tuple[Callable[..., Bandit], list[dict[str, Any]]]] = {
    "linear_ts": (
        bandits.LinearTS,
        grid(client_scale=(0.05,), pair_scale=(0, 0.007, 0.02), noise=(0.01, 0.02, 0.04, 0.1)),
    ),
    "ets": (bandits.EmpiricalMaxTS, grid(warmup=(0, 200, 1820, 3640), **WIDTHS)),
    "ts": (bandits.ThompsonSampling, grid(**WIDTHS)),
    "greedy": (bandits.Greedy, grid(trials=(2, 5, 10, 20))),
    "random": (bandits.RandomArm, [{}]),
}


class Replay:
    """The evasion rounds without their logging, on outcomes that are each computed once."""

    def __init__(self, split: str, corrupt: int, beta: float) -> None:
        threat = Threat("untargeted", corrupt, beta, queries=BUDGET)
        model = f"{SMALL} dataset.clients={CLIENTS} dataset.layout=pixels"
        attacker = Attacker(
            victim(model, split), Server(), SignHunter(), threat, RoundSettings(pool=POOL)
        )
        self.arms = attacker.arms
        self.attackable = attacker.attackable
        samples = np.flatnonzero(self.attackable)

        @cache
        def successes(arm: int) -> np.ndarray:
            found = np.zeros(POOL, dtype=bool)
            found[samples] = attacker.outcomes(arm, samples).success
            return found

        self.successes = successes

    def asr(self, arm: int) -> float:
        return self.successes(arm).sum() / self.attackable.sum()

    def play(self, bandit: Bandit, seed: int, rounds: int) -> np.ndarray:
        """The true ASR of the arm played in each round."""
        bandit_rng, order_rng = np.random.default_rng(seed).spawn(2)
        bandit.start(self.arms, bandit_rng)
        played = []
        for batch in islice(arrivals(POOL, BATCH, order_rng), rounds):
            arm = bandit.choose()
            bandit.observe(arm, self.successes(arm)[batch].sum() / self.attackable[batch].sum())
            played.append(self.asr(arm))
        return np.array(played)


def run() -> list[Row]:
    logging.getLogger("vfl_repro.bandits").setLevel(logging.ERROR)  # short warm-ups are intended
    tuning = Replay("validation", corrupt=4, beta=0.15)
    tuned = _tune(lambda bandit, seed: tuning.play(bandit, seed, ROUNDS))
    four = Replay("test", corrupt=4, beta=0.15)
    best = max(four.asr(arm) for arm in range(four.arms.count))
    rows = _rows("C=4", tuned, lambda bandit, seed: four.play(bandit, seed, ROUNDS), best)

    eight = Replay("test", corrupt=8, beta=0.1)
    rows += _rows("C=8", tuned, lambda bandit, seed: eight.play(bandit, seed, HALF_ROUNDS))

    problem = GaussianArms(Arms(CLIENTS, 4), variance=0.01, shuffle_seed=0)

    def unstructured(bandit: Bandit, seed: int) -> np.ndarray:
        return problem.means[simulate(bandit, problem, ROUNDS, seed)["arm"]]

    return rows + _rows("no structure", _tune(unstructured), unstructured, problem.means.max())


def _tune(play: Play) -> dict[str, dict[str, Any]]:
    """Each policy's settings with the most reward."""
    tuned = {}
    for name, (kind, candidates) in POLICIES.items():
        scores = [
            sum(play(kind(**settings), seed).sum() for seed in TUNING_SEEDS)
            for settings in candidates
        ]
        tuned[name] = candidates[int(np.argmax(scores))]
        print(name, tuned[name], flush=True)
    return tuned


def _rows(
    setting: str, tuned: dict[str, dict[str, Any]], play: Play, best: float | None = None
) -> list[Row]:
    """Without `best`, regret is counted against the best arm that any policy played."""
    played = {
        name: np.array([play(POLICIES[name][0](**settings), seed) for seed in SEEDS])
        for name, settings in tuned.items()
    }
    best = best or max(values.max() for values in played.values())
    return [
        {"setting": setting, "rounds": values.shape[1], "best": round(best, 4), "bandit": name}
        | {"settings": spelt(tuned[name])}
        | over_seeds(values[:, LATE].mean(1) / best, "share_of_best_at_300")
        | over_seeds((best - values).sum(1), "regret")
        for name, values in played.items()
    ]
