"""What attacks and certificates have shown of each sample and arm, under one threat.

Trying attacks through every arm, and the signs that they gave up too early.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.attacks.corner import Corner
from vfl_repro.evasion.attacks.label_search import LabelSearch
from vfl_repro.evasion.attacks.nes import Nes
from vfl_repro.evasion.attacks.sign_hunter import SignHunter
from vfl_repro.evasion.attacks.square import Square
from vfl_repro.evasion.attacks.white_box import WhiteBox
from vfl_repro.evasion.certificates.proofs import Proofs
from vfl_repro.evasion.certifier import Certifier
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.threat import Threat
from vfl_repro.support.progress import progress

BLACK_BOX: dict[str, type[Attack]] = {
    "nes": Nes,
    "square": Square,
    "sign_hunter": SignHunter,
    "corner": Corner,
    "label_search": LabelSearch,
}
WHITE_BOX_STEPS = 20
MAX_RESTARTS = 10
# Black-box attacks must break this many samples that gradients missed, and this share of all.
FEWEST_MISSED = 2
MISSED_SHARE = 0.02
GROWN_BETA = 100.0
GROWN_SAMPLES = 32
GROWN_ASR = 0.9


def untargeted(threat: Threat) -> Threat:
    return replace(threat, goal="untargeted", target=None)


def passes(name: str, attacker: Attacker, threat: Threat, witnessed: bool) -> list[Attacker]:
    """The white-box attack has a budget of its own, and a quick pass for the easy samples."""
    if name in BLACK_BOX:
        return [attacker.variant(BLACK_BOX[name](), threat, witnessed)]
    return [
        attacker.variant(
            WhiteBox(WHITE_BOX_STEPS, restarts),
            replace(threat, queries=WHITE_BOX_STEPS * restarts, repeats=1),
            witnessed,
        )
        for restarts in (1, min(max(3, attacker.victim.classes), MAX_RESTARTS))
    ]


def sweep(attacker: Attacker, worth: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Which of the (arms, samples) pairs that are `worth` it fall. A sample stops at its first."""
    broken = np.zeros_like(worth)
    standing = np.ones(worth.shape[1], bool)
    # An attack with memory learns between its batches.
    size = attacker.settings.batch_size if attacker.attack.has_memory else worth.shape[1]
    with progress(f"Worst case, {type(attacker.attack).__name__}", len(order)) as advance:
        for arm in order.tolist():
            samples = np.flatnonzero(worth[arm] & standing)
            for start in range(0, len(samples), size):
                batch = samples[start : start + size]
                broken[arm, batch] = attacker.outcomes(arm, batch).success
            standing &= ~broken[arm]
            advance()
    return broken


def missed_by_gradients(black: np.ndarray, white: np.ndarray) -> list[str]:
    """Each says for every sample whether such an attack broke it."""
    missed = int((black & ~white).sum())
    if missed < max(FEWEST_MISSED, MISSED_SHARE * (black | white).sum()):
        return []
    return [
        f"Masked gradients? Black-box attacks broke {missed:,} samples that the white-box attack "
        "did not, so a stronger attack may break more. Rely on certified_accuracy."
    ]


def stalls(attacker: Attacker, arm: int, standing: np.ndarray) -> list[str]:
    """Whether samples that are `standing` withstand the run's attack even with a huge bound."""
    samples = np.flatnonzero(standing)[:GROWN_SAMPLES]
    threat = attacker.threat
    if threat.reach != "bounded" or threat.clamp or not len(samples):
        return []
    grown = replace(untargeted(threat), beta=max(GROWN_BETA, threat.beta))
    fell = attacker.variant(attacker.attack, grown, False).outcomes(arm, samples).success
    if fell.mean() >= GROWN_ASR:
        return []
    return [
        f"Masked gradients? With threat.beta={grown.beta:g} the attack breaks only {fell.sum()} of "
        f"{len(samples)} samples that withstood it, so it may be giving up early, and "
        "robust_accuracy may be too high. Add cross_check=[white_box,square], or certify=true."
    ]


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
        self.attacker = attacker
        self.threat = untargeted(threat)
        self.wanted = wanted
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
                attackers = [self.attacker.variant(own, self.threat, witnessed)]
            else:
                attackers = passes(name, self.attacker, self.threat, witnessed)
            for each in attackers:
                done = self.broken_by.get(name, np.False_) if name == "white_box" else self.fallen
                worth = ~self.proved & self.wanted & ~done
                self.add(name, sweep(each, worth, self.weakest_first()))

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
