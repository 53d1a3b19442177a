"""What the rounds have shown: ASR by arm, by sample and by query budget."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from vfl_repro.analysis.statistics import wilson
from vfl_repro.bandits import Arms
from vfl_repro.evasion.oracle import Outcomes

FAILED = 0


def client_numbers(members: Sequence[int]) -> str:
    """Clients as people number them. Spaces, because a spreadsheet reads 1-7 as a date."""
    return " ".join(str(member + 1) for member in members)


class Tally:
    def __init__(self, pool: int) -> None:
        # How often the rounds attacked each sample of the pool, and how often it fell.
        self.attacks, self.successes = np.zeros(pool, np.int64), np.zeros(pool, np.int64)
        self.pulls: Counter[int] = Counter()
        self._needed: Counter[int] = Counter()
        # A sample's latest outcome only: seeing it again must not narrow an interval.
        self._by_arm: dict[int, dict[int, int]] = defaultdict(dict)
        # For each arm, every sample that ever fell through it.
        self.fell: dict[int, set[int]] = defaultdict(set)

    def measure(self, arm: int, samples: np.ndarray, outcomes: Outcomes) -> None:
        needed = np.where(outcomes.success, np.maximum(outcomes.queries, 1), FAILED)
        self._by_arm[arm].update(zip(samples.tolist(), needed.tolist(), strict=True))
        self.fell[arm].update(samples[outcomes.success].tolist())

    def forget(self, arm: int) -> None:
        """Drop an arm's outcomes, to measure it anew. What the rounds counted stays."""
        self._by_arm[arm].clear()

    def fallen(self, arm: int) -> tuple[np.ndarray, np.ndarray]:
        """The distinct samples attacked through an arm, and whether each fell."""
        outcomes = self._by_arm[arm]
        return np.fromiter(outcomes, np.int64), np.fromiter(outcomes.values(), np.int64) != FAILED

    def add_round(self, arm: int, samples: np.ndarray, outcomes: Outcomes) -> None:
        self.measure(arm, samples, outcomes)
        self.pulls[arm] += 1
        np.add.at(self.attacks, samples, 1)
        np.add.at(self.successes, samples, outcomes.success)
        self._needed.update(outcomes.queries[outcomes.success].tolist())

    def arm_table(self, arms: Arms) -> pd.DataFrame:
        """A row per arm seen, the one whose ASR is surest to be high first."""
        rows = []
        for arm, outcomes in sorted(self._by_arm.items()):
            needed = [queries for queries in outcomes.values() if queries != FAILED]
            median = np.median(needed) if needed else np.nan
            clients = client_numbers(arms.members(arm))
            rows.append((arm, clients, self.pulls[arm], len(outcomes), len(needed), median))
        columns = ["arm", "clients", "pulls", "samples", "successes", "median_queries"]
        table = pd.DataFrame(rows, columns=columns)
        table["asr"], table["asr_low"], table["asr_high"] = wilson(table.successes, table.samples)
        ranked = table.sort_values(["asr_low", "median_queries"], ascending=[False, True])
        best = ranked.iloc[0]
        # Tied: the ASR of either lies within the other's interval.
        tied = (ranked["asr"] >= best["asr_low"]) | (ranked["asr_high"] >= best["asr"])
        return ranked.assign(tied=tied).reset_index(drop=True)

    def needed_table(self) -> pd.DataFrame:
        """How many successes took each number of queries."""
        return pd.DataFrame(sorted(self._needed.items()), columns=["queries", "successes"])

    def budget_table(self, budget: int) -> pd.DataFrame:
        """The ASR of all rounds had each sample been cut off after fewer queries."""
        powers = 10 ** np.arange(10)
        grid = np.outer(powers, [1, 1.5, 2, 2.5, 3, 4, 5, 7]).round().astype(np.int64)
        budgets = np.unique(np.minimum(grid, budget))
        successes = [sum(n for needed, n in self._needed.items() if needed <= b) for b in budgets]
        return pd.DataFrame({"budget": budgets, "asr": wilson(successes, self.attacks.sum()).mean})
