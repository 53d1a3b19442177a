"""Simulated regret on 100 arms after 5,000 rounds, under both readings of the posterior."""

from itertools import product

from benchmarks.common import Row, over_seeds
from vfl_repro.bandits import Arms, Bandit, EmpiricalMaxTS, ThompsonSampling
from vfl_repro.bandits.simulation import GaussianArms, simulate

ROUNDS = 5000
SEEDS = range(20)
TUNING_SEEDS = range(100, 110)
SCALES = (0.1, 0.15, 0.2, 0.3, 0.5, 1.0)


def run() -> list[Row]:
    problem = GaussianArms(Arms(100, 1))
    rows = []
    for posterior, warmup in product(("variance", "std"), (None, 150, 200, 300, 500, 800)):
        bandit = EmpiricalMaxTS(warmup, posterior) if warmup else ThompsonSampling(posterior)
        regrets = _regrets(bandit, problem, SEEDS)
        name = f"E-TS, t0={warmup}" if warmup else "TS"
        rows.append({"posterior": posterior, "bandit": name} | over_seeds(regrets, "regret"))
    return rows + _tuned(problem)


def _regrets(bandit: Bandit, problem: GaussianArms, seeds: range) -> list[float]:
    return [simulate(bandit, problem, ROUNDS, seed)["regret"].iloc[-1] for seed in seeds]


def _tuned(problem: GaussianArms) -> list[Row]:
    """Each policy at the posterior width, and warm-up, that is best on ten other seeds."""
    candidates: dict[str, dict[str, Bandit]] = {
        "TS": {f"scale={scale}": ThompsonSampling(scale=scale) for scale in SCALES},
        "E-TS": {
            f"t0={warmup}, scale={scale}": EmpiricalMaxTS(warmup, scale=scale)
            for warmup, scale in product((150, 300), SCALES)
        },
    }
    rows = []
    for name, options in candidates.items():
        scores = {
            key: sum(_regrets(bandit, problem, TUNING_SEEDS)) for key, bandit in options.items()
        }
        best = min(scores, key=lambda key: scores[key])
        row = {"posterior": "variance, tuned", "bandit": f"{name}, {best}"}
        rows.append(row | over_seeds(_regrets(options[best], problem, SEEDS), "regret"))
    return rows
