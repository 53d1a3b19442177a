"""Ranking the arms fairly after an attack with memory, which was weaker in its first rounds."""

import math

import numpy as np

from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.rounds.tally import Tally
from vfl_repro.support.progress import progress

# It attacks a quarter as many samples as the rounds did, or as many after a short run.
SHARE_OF_ROUNDS, SHORT_RUN = 0.25, 2000
FEWEST_SAMPLES = 8  # for each arm and stage


def play_off(attacker: Attacker, tally: Tally) -> int:
    """Successive halving: the played arms face the same samples, and the better half goes on.

    The outcomes replace the arms' own in `tally`. Returns how many attacks that took.
    """
    arms = sorted(tally.pulls)
    if len(arms) < 2 or not tally.attacks.any():
        return 0
    played, stages = int(tally.attacks.sum()), math.ceil(math.log2(len(arms)))
    each_stage = max(SHARE_OF_ROUNDS * played, min(played, SHORT_RUN)) / stages
    rng = np.random.default_rng([attacker.settings.seed, 2])
    left, attacks = rng.permutation(np.flatnonzero(attacker.attackable)), 0
    for arm in arms:
        tally.forget(arm)
    with progress("Play-off", stages) as advance:
        for _ in range(stages):
            count = max(FEWEST_SAMPLES, int(each_stage / len(arms)))
            # Round and round a small pool: a later outcome replaces an earlier one.
            samples, left = left[:count], np.roll(left, -count)
            # In turns, so that what the attack still learns helps all alike.
            for start in range(0, len(samples), attacker.settings.batch_size):
                batch = samples[start : start + attacker.settings.batch_size]
                for arm in arms:
                    tally.measure(arm, batch, attacker.outcomes(arm, batch))
            attacks += len(samples) * len(arms)
            ranked = tally.arm_table(attacker.arms)["arm"]
            arms = ranked[ranked.isin(arms)].tolist()[: math.ceil(len(arms) / 2)]
            advance()
    return attacks
