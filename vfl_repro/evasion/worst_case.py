"""The worst case: what attacks and certificates show of each sample, through every arm.

`worst_case` follows a *schedule*, which says in what order they run. Each step takes only what
the ones before it left open. The evasion study and the audit differ only in their schedules.
Trees are solved exactly before any step, which leaves the steps little or nothing to do.
Where what is left standing may only look safe, the result has doubts. A proof is about the given
weights, and does not bound a party that cheats in training.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from vfl_repro.data.splits import stratified_order
from vfl_repro.errors import UserError
from vfl_repro.evasion import controls
from vfl_repro.evasion.attacks.base import Attack
from vfl_repro.evasion.attacks.borrow import Borrow
from vfl_repro.evasion.attacks.corner import Corner
from vfl_repro.evasion.attacks.label_search import LabelSearch
from vfl_repro.evasion.attacks.nes import Nes
from vfl_repro.evasion.attacks.scatter import Scatter
from vfl_repro.evasion.attacks.sign_hunter import SignHunter
from vfl_repro.evasion.attacks.square import Square
from vfl_repro.evasion.attacks.white_box import WhiteBox
from vfl_repro.evasion.certificates.tracing import NoBoundError
from vfl_repro.evasion.certifier import Certifier
from vfl_repro.evasion.controls import CERTIFIED, ROBUST
from vfl_repro.evasion.exact.answers import Answers
from vfl_repro.evasion.reach import UNCLIPPED
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.rounds.cautions import (
    bottoms_without_gradients,
    has_slopes,
    missing_gradients,
)
from vfl_repro.evasion.student import FAITHFUL
from vfl_repro.evasion.threat import Threat
from vfl_repro.records.doubts import CONTRADICTED, NO_SIGNAL, Doubt
from vfl_repro.support.progress import progress

OWN = "attack"  # the run's own attack, among the names of the others
EXACT = "exact"  # the search that solves trees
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
CORNERS = 32  # that "scatter" draws
BLIND_CORNERS = 256
DISTANCES = (3.0, 30.0, 1e6, 1e12, 1e24)  # in ranges, at which "far" scatters where nothing clips
SHORT_SEARCH = 100  # queries
LONGER_SEARCHES = (300, 1200, 4800)
# An attack still makes headway if it breaks so many samples, and this share of all.
FEWEST_BROKEN = 2
BROKEN_SHARE = 0.02
# The control: the attacks must flip this share of so many decisions when nothing holds them back.
CONTROL_SHARE = 0.9
CONTROL_SAMPLES = 50
CONTROL_BETA = 100.0
DECIDES_OTHERWISE = (
    "Your top, called as you gave it, decides some inputs otherwise than it did under attack. "
    "Look for code that depends on the batch's size or on earlier calls."
)


@dataclass(frozen=True)
class Try:
    """A step that runs attacks: those of `BLACK_BOX`, or of `Standing.attack`.

    One that does not fit the model or the threat is passed over. `queries` limits the budget.
    """

    attacks: Sequence[str]
    only_without_gradients: bool = False
    queries: int | None = None


@dataclass(frozen=True)
class Prove:
    """A step that runs α-CROWN, and with `branch` also branch and bound."""

    branch: bool
    only_if_few_left: bool = False


class Persist:
    """A last step. It attacks harder where gradients failed, and then raises any doubts."""


Schedule = Sequence[Try | Prove | Persist]

QUICK_ATTACKS = ("white_box", "borrow", "scatter", "far")
THOROUGH_ATTACKS = ("corner", "square")
# The audit examines many threats, so it branches only where that may settle a finding.
AUDIT: Schedule = (
    Try(QUICK_ATTACKS),
    Try(["student"], only_without_gradients=True),
    Prove(branch=False),
    Prove(branch=True, only_if_few_left=True),
    Try(THOROUGH_ATTACKS),
    Persist(),
)
# For comparing parties and choosing among defences, where no figure is reported.
GLANCE: Schedule = (
    Try(QUICK_ATTACKS),
    Try(("student", *THOROUGH_ATTACKS), only_without_gradients=True),
)
CONTROL: Schedule = (Try(("borrow", "white_box", "scatter", "square", "student")),)


def study_schedule(attacks: Sequence[str], randomised: bool) -> Schedule:
    """The evasion study examines one threat, with the `attacks` that the user names besides.

    The attacks, with their budgets for a sample:

    - `white_box`, if there are gradients: up to 10 restarts of 20 steps, and more while that pays.
    - The `attacks`, with their defaults: `threat.queries`.
    - `borrow`, which copies other samples' values, except under the paper's bound: 64.
    - `scatter`, which tries corners, and `far`, which does so at five distances where nothing
      clips: 48 to 272.
    - `square`: 100.
    - If gradients are missing, often 0, or miss 2% of the samples: `student` as `white_box`, then
      `scatter`, `label_search` if the scores are flat (about 300 each), and `square` (up to 4,800).
    """
    if randomised:  # each further attack would be one more draw of the server's noise
        return (Try(list(dict.fromkeys(["white_box", *attacks]))),)
    return (
        Try(list(dict.fromkeys(["white_box", *attacks, *QUICK_ATTACKS]))),
        Prove(branch=True),
        Try([] if "square" in attacks else ["square"], queries=SHORT_SEARCH),
        Persist(),
    )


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
        certifier: Without one, nothing is proved but of trees.
        threat: One of the same reach as the attacker's, which is the default. Any flip counts.
        wanted: Which samples to examine, all predicted right. The default is the whole pool.
        broken: (arms, samples): what the run's own attack has broken already.
        witnessed: Whether successes go into the attacker's evidence.
    """
    if wanted is None:
        wanted = np.ones(len(attacker.pool), bool)
    if certifier is None and attacker.victim.trees is not None:
        with suppress(NoBoundError):
            certifier = Certifier(attacker)

    def follow(certifier: Certifier | None) -> Standing:
        standing = Standing(attacker, threat or attacker.threat, wanted, certifier)
        if broken is not None:
            standing.add(OWN, broken)
        if certifier and attacker.victim.trees is not None:
            standing.solve(certifier.answers(standing.threat), witnessed)
        for step in schedule:
            standing.take(step, witnessed)
        proved = standing.proved & wanted
        check_sound(proved, controls.flips_when_deployed(standing.attacker, proved), attacker)
        return standing

    try:
        return follow(certifier)
    except UnsoundError:
        if attacker.victim.deployed is None:
            raise
    standing = follow(None)
    text = (
        "Your top flipped a sample that its layers prove safe, so it computes something other "
        "than they do. Look for code that depends on the batch's size or on earlier calls."
    )
    standing.doubts.append(Doubt(CONTRADICTED, text, CERTIFIED))
    return standing


class Standing:
    """What is known so far of the `wanted` samples of a pool.

    Attributes:
        broken: (arms, samples): whether an attack flipped the sample through the arm.
        proved: (arms, samples): whether none can.
        broken_by: For each attack that had anything to try, which samples it flipped.
        doubts: Why the samples that have not fallen may be less safe than they look.
    """

    def __init__(
        self, attacker: Attacker, threat: Threat, wanted: np.ndarray, certifier: Certifier | None
    ) -> None:
        self.threat = untargeted(threat)
        same = self.threat == attacker.threat
        self.attacker = attacker if same else attacker.variant(attacker.attack, self.threat)
        self.doubts: list[Doubt] = []
        self._witnessed = True  # whether the current attack's successes go into the evidence
        self._solved = False  # whether trees got their exact answers
        self.wanted = wanted
        self.broken = np.zeros((attacker.arms.count, len(wanted)), bool)
        self.broken_by: dict[str, np.ndarray] = {}
        has_layers = attacker.victim.trees is None
        self.proofs = certifier.proofs(self.threat) if certifier and has_layers else None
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

    @cached_property
    def is_blind(self) -> bool:
        """Whether gradients are missing, or often 0."""
        return not (self.has_gradients and has_slopes(self.attacker))

    def weakest_first(self) -> np.ndarray:
        """The arms, by the most samples broken and then by the fewest proved."""
        return np.lexsort((self.proved.sum(1), -self.broken.sum(1)))

    def add(self, name: str, broken: np.ndarray) -> None:
        """Count the (arms, samples) pairs that an attack broke."""
        self.broken |= broken & self.wanted
        self.broken_by[name] = self.broken_by.get(name, False) | (broken.any(0) & self.wanted)
        check_sound(self.proved, self.broken, self.attacker)

    def solve(self, answers: Answers, witnessed: bool) -> None:
        """For trees: each sample through one arm after another, until it falls."""
        witnesses = self.attacker.witnesses if witnessed else None
        with progress("Exact answers", len(self.proved)) as advance:
            for arm in self.weakest_first().tolist():
                checks = np.flatnonzero(self.broken[arm])[:SELF_CHECKS]
                hopeful = np.flatnonzero(self.wanted & ~self.fallen)
                answers.solve(arm, np.union1d(hopeful, checks), witnesses)
                self.add(EXACT, answers.broken)
                advance()
        if answers.doubt:
            self.doubts.append(Doubt(CONTRADICTED, answers.doubt, CERTIFIED))
        else:
            self._solved = True
            self.proved |= answers.proved & self.wanted
            check_sound(self.proved, self.broken, self.attacker)

    def doubts_on_trees(self) -> list[Doubt]:
        """Attacks that only ask miss many flips of trees, so their failure shows little."""
        count = int(self.open.any(0).sum())
        matters = self._is_notable(count) if self._solved else count > 0
        if self.attacker.victim.trees is None or not matters:
            return []
        text = (
            f"{count:,} decisions of the trees have no exact answer, and attacks that only ask "
            "miss many flips of trees. Answers are exact against a server that lets the trees "
            "decide, but not for edits behind a bottom, or where the search runs out of work."
        )
        return [Doubt(NO_SIGNAL, text, ROBUST)]

    def take(self, step: Try | Prove | Persist, witnessed: bool) -> None:
        if isinstance(step, Persist):
            self._persist(witnessed)
        elif isinstance(step, Prove):
            if not step.only_if_few_left or 0 < self.open.sum() <= FEW_LEFT:
                self.prove(step.branch)
        elif not step.only_without_gradients or self.is_blind:
            for name in step.attacks:
                self.attack(name, witnessed, step.queries)

    def attack(self, name: str, witnessed: bool, queries: int | None = None) -> None:
        """Only those of `BLACK_BOX` have the threat's budget, or `queries` if that is less."""
        self._witnessed = witnessed
        if name == "white_box":
            if self.has_gradients:
                self._descend(name, self.attacker)
        elif not self.open.any():
            return
        elif name == "student":
            self._follow_student()
        elif name == "far":
            self._go_far()
        elif name == "scatter":
            self._scatter(name, self.attacker, CORNERS)
        elif name == "borrow":
            if not self.threat.shares_a_range:
                self._run(name, self.attacker, _borrowing(self.attacker), DONORS)
        else:
            shorter = queries and queries < self.threat.queries
            self._run(name, self.attacker, BLACK_BOX[name](), queries if shorter else None)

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

    def _run(self, name: str, base: Attacker, attack: Attack, queries: int | None) -> int:
        """With a budget of its own, unless `queries` is None. Returns how many samples fell."""
        worth = self.open
        if name == "white_box":
            # Gradients also try what other attacks broke, to show what they miss.
            worth = ~self.proved & self.wanted & ~self.broken_by.get(name, np.False_)
        if not worth.any():
            return 0
        threat = self.threat
        if queries is not None:
            threat = replace(threat, queries=queries, repeats=1, success="any_row")
        attacker = base.variant(attack, threat, self._witnessed)
        broken = _sweep(attacker, worth, self.weakest_first())
        self.add(name, broken)
        return int(broken.any(0).sum())

    def _is_notable(self, samples: int) -> bool:
        return bool(samples >= max(FEWEST_BROKEN, BROKEN_SHARE * self.wanted.sum()))

    def _descend(self, name: str, base: Attacker) -> None:
        """A quick pass for the easy samples, and then restarts at more rivals while that pays."""
        classes = base.victim.classes

        def run(restarts: int) -> int:
            attack = WhiteBox(WHITE_BOX_STEPS, restarts)
            return self._run(name, base, attack, WHITE_BOX_STEPS * restarts)

        run(1)
        restarts = min(max(FEWEST_RESTARTS, classes), MAX_RESTARTS)
        while run(restarts) and restarts < classes:
            restarts = min(4 * restarts, classes)

    def _scatter(self, name: str, base: Attacker, corners: int) -> None:
        attack = Scatter(corners)
        self._run(name, base, attack, attack.most_queries)

    def _follow_student(self) -> None:
        guided = self.attacker.guided()
        if bottoms_without_gradients(guided):
            self._run("student", guided, Square(), LONGER_SEARCHES[0])
        else:
            self._descend("student", guided)

    def _go_far(self) -> None:
        """Without a clip the box has no end, and a tiny weight counts once a value is huge."""
        attacker = self.attacker
        if self.threat.reach != "any" or attacker.space.clips:
            return
        for distance in DISTANCES:
            room = attacker.victim.embeddings.new_full([len(attacker.victim.labels)], distance)
            try:
                self._scatter("far", attacker.on(attacker.pool, self.threat, room), CORNERS)
            except UserError:
                text = (
                    f"The top fails or returns NaN if a party sends {distance:g} times a value's "
                    "range. Add a clip, or state the server's with threat.clip=true."
                )
                self.doubts.append(Doubt(NO_SIGNAL, text, ROBUST))
                return

    def _persist(self, witnessed: bool) -> None:
        self._witnessed = witnessed
        missed = self.fallen & ~self.broken_by.get("white_box", np.False_)
        reasons = []
        if self.open.any() and (self.is_blind or self._is_notable(missed.sum())):
            reasons.append(self._search_blindly())
        if self.open.any():
            reasons.append(self._control())
        self.doubts += [Doubt(NO_SIGNAL, text, ROBUST) for text in reasons if text]
        refuted = np.isin(self.attacker.pool, list(self.attacker.refuted))
        flips = controls.flips_when_deployed(self.attacker, self.open)
        if (self.open & refuted).any() or flips.any():
            self.doubts.append(Doubt(CONTRADICTED, DECIDES_OTHERWISE, ROBUST))
        if not self.open.any():
            self.doubts.clear()

    def _search_blindly(self) -> str | None:
        """For a top with no gradients, or masked ones. Returns why it may still have failed."""
        if "student" not in self.broken_by:
            self._follow_student()
        self._scatter("scatter", self.attacker, BLIND_CORNERS)
        flat = controls.without_signal(self.attacker, self.open)
        if flat.any():
            self._run("label_search", self.attacker, LabelSearch(), LONGER_SEARCHES[0])
        for queries in LONGER_SEARCHES:
            gained = self._run("square", self.attacker, Square(), queries)
            if not self._is_notable(gained):
                break
        else:
            return (
                f"Gradients do not guide the attacks here, and {queries:,} queries still flipped "
                f"{gained:,} more decisions than fewer did, so more may flip more."
            )
        count = int((flat & self.open).any(0).sum())
        if self._is_notable(count) and self.attacker.student().agreement < FAITHFUL:
            return (
                f"For {count:,} decisions the top's scores stay the same whatever is sent, and no "
                "smooth model could be taught to stand in for it. Return its logits."
            )
        return None

    def _control(self) -> str | None:
        """All clients together, with all the room of this reach, must be able to flip decisions."""
        everyone = len(self.attacker.victim.widths)
        free = replace(
            self.threat, corrupt=everyone, trusted=(), beta=CONTROL_BETA, share=1.0, fixed=()
        )
        tried = self.wanted & (self.wanted.cumsum() <= CONTROL_SAMPLES)
        attacker = self.attacker.variant(Square(), free, witnessed=False)
        flipped = worst_case(attacker, CONTROL, wanted=tried).fallen.sum()
        if flipped >= CONTROL_SHARE * tried.sum():
            return None
        return (
            "The attacks give up on this model: even with all parties free to move, they flip "
            f"only {flipped} of {tried.sum()} decisions. Check that the model's answers vary."
        )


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
