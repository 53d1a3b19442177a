"""What the rounds have counted, and the metrics and tables of an evasion record."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from vfl_repro.analysis.statistics import wilson
from vfl_repro.bandits import Arms
from vfl_repro.evasion.oracle import Outcomes
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.server import Server, decisions
from vfl_repro.evasion.victim import Victim
from vfl_repro.federation.batches import EVALUATION_BATCH
from vfl_repro.support.runtime import full_precision

FAILED = 0  # in place of the queries that a success needed
FLOOR_DRAWS = 4000  # in all, which gives a standard error below 0.008


def client_numbers(members: Sequence[int]) -> str:
    """Clients as people number them. Spaces, because a spreadsheet reads 1-7 as a date."""
    return " ".join(str(member + 1) for member in members)


class Tally:
    """The outcomes so far: by arm, by sample of the `pool` and by the queries needed."""

    def __init__(self, pool: int) -> None:
        # How often the rounds attacked each sample of the pool, and how often it fell.
        self.attacks = np.zeros(pool, np.int64)
        self.successes = np.zeros(pool, np.int64)
        self.pulls: Counter[int] = Counter()
        self._needed: Counter[int] = Counter()
        # A sample's latest outcome only: seeing it again must not narrow an interval.
        self._by_arm: dict[int, dict[int, int]] = defaultdict(dict)
        # For each arm, every sample that ever fell through it.
        self.fell: dict[int, set[int]] = defaultdict(set)

    def measure(self, arm: int, samples: np.ndarray, outcomes: Outcomes) -> None:
        """Count outcomes for an arm, without counting them as a round."""
        needed = np.where(outcomes.success, np.maximum(outcomes.queries, 1), FAILED)
        self._by_arm[arm].update(zip(samples.tolist(), needed.tolist(), strict=True))
        self.fell[arm].update(samples[outcomes.success].tolist())

    def forget(self, arm: int) -> None:
        """Drop an arm's outcomes, to measure it anew. What the rounds counted stays."""
        self._by_arm[arm].clear()

    def fallen(self, arm: int) -> tuple[np.ndarray, np.ndarray]:
        """The distinct samples attacked through an arm, and whether each fell."""
        outcomes = self._by_arm[arm]
        needed = np.fromiter(outcomes.values(), np.int64)
        return np.fromiter(outcomes, np.int64), needed != FAILED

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
        asr = wilson(table["successes"], table["samples"])
        table = table.assign(asr=asr.mean, asr_low=asr.low, asr_high=asr.high)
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
        successes = [
            sum(count for needed, count in self._needed.items() if needed <= limit)
            for limit in budgets
        ]
        return pd.DataFrame({"budget": budgets, "asr": wilson(successes, self.attacks.sum()).mean})


@torch.no_grad()
def floor_by_sample(attacker: Attacker, tally: Tally) -> np.ndarray:
    """For each attacked sample of the pool, how often it reaches the goal with no perturbation."""
    server = attacker.server
    threat = attacker.threat
    victim = attacker.victim
    floor = np.zeros(len(attacker.pool))
    samples = np.flatnonzero(tally.attacks)
    if server.is_known_to_repeat or not len(samples):
        return floor
    draws = math.ceil(FLOOR_DRAWS / len(samples)) if server.randomised else 1
    rows = np.tile(attacker.pool[samples], draws)
    goals = threat.goals(victim.labels, victim.classes, attacker.settings.pool_seed)[rows]
    with full_precision():
        classes = decisions(server, victim.embeddings[rows], attacker.chunk).cpu().numpy()
    floor[samples] = ((classes == goals) == threat.targeted).reshape(draws, -1).mean(0)
    return floor


def summarise(
    attacker: Attacker, tally: Tally, floor: np.ndarray, rounds: pd.DataFrame, arms: pd.DataFrame
) -> dict[str, Any]:
    """The record's metrics; docs/records.md defines each. `arms` has the best one first."""
    labels = attacker.victim.labels
    best = arms.iloc[0]
    members = attacker.arms.members(int(best["arm"]))
    counted = "samples" if attacker.settings.asr_over == "batch" else "attacked"
    metrics = {
        "clean_accuracy": (attacker.predictions == labels).mean(),
        "undefended_accuracy": (attacker.undefended_predictions() == labels).mean(),
        "majority_rate": np.bincount(labels).max() / len(labels),
        "asr": _share(rounds, counted),
        "final_asr": _share(rounds.tail(max(1, len(rounds) // 10)), counted),
        "asr_floor": np.average(floor, weights=tally.attacks) if tally.attacks.any() else None,
        "asr_all": rounds["asr_all"].mean(),
        "queries": rounds["queries"].sum(),
        "best_clients": [member + 1 for member in members],
        "best_client_names": [attacker.victim.clients[member].name for member in members],
        "best_asr": best["asr"],
        "best_asr_interval": [best["asr_low"], best["asr_high"]],
        "best_median_queries": best["median_queries"],
        "best_ties": int(arms["tied"].iloc[1:].sum()),
    }
    if "regret" in rounds:
        metrics["regret"] = rounds["regret"].iloc[-1]
    return metrics


@torch.no_grad()
def plain_accuracy(victim: Victim) -> float:
    """With no defence and no clip."""
    server = Server()
    server.deploy(victim.top, victim.training, torch.Generator())
    with full_precision():
        classes = decisions(server, victim.embeddings, EVALUATION_BATCH)
    return float((classes.cpu().numpy() == victim.labels).mean())


def _share(rounds: pd.DataFrame, counted: str) -> float | None:
    """The ASR of these rounds, over the samples in the column `counted`."""
    if not rounds["attacked"].any():
        return None
    return float(rounds["successes"].sum() / rounds[counted].sum())


def class_table(
    attacker: Attacker, tally: Tally, floor: np.ndarray, arms: pd.DataFrame, names: Sequence[str]
) -> pd.DataFrame:
    """A row for each true class of the split."""
    labels = attacker.victim.labels
    present = np.unique(labels)
    pooled = labels[attacker.pool]

    def total(classes: np.ndarray, weights: np.ndarray | None = None) -> pd.Series:
        return pd.Series(np.bincount(classes, weights, present[-1] + 1)[present])

    attacked = total(pooled, tally.attacks)
    successes = total(pooled, tally.successes)
    # Seeing a sample again must not narrow the interval.
    distinct = total(pooled, tally.attacks > 0)
    asr = successes / attacked
    interval = wilson((asr * distinct).round().fillna(0), distinct)
    samples, fell = tally.fallen(int(arms["arm"].iloc[0]))
    return pd.DataFrame(
        {
            "class": present,
            "name": [names[label] if label < len(names) else str(label) for label in present],
            "samples": total(labels),
            "clean_accuracy": total(labels, attacker.predictions == labels) / total(labels),
            "attacked": attacked.astype(np.int64),
            "successes": successes.astype(np.int64),
            "asr": asr,
            "asr_low": np.minimum(interval.low, asr),
            "asr_high": np.maximum(interval.high, asr),
            "asr_floor": total(pooled, tally.attacks * floor) / attacked,
            "best_asr": total(pooled[samples], fell) / total(pooled[samples]),
        }
    )


def client_table(victim: Victim) -> pd.DataFrame:
    rows = [
        (number, client.name, width, ", ".join(client.holds))
        for number, (client, width) in enumerate(zip(victim.clients, victim.widths, strict=True), 1)
    ]
    return pd.DataFrame(rows, columns=["client", "name", "embedding_width", "holds"])
