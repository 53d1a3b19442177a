"""A whole evasion run, from a victim to its record. The command line and `audit` both end here."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.bandits import Arms, Bandit
from vfl_repro.errors import UserError
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.rounds.attacker import Attacker, check_budget
from vfl_repro.evasion.rounds.callback import play_rounds
from vfl_repro.evasion.rounds.settings import Settings
from vfl_repro.evasion.rounds.tally import Tally
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.victim import Victim
from vfl_repro.records.record import Record
from vfl_repro.support.progress import progress


class Campaign:
    """Checks all it can when made, so that a mistake costs no training."""

    def __init__(
        self,
        clients: int,
        bandit: Bandit,
        attack: Attack,
        server: Server,
        threat: Threat,
        settings: Settings,
    ) -> None:
        self.bandit, self.attack, self.server = bandit, attack, server
        self.threat, self.settings = threat, settings
        self.arms = Arms(clients, threat.corrupt)
        check_budget(attack, threat)
        if settings.measure_arms:
            self.arms.listed("measure_arms=true")
            if attack.has_memory or server.randomised:
                raise UserError(
                    "measure_arms=true needs an attack without memory and a server that is not "
                    "randomised: otherwise an arm has no fixed ASR. Set measure_arms=false."
                )
        bandit_rng, self._order_rng = np.random.default_rng(settings.seed).spawn(2)
        bandit.start(self.arms, bandit_rng)

    def run(self, victim: Victim, logger: Callable[[], Any] = lambda: False) -> Record:
        """`logger()` gives a Lightning logger, once the run is sure to start."""
        attacker = Attacker(victim, self.server, self.attack, self.threat, self.settings)
        tally = Tally()
        true_asr = self._measure(attacker, tally) if self._should_measure(attacker) else None
        rounds = pd.DataFrame(
            play_rounds(attacker, self.bandit, tally, true_asr, self._order_rng, logger())
        )
        tables = {"arms": tally.arm_table(self.arms), "clients": _client_table(victim)}
        if not self.server.randomised:
            tables["budget"] = tally.budget_table(self.threat.queries)
            tables["queries_needed"] = tally.needed_table()
        return Record(
            "evasion",
            _metrics(attacker, rounds, tables["arms"]),
            rounds,
            notes=self._notes(attacker),
            device=str(victim.embeddings.device),
            tables=tables,
            details={
                "client_names": [client.name for client in victim.clients],
                "arms": self.arms.count,
                "all_arms_measured": true_asr is not None,
                "attack_has_memory": self.attack.has_memory,
            },
        )

    def _should_measure(self, attacker: Attacker) -> bool:
        if not attacker.shareable or not attacker.attackable.any():
            return False
        if self.settings.measure_arms is not None:
            return self.settings.measure_arms
        # By default, only if that attacks no more samples than the rounds would.
        pool = len(attacker.pool)
        return self.arms.count * pool <= self.settings.rounds * min(self.settings.batch_size, pool)

    def _measure(self, attacker: Attacker, tally: Tally) -> np.ndarray:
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

    def _notes(self, attacker: Attacker) -> list[str]:
        notes = []
        pool = len(attacker.pool)
        if pool < len(attacker.victim.labels):
            notes.append(
                f"Sample: rounds draw from a pool of {pool:,} samples. Intervals over "
                "seeds leave out the choice of pool and the attack's noise."
            )
        if pool <= self.settings.batch_size and not self.settings.resample:
            notes.append(
                f"Every round has the same {pool} samples, so rewards vary less than usual. "
                "Set resample=true to keep their noise."
            )
        if self.attack.white_box:
            notes.append("White-box reference: it reads gradients, outside the threat model.")
        if not attacker.attackable.any():
            notes.append("Every sample was at the goal before the attack, so there is no ASR.")
        return notes


def _client_table(victim: Victim) -> pd.DataFrame:
    rows = [
        (number, client.name, width, ", ".join(client.holds))
        for number, (client, width) in enumerate(zip(victim.clients, victim.widths, strict=True), 1)
    ]
    return pd.DataFrame(rows, columns=["client", "name", "embedding_width", "holds"])


def _share(rounds: pd.DataFrame) -> float | None:
    attacked = rounds["attacked"].sum()
    return float(rounds["successes"].sum() / attacked) if attacked else None


def _metrics(attacker: Attacker, rounds: pd.DataFrame, arms: pd.DataFrame) -> dict[str, Any]:
    labels, best = attacker.victim.labels, arms.iloc[0]
    members = attacker.arms.members(int(best["arm"]))
    metrics = {
        "clean_accuracy": (attacker.predictions == labels).mean(),
        "undefended_accuracy": (attacker.undefended_predictions() == labels).mean(),
        "majority_rate": np.bincount(labels).max() / len(labels),
        "asr": _share(rounds),
        "final_asr": _share(rounds.tail(max(1, len(rounds) // 10))),
        "asr_all": rounds["asr_all"].mean(),
        "queries": rounds["queries"].sum(),
        "best_clients": [member + 1 for member in members],
        "best_client_names": [attacker.victim.clients[member].name for member in members],
        "best_asr": best["asr"],
        "best_asr_interval": [best["asr_low"], best["asr_high"]],
        "best_median_queries": best["median_queries"],
    }
    return metrics | ({"regret": rounds["regret"].iloc[-1]} if "regret" in rounds else {})
