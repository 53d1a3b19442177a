"""The bracket: how many samples are broken, undecided and proved as the threat grows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from vfl_repro.evasion.verdicts.certifier import Certifier
from vfl_repro.evasion.verdicts.standing import Standing, check_sound

MULTIPLES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)  # of the run's own bound


def bracket(main: Standing, certifier: Certifier, attacks: Sequence[str]) -> pd.DataFrame:
    """A row for each bound. What it finds that also holds at the run's bound goes into `main`."""
    attacker, threat = main.attacker, main.threat
    key = "beta" if threat.reach == "bounded" else "share"
    own, pool = getattr(threat, key), len(attacker.pool)
    sizes, chosen = [own], np.ones(pool, bool)
    if threat.reach != "any" and attacker.settings.bracket:
        sizes = sorted({own * k if key == "beta" else min(1.0, own * k) for k in MULTIPLES})
        order = np.random.default_rng([attacker.settings.pool_seed, 3]).permutation(pool)
        chosen[order[attacker.settings.bracket :]] = False
    right = main.wanted & chosen

    # A break holds at every larger bound, and a proof at every smaller one.
    fallen, certified = [np.zeros(pool, bool)], []
    for size in sizes:
        standing = main
        if size != own:
            known = main.certified if size < own else fallen[-1]
            wanted = right & ~fallen[-1] & ~known
            standing = Standing(attacker, replace(threat, **{key: size}), wanted, certifier)
            standing.attack(attacks, witnessed=size < own)
            standing.tighten()
        if size < own:
            for name, fell in standing.broken_by.items():
                main.add(name, standing.broken & fell)
        elif size > own:
            main.proved |= standing.proved
            check_sound(main.proved, main.broken, attacker)
        fallen.append(fallen[-1] | (standing.fallen & right))
        certified.append(standing.certified & right)
    proved = np.logical_or.accumulate(certified[::-1])[::-1].sum(1)
    broken, count = np.sum(fallen[1:], axis=1), chosen.sum()
    return pd.DataFrame(
        {
            "size": sizes if threat.reach != "any" else [np.nan],
            "samples": count,
            "wrong": 1 - right.sum() / count,
            "broken": broken / count,
            "undecided": (right.sum() - broken - proved) / count,
            "proved": proved / count,
        }
    )
