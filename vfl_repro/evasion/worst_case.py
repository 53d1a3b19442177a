"""The worst case: what attacks and certificates show of each sample, through every arm.

`worst_case` follows a *schedule*, which says in what order they run. Each step takes only what
the ones before it left open. The evasion study and the audit differ only in their schedules.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from vfl_repro.data.splits import stratified_order
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.attacks.borrow import Borrow
from vfl_repro.evasion.attacks.corner import Corner
from vfl_repro.evasion.attacks.label_search import LabelSearch
from vfl_repro.evasion.attacks.nes import Nes
from vfl_repro.evasion.attacks.sign_hunter import SignHunter
from vfl_repro.evasion.attacks.square import Square
from vfl_repro.evasion.attacks.white_box import WhiteBox
from vfl_repro.evasion.certifier import Certifier
from vfl_repro.evasion.reach import UNCLIPPED
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.rounds.cautions import missing_gradients
from vfl_repro.evasion.threat import Threat
from vfl_repro.support.progress import progress

OWN = "attack"  # the run's own attack, among the names of the others
BLACK_BOX: dict[str, type[Attack]] = {
    "nes": Nes,
    "square": Square,
    "sign_hunter": SignHunter,
    "corner": Corner,
    "label_search": LabelSearch,
}
WHITE_BOX_STEPS = 20
FEWEST_RESTARTS = 3
MAX_RESTARTS = 10
DONORS = 64  # samples whose values "borrow" copies
FEW_LEFT = 8  # open pairs of an arm and a sample
SELF_CHECKS = 2  # broken samples for each arm that the tightest bound is tried on too


@dataclass(frozen=True)
class Try:
    """A step that runs attacks: "white_box", "borrow" or those of `BLACK_BOX`.

    One that does not fit the model or the threat is passed over.
    """

    attacks: Sequence[str]
    only_without_gradients: bool = False


@dataclass(frozen=True)
class Prove:
    """A step that runs α-CROWN, and with `branch` also branch and bound."""

    branch: bool
    only_if_few_left: bool = False


Schedule = Sequence[Try | Prove]

QUICK_ATTACKS = ("white_box", "borrow")
THOROUGH_ATTACKS = ("corner", "square")
# The audit examines many threats, so it branches only where that may settle a finding.
AUDIT: Schedule = (
    Try(QUICK_ATTACKS),
    Prove(branch=False),
    Prove(branch=True, only_if_few_left=True),
    Try(THOROUGH_ATTACKS),
)
# For comparing parties and choosing among defences, where no figure is reported.
GLANCE: Schedule = (Try(QUICK_ATTACKS), Try(THOROUGH_ATTACKS, only_without_gradients=True))


def study_schedule(attacks: Sequence[str]) -> Schedule:
    """The evasion study examines one threat, with the attacks that the user names."""
    return Try(attacks), Prove(branch=True)


class UnsoundError(RuntimeError):
    """A sample is both proved and broken."""


def worst_case(
    attacker: Attacker,
    schedule: Schedule,
    *,
    certifier: Certifier | None = None,
    threat: Threat | None = None,
    wanted: np.ndarray | None = None,
    broken: np.ndarray | None = None,
    witnessed: bool = True,
) -> "Standing":
    """Try to prove the samples of the attacker's pool with the cheap bounds, then take each step.

    Args:
        attacker: Holds the model, the server and the pool.
        schedule: The steps.
        certifier: Without one, nothing is proved.
        threat: One of the same reach as the attacker's, which is the default. Any flip counts.
        wanted: Which samples to examine, all predicted right. The default is the whole pool.
        broken: (arms, samples): what the run's own attack has broken already.
        witnessed: Whether successes go into the attacker's evidence.
    """
    if wanted is None:
        wanted = np.ones(len(attacker.pool), bool)
    standing = Standing(attacker, threat or attacker.threat, wanted, certifier)
    if broken is not None:
        standing.add(OWN, broken)
    for step in schedule:
        if isinstance(step, Prove):
            if not step.only_if_few_left or 0 < standing.open.sum() <= FEW_LEFT:
                standing.prove(step.branch)
        elif not (step.only_without_gradients and standing.has_gradients):
            for name in step.attacks:
                standing.attack(name, witnessed)
    return standing


class Standing:
    """What is known so far of the `wanted` samples of a pool.

    Attributes:
        broken: (arms, samples): whether an attack flipped the sample through the arm.
        proved: (arms, samples): whether none can.
        broken_by: For each attack that had anything to try, which samples it flipped.
    """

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
        """Which samples are broken through some arm."""
        return np.asarray(self.broken.any(0))

    @property
    def certified(self) -> np.ndarray:
        """Which samples are proved through every arm."""
        return self.proved.all(0) & self.wanted

    @property
    def open(self) -> np.ndarray:
        """(arms, samples): the pairs that are not proved, of samples that have not fallen."""
        return ~self.proved & self.wanted & ~self.fallen

    @cached_property
    def has_gradients(self) -> bool:
        return missing_gradients(self.attacker) is None

    def weakest_first(self) -> np.ndarray:
        """The arms, by the most samples broken and then by the fewest proved."""
        return np.lexsort((self.proved.sum(1), -self.broken.sum(1)))

    def add(self, name: str, broken: np.ndarray) -> None:
        """Count the (arms, samples) pairs that an attack broke."""
        self.broken |= broken & self.wanted
        self.broken_by[name] = self.broken_by.get(name, False) | (broken.any(0) & self.wanted)
        check_sound(self.proved, self.broken, self.attacker)

    def attack(self, name: str, witnessed: bool) -> None:
        for attack, threat in self._passes(name):
            attacker = self.attacker.variant(attack, threat, witnessed)
            worth = self.open
            if name == "white_box":
                # Gradients also try what other attacks broke, to show what they miss.
                worth = ~self.proved & self.wanted & ~self.broken_by.get(name, np.False_)
            if worth.any():
                self.add(name, _sweep(attacker, worth, self.weakest_first()))

    def prove(self, branch: bool) -> None:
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

    def _passes(self, name: str) -> list[tuple[Attack, Threat]]:
        """The runs of the attack with this name, each with the threat that gives its budget."""
        threat = self.threat
        if name == "borrow":
            return [] if threat.shares_a_range else [(_borrowing(self.attacker), threat)]
        if name != "white_box":
            return [(BLACK_BOX[name](), threat)]
        if not self.has_gradients:
            return []
        # It has a budget of its own, and a quick pass for the easy samples.
        most = min(max(FEWEST_RESTARTS, self.attacker.victim.classes), MAX_RESTARTS)
        passes: list[tuple[Attack, Threat]] = []
        for restarts in (1, most):
            budget = replace(threat, queries=WHITE_BOX_STEPS * restarts, repeats=1)
            passes.append((WhiteBox(WHITE_BOX_STEPS, restarts), budget))
        return passes


def untargeted(threat: Threat) -> Threat:
    return replace(threat, goal="untargeted", target=None)


def check_sound(proved: np.ndarray, broken: np.ndarray, attacker: Attacker) -> None:
    """Stop the run if a pair of an arm and a sample is both proved and broken."""
    contradictions = np.argwhere(proved & broken)
    if len(contradictions):
        arm, sample = contradictions[0].tolist()
        clients = "+".join(str(member + 1) for member in attacker.arms.members(arm))
        raise UnsoundError(
            f"Sample {attacker.pool[sample]} is proved safe from clients {clients}, yet an attack "
            "broke it. This is a bug in vfl-repro, or the model computes something other than "
            "its layers, so no result is kept. Please report it."
        )


def _sweep(attacker: Attacker, worth: np.ndarray, order: np.ndarray) -> np.ndarray:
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


@torch.no_grad()
def _borrowing(attacker: Attacker) -> Borrow:
    """The attack that copies donors' values, set up for this attacker's model and threat."""
    space = attacker.space
    threat = attacker.threat
    victim = attacker.victim
    rows = _donor_rows(attacker.predictions, attacker.settings.attack_seed)
    donors = None
    for arm in range(space.arms.count):
        box = space.allowance(arm, rows, company=None, gradients=False)
        assert box.view is not None
        columns, width = box.place or (victim.columns(space.arms.members(arm)), sum(victim.widths))
        if donors is None:
            donors = box.view.new_zeros(len(rows), width)
        donors[:, columns] = box.view
    assert donors is not None
    room = space.betas
    if room is None:
        anything = 1.0 if space.clips else UNCLIPPED
        sizes = {"any": anything, "features": threat.share, "bounded": threat.beta}
        room = donors.new_full([len(victim.labels)], sizes[threat.reach])
    return Borrow(donors, room, within_range=space.clips or threat.reach == "features")


def _donor_rows(predictions: np.ndarray, seed: int) -> np.ndarray:
    """Test samples of each predicted class in turn."""
    order = stratified_order(predictions, seed)
    turns = np.empty(len(order))
    for predicted in np.unique(predictions):
        of_class = predictions[order] == predicted
        turns[of_class] = np.arange(of_class.sum())
    return order[np.argsort(turns, kind="stable")[:DONORS]]
