"""The metrics and tables of an evasion record, from what its rounds have counted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from vfl_repro.analysis.statistics import wilson
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.rounds.tally import Tally
from vfl_repro.evasion.server import Server, decisions
from vfl_repro.evasion.victim import Victim
from vfl_repro.federation.batches import EVALUATION_BATCH
from vfl_repro.support.runtime import full_precision

FLOOR_DRAWS = 4000  # in all, which gives a standard error below 0.008


@torch.no_grad()
def floor_by_sample(attacker: Attacker, tally: Tally) -> np.ndarray:
    """For each attacked sample of the pool, how often it reaches the goal with no perturbation."""
    server, threat, victim = attacker.server, attacker.threat, attacker.victim
    floor, samples = np.zeros(len(attacker.pool)), np.flatnonzero(tally.attacks)
    # Our other servers repeat the answer for which the sample was attacked. A user's is asked.
    repeatable = not server.randomised and type(server).__module__.startswith("vfl_repro.")
    if repeatable or not len(samples):
        return floor
    draws = -(-FLOOR_DRAWS // len(samples)) if server.randomised else 1
    rows = np.tile(attacker.pool[samples], draws)
    goals = threat.goals(victim.labels, victim.classes, attacker.settings.pool_seed)[rows]
    with full_precision():
        classes = decisions(server, victim.embeddings[rows], attacker.chunk).cpu().numpy()
    floor[samples] = ((classes == goals) == threat.targeted).reshape(draws, -1).mean(0)
    return floor


def summarise(
    attacker: Attacker, tally: Tally, floor: np.ndarray, rounds: pd.DataFrame, arms: pd.DataFrame
) -> dict[str, Any]:
    labels, best = attacker.victim.labels, arms.iloc[0]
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
    return metrics | ({"regret": rounds["regret"].iloc[-1]} if "regret" in rounds else {})


@torch.no_grad()
def plain_accuracy(victim: Victim) -> float:
    """With no defence and no clip."""
    server = Server()
    server.deploy(victim.top, victim.training, torch.Generator())
    with full_precision():
        classes = decisions(server, victim.embeddings, EVALUATION_BATCH)
    return float((classes.cpu().numpy() == victim.labels).mean())


def _share(rounds: pd.DataFrame, counted: str) -> float | None:
    if not rounds["attacked"].any():
        return None
    return float(rounds["successes"].sum() / rounds[counted].sum())


def class_table(
    attacker: Attacker, tally: Tally, floor: np.ndarray, arms: pd.DataFrame, names: Sequence[str]
) -> pd.DataFrame:
    """A row for each true class of the split."""
    labels = attacker.victim.labels
    present, pooled = np.unique(labels), labels[attacker.pool]

    def total(classes: np.ndarray, weights: np.ndarray | None = None) -> pd.Series:
        return pd.Series(np.bincount(classes, weights, present[-1] + 1)[present])

    attacked, successes = total(pooled, tally.attacks), total(pooled, tally.successes)
    # Seeing a sample again must not narrow the interval.
    distinct = total(pooled, tally.attacks > 0)
    asr = successes / attacked
    interval = wilson((asr * distinct).round().fillna(0), distinct)
    samples, fell = tally.fallen(int(arms["arm"].iloc[0]))
    return pd.DataFrame(
        {
            "class": present,
            "name": [names[k] if k < len(names) else str(k) for k in present],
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
