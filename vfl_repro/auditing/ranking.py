"""Ranks parties by how little they need to change to flip a decision."""

from functools import partial

import numpy as np
import pandas as pd
import scipy
import torch

from vfl_repro.auditing.scope import Scope
from vfl_repro.auditing.target import Target
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.worst_case import GLANCE, worst_case

SAMPLES = 200
SMALLEST = -10  # the search runs from 2⁻¹⁰ of each value's range to all of it
HALVINGS = 7
NEVER = 1.0  # as a logarithm too: a decision that did not flip counts as needing twice the range
SEARCH_QUERIES = 100
CLEARLY = 1.25  # times what the first party needs; closer than that is a tie
MISS = 0.05  # the chance that an interval misses
COLUMNS = ["party", "change", "low", "high", "flipped", "samples", "tied"]


def rank(target: Target, scope: Scope) -> pd.DataFrame:
    """A row for each untrusted party, the most exposed first."""
    queries = min(scope.threat.queries, SEARCH_QUERIES * scope.threat.repeats)
    threat = Threat(range="value", queries=queries, repeats=scope.threat.repeats)
    rows = target.correct(scope.among(threat, scope.untrusted))[:SAMPLES]
    if len(rows) < 2:
        return ranked({})
    needs = {}
    for party in scope.untrusted:
        alone = scope.among(threat, [party])
        search = partial(_least_change, target, alone, rows)
        found = target.steps.kept(target.key("least change", alone), search)
        needs[scope.names[party]] = np.array(found)
    return ranked(needs)


def _least_change(target: Target, threat: Threat, rows: np.ndarray) -> np.ndarray:
    """For each sample, log₂ of the smallest β at which an attack flipped it, by bisection."""
    betas = torch.ones(len(target.labels), device=target.victim.embeddings.device)

    def flips(samples: np.ndarray, log_betas: np.ndarray) -> np.ndarray:
        betas[samples] = torch.as_tensor(2**log_betas).to(betas)
        return worst_case(target.on(samples, threat, betas), GLANCE).fallen

    falls = flips(rows, np.zeros(len(rows)))
    least = np.where(falls, 0.0, NEVER)
    if falls.any():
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
        count = len(own)
        sizes = np.where(own < NEVER, 2**own, np.inf)
        # The median's interval leaves out this many values at either end.
        beyond = max(0, int(scipy.stats.binom.ppf(MISS / 2, count, 0.5)) - 1)
        more = needs[name] - needs[names[0]]
        quantile = scipy.stats.t.ppf(1 - MISS / len(names), count - 1)
        surely_more = more.mean() - quantile * more.std(ddof=1) / np.sqrt(count)
        rows.append(
            {
                "party": name,
                "change": sizes[count // 2],
                "low": sizes[beyond],
                "high": sizes[-1 - beyond],
                "flipped": (own < NEVER).mean(),
                "samples": count,
                "tied": surely_more <= np.log2(CLEARLY),
            }
        )
    return pd.DataFrame(rows, columns=COLUMNS)
