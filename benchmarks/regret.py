"""Simulated regret on 100 arms after 5,000 rounds, under both readings of the posterior."""

from itertools import product

from benchmarks.common import Row, over_seeds
from vfl_repro.bandits import Arms, Bandit, EmpiricalMaxTS, ThompsonSampling
from vfl_repro.bandits.simulation import GaussianArms, simulate

ROUNDS = 5000
SCALES = (0.1, 0.15, 0.2, 0.3, 0.5, 1.0)


def run() -> list[Row]:
    problem = GaussianArms(Arms(100, 1))
    rows = []
    for posterior, warmup in product(("variance", "std"), (None, 150, 200, 300, 500, 800)):
        bandit = EmpiricalMaxTS(warmup, posterior) if warmup else ThompsonSampling(posterior)
        regrets = [simulate(bandit, problem, ROUNDS, seed)["regret"].iloc[-1] for seed in range(20)]
        name = f"E-TS, t0={warmup}" if warmup else "TS"
        rows.append({"posterior": posterior, "bandit": name} | over_seeds(regrets, "regret"))
    return rows + _tuned(problem)


def _tuned(problem: GaussianArms) -> list[Row]:
    """Each policy at the posterior width, and warm-up, that is best on ten other seeds."""

    def regrets(bandit: Bandit, seeds: range) -> list[float]:
        return [simulate(bandit, problem, ROUNDS, seed)["regret"].iloc[-1] for seed in seeds]

    candidates: dict[str, dict[str, Bandit]] = {
        "TS": {f"scale={s}": ThompsonSampling(scale=s) for s in SCALES},
        "E-TS": {
            f"t0={t}, scale={s}": EmpiricalMaxTS(t, scale=s) for t in (150, 300) for s in SCALES
        },
    }
    rows = []
    for name, options in candidates.items():
        scores = {key: sum(regrets(one, range(100, 110))) for key, one in options.items()}
        best = min(scores, key=scores.__getitem__)
        row = {"posterior": "variance, tuned", "bandit": f"{name}, {best}"}
        rows.append(row | over_seeds(regrets(options[best], range(20)), "regret"))
    return rows
