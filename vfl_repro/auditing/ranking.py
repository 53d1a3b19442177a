"""Ranks parties by how little they need to change to flip a decision."""

from functools import partial

import numpy as np
import pandas as pd
import scipy
import torch

from vfl_repro.auditing.plan import Scope
from vfl_repro.auditing.target import Target
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.worst_case import Standing

SAMPLES = 200
SMALLEST, HALVINGS = -10, 7  # the search runs from 2⁻¹⁰ of each value's range to all of it
NEVER = 1.0  # as a logarithm too: a decision that did not flip counts as needing twice the range
SEARCH_QUERIES = 100
CLEARLY = 1.25  # times what the first party needs; closer than that is a tie


def rank(target: Target, scope: Scope) -> pd.DataFrame:
    """A row for each untrusted party, the most exposed first."""
    queries = min(scope.threat.queries, SEARCH_QUERIES * scope.threat.repeats)
    threat = Threat(range="value", queries=queries, repeats=scope.threat.repeats)
    rows = target.correct(scope.among(threat, scope.untrusted))[:SAMPLES]
    needs = {}
    for party in scope.untrusted if len(rows) > 1 else ():
        alone = scope.among(threat, [party])
        search = partial(_least_change, target, alone, rows)
        found = target.steps.kept(target.key("least change", alone), search)
        needs[scope.names[party]] = np.array(found)
    return ranked(needs)


def _least_change(target: Target, threat: Threat, rows: np.ndarray) -> np.ndarray:
    """For each sample, log₂ of the smallest β at which an attack flipped it, by bisection."""
    betas = torch.ones(len(target.labels), device=target.victim.embeddings.device)

    def flips(some: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        betas[some] = torch.as_tensor(2**sizes).to(betas)
        attacker = target.on(some, threat, betas)
        standing = Standing(attacker, threat, np.ones(len(some), bool), None)
        target.attack_quickly(standing)
        return standing.fallen

    least = np.where(flips(rows, np.zeros(len(rows))), 0.0, NEVER)
    if (falls := least == 0).any():
        for halving in range(1, HALVINGS + 1):
            trial = least[falls] + SMALLEST / 2**halving
            least[falls] = np.where(flips(rows[falls], trial), trial, least[falls])
    return least


def ranked(needs: dict[str, np.ndarray]) -> pd.DataFrame:
    """`needs` has each party's log₂ β for the same samples.

    A party is `tied` with the first unless it needs clearly more, with 95% confidence over all.
    """
    names = sorted(needs, key=lambda name: (np.median(needs[name]), needs[name].mean()))
    rows = []
    for name in names:
        own = np.sort(needs[name])
        more = needs[name] - needs[names[0]]
        quantile = scipy.stats.t.ppf(1 - 0.05 / len(names), len(own) - 1)
        at_least = more.mean() - quantile * more.std(ddof=1) / np.sqrt(len(own))
        beyond = max(0, int(scipy.stats.binom.ppf(0.025, len(own), 0.5)) - 1)
        sizes = np.where(own < NEVER, 2**own, np.inf)
        median = sizes[len(own) // 2], sizes[beyond], sizes[-1 - beyond]
        rows.append((name, *median, (own < NEVER).mean(), len(own), at_least <= np.log2(CLEARLY)))
    columns = ["party", "change", "low", "high", "flipped", "samples", "tied"]
    return pd.DataFrame(rows, columns=columns)
