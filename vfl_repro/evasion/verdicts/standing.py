"""What attacks and certificates have shown of each sample and arm, under one threat."""

import copy
from collections.abc import Sequence

import numpy as np

from vfl_repro.evasion.certificates.proofs import Proofs
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.verdicts import attacks
from vfl_repro.evasion.verdicts.certifier import Certifier
from vfl_repro.support.progress import progress

OWN = "attack"  # the run's own attack, among the names of the cross-checks
SELF_CHECKS = 2  # broken samples for each arm that the tightest bound is tried on too


class UnsoundError(RuntimeError):
    """A sample is both proved and broken."""


def check_sound(proved: np.ndarray, broken: np.ndarray, attacker: Attacker) -> None:
    """Both are (arms, samples)."""
    for arm, sample in np.argwhere(proved & broken)[:1].tolist():
        clients = "+".join(str(member + 1) for member in attacker.arms.members(arm))
        raise UnsoundError(
            f"Sample {attacker.pool[sample]} is proved safe from clients {clients}, yet an attack "
            "broke it. This is a bug in vfl-repro, or the model computes something other than "
            "its layers, so no result is kept. Please report it."
        )


class Standing:
    """Of the pool's samples that are `wanted`, which the model gets right. Matrices are by arm."""

    def __init__(
        self, attacker: Attacker, threat: Threat, wanted: np.ndarray, certifier: Certifier | None
    ) -> None:
        self.attacker, self.threat, self.wanted = attacker, attacks.untargeted(threat), wanted
        self.broken = np.zeros((attacker.arms.count, len(wanted)), bool)
        self.broken_by: dict[str, np.ndarray] = {}
        self.proofs = certifier.proofs(self.threat) if certifier else None
        self.proved = self.proofs.proved if self.proofs else np.zeros_like(self.broken)
        if self.proofs:
            self.proofs.try_cheaply(np.flatnonzero(wanted))

    @property
    def fallen(self) -> np.ndarray:
        return np.asarray(self.broken.any(0))

    @property
    def certified(self) -> np.ndarray:
        return self.proved.all(0) & self.wanted

    def add(self, name: str, broken: np.ndarray) -> None:
        self.broken |= broken & self.wanted
        self.broken_by[name] = self.broken_by.get(name, False) | (broken.any(0) & self.wanted)
        check_sound(self.proved, self.broken, self.attacker)

    def attack(self, names: Sequence[str], witnessed: bool = True) -> None:
        """Each tries the samples still standing. Gradients try all, to show what they miss."""
        for name in names:
            if name == OWN:
                own = copy.deepcopy(self.attacker.attack)
                passes = [self.attacker.variant(own, self.threat, witnessed)]
            else:
                passes = attacks.passes(name, self.attacker, self.threat, witnessed)
            for each in passes:
                done = self.broken_by.get(name, np.False_) if name == "white_box" else self.fallen
                worth = ~self.proved & self.wanted & ~done
                self.add(name, attacks.sweep(each, worth, self.weakest_first()))

    def weakest_first(self) -> np.ndarray:
        return np.lexsort((self.proved.sum(1), -self.broken.sum(1)))

    def tighten(self, branch: bool = True) -> None:
        """The dear bounds, for samples that are neither broken nor proved, until one arm fails."""
        if self.proofs is None:
            return
        hopeful = self.wanted & ~self.fallen
        with progress("Certificates", len(self.proved)) as advance:
            for arm in self.weakest_first().tolist():
                checks = np.flatnonzero(self.broken[arm])[:SELF_CHECKS]
                self.proofs.tighten(arm, np.union1d(np.flatnonzero(hopeful), checks))
                if branch:
                    self.proofs.branch(arm, np.flatnonzero(hopeful))
                hopeful &= self.proved[arm]
                advance()
        check_sound(self.proved, self.broken, self.attacker)


def asr_bounds(proofs: Proofs, attackable: np.ndarray, broken: np.ndarray) -> np.ndarray:
    """Each arm's share that is not proved. Only those that may be the highest are tightened."""
    highest = 0.0
    for arm in np.argsort(proofs.proved[:, attackable].sum(1), kind="stable").tolist():
        if 1 - proofs.proved[arm, attackable].mean() > highest:
            proofs.tighten(arm, np.flatnonzero(attackable & ~broken[arm]))
            highest = max(highest, 1 - proofs.proved[arm, attackable].mean())
    return (~proofs.proved[:, attackable]).mean(1)
