"""A whole evasion run, from a victim to its record."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.bandits import Arms, Bandit, FixedArm
from vfl_repro.errors import UserError
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.deliverables import Witnesses
from vfl_repro.evasion.rounds import cautions, metrics
from vfl_repro.evasion.rounds.attacker import Attacker, check_budget, has_fixed_outcomes
from vfl_repro.evasion.rounds.callback import play_rounds
from vfl_repro.evasion.rounds.metrics import Tally
from vfl_repro.evasion.rounds.robustness import add_worst_case, check_size
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.victim import Victim
from vfl_repro.records.record import Record
from vfl_repro.records.tracking import Tracker
from vfl_repro.support.progress import progress
from vfl_repro.support.runtime import RowLogger
from vfl_repro.support.settings import whole_number

# The play-off attacks a quarter as many samples as the rounds did, or as many after a short run.
SHARE_OF_ROUNDS = 0.25
SHORT_RUN = 2000
FEWEST_SAMPLES = 8  # for each arm and stage


class Campaign:
    """Rounds in which a bandit picks the clients to corrupt, and then the worst case.

    It checks all it can when made, so that a mistake costs no training. `names` are the clients'.
    """

    def __init__(
        self,
        names: Sequence[str],
        bandit: Bandit,
        attack: Attack,
        server: Server,
        threat: Threat,
        settings: RoundSettings,
    ) -> None:
        self.bandit = bandit
        self.attack = attack
        self.server = server
        self.threat = threat
        self.settings = settings
        untrusted = threat.corruptible(names)
        self.arms = Arms(len(untrusted), threat.corrupt)
        if settings.certify or settings.cross_check:
            self.arms.listed("certify=true" if settings.certify else "cross_check")
        if isinstance(bandit, FixedArm) and bandit.clients is not None and threat.trusted:
            bandit.clients = _among(untrusted, bandit.clients, len(names))
        check_budget(attack, threat)
        if settings.measure_arms:
            self.arms.listed("measure_arms=true")
            if not has_fixed_outcomes(attack, server, threat, settings):
                raise UserError(
                    "measure_arms=true needs an attack without memory, a server that is not "
                    "randomised and a threat.range other than the batch's: otherwise an arm has no "
                    "fixed ASR. Set measure_arms=false."
                )
        bandit_rng, self._order_rng = np.random.default_rng(settings.seed).spawn(2)
        bandit.start(self.arms, bandit_rng)

    def run(
        self,
        victim: Victim,
        tracker: Tracker | None = None,
        class_names: Sequence[str] = (),
        witnesses: Witnesses | None = None,
    ) -> Record:
        """`tracker` gets each round, once the run is sure to start."""
        attacker = Attacker(
            victim,
            self.server,
            self.attack,
            threat=self.threat,
            settings=self.settings,
            witnesses=witnesses,
        )
        check_size(attacker)
        notes = cautions.before_rounds(attacker)
        tally = Tally(len(attacker.pool))
        true_asr = self._measure(attacker, tally) if self._should_measure(attacker) else None
        tracker = tracker or Tracker()
        tracker.start()
        logger = False if type(tracker) is Tracker else RowLogger(tracker.log)
        rows = play_rounds(
            attacker, self.bandit, tally, true_asr=true_asr, rng=self._order_rng, logger=logger
        )
        rounds = pd.DataFrame(rows)
        # These two come last, since they use up random draws that the rounds would have had.
        floor = metrics.floor_by_sample(attacker, tally)
        played_off = play_off(attacker, tally) if self.attack.has_memory else 0

        arms = tally.arm_table(attacker.arms)
        tables = {
            "arms": arms,
            "clients": metrics.client_table(victim),
            "classes": metrics.class_table(attacker, tally, floor, arms=arms, names=class_names),
        }
        if not self.server.randomised:
            tables["budget"] = tally.budget_table(self.threat.queries)
            tables["queries_needed"] = tally.needed_table()
        record = Record(
            "evasion",
            metrics.summarise(attacker, tally, floor, rounds=rounds, arms=arms),
            rounds,
            notes=notes + cautions.after_rounds(attacker, floor),
            device=str(victim.embeddings.device),
            tables=tables,
            details={
                "client_names": [client.name for client in victim.clients],
                "arms": self.arms.count,
                "all_arms_measured": true_asr is not None,
                "attack_has_memory": self.attack.has_memory,
                "play_off_attacks": played_off,
            },
        )
        measured = true_asr is not None
        add_worst_case(record, attacker, tally, measured=measured, class_names=class_names)
        return record

    def _should_measure(self, attacker: Attacker) -> bool:
        if not attacker.shareable or not attacker.attackable.any():
            return False
        if self.settings.measure_arms is not None:
            return self.settings.measure_arms
        # By default, only if that attacks no more samples than the rounds would.
        pool = len(attacker.pool)
        return self.arms.count * pool <= self.settings.rounds * min(self.settings.batch_size, pool)

    def _measure(self, attacker: Attacker, tally: Tally) -> np.ndarray:
        """Attack the whole pool through every arm, and return each arm's ASR."""
        samples = np.flatnonzero(attacker.attackable)
        true_asr = np.zeros(self.arms.count)
        # Each seed takes its own order, so that parallel jobs fill different arms of the store.
        order = np.random.default_rng(self.settings.seed).permutation(self.arms.count).tolist()
        with progress("Measuring every arm", len(order)) as advance:
            for arm in order:
                outcomes = attacker.outcomes(arm, samples)
                tally.measure(arm, samples, outcomes)
                true_asr[arm] = outcomes.success.mean()
                advance()
        return true_asr


def play_off(attacker: Attacker, tally: Tally) -> int:
    """Rank the arms fairly after an attack with memory, which was weaker in its first rounds.

    Successive halving: the played arms face the same samples, and the better half goes on.
    The outcomes replace the arms' own in `tally`. Returns how many attacks that took.
    """
    arms = sorted(tally.pulls)
    if len(arms) < 2 or not tally.attacks.any():
        return 0
    played = int(tally.attacks.sum())
    stages = math.ceil(math.log2(len(arms)))
    each_stage = max(SHARE_OF_ROUNDS * played, min(played, SHORT_RUN)) / stages
    rng = np.random.default_rng([attacker.settings.seed, 2])
    left = rng.permutation(np.flatnonzero(attacker.attackable))
    attacks = 0
    for arm in arms:
        tally.forget(arm)
    with progress("Play-off", stages) as advance:
        for _ in range(stages):
            count = max(FEWEST_SAMPLES, int(each_stage / len(arms)))
            # Round and round a small pool: a later outcome replaces an earlier one.
            samples = left[:count]
            left = np.roll(left, -count)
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


def _among(untrusted: Sequence[int], clients: Any, count: int) -> list[int]:
    """Clients' numbers as a bandit counts them, from 1 and without the trusted ones."""
    given = clients if isinstance(clients, list | tuple) else [clients]
    members = [whole_number("bandit.clients", client, 1, count) - 1 for client in given]
    if not set(members) <= set(untrusted):
        raise UserError(f"bandit.clients={list(given)} names a client in threat.trusted.")
    return [untrusted.index(member) + 1 for member in members]
