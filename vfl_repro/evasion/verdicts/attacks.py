"""Trying attacks through every arm, and the signs that they gave up too early."""

from dataclasses import replace

import numpy as np

from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.attacks.corner import Corner
from vfl_repro.evasion.attacks.label_search import LabelSearch
from vfl_repro.evasion.attacks.nes import Nes
from vfl_repro.evasion.attacks.sign_hunter import SignHunter
from vfl_repro.evasion.attacks.square import Square
from vfl_repro.evasion.attacks.white_box import WhiteBox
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
WHITE_BOX_STEPS, MAX_RESTARTS = 20, 10
# Black-box attacks must break this many samples that gradients missed, and this share of all.
FEWEST_MISSED, MISSED_SHARE = 2, 0.02
GROWN_BETA, GROWN_SAMPLES, GROWN_ASR = 100.0, 32, 0.9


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
    broken, standing = np.zeros_like(worth), np.ones(worth.shape[1], bool)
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
