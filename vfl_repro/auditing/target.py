"""One model under attack. Every model gets the same attacks and proofs, defended or not."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vfl_repro.auditing.steps import Steps
from vfl_repro.data.splits import stratified_order
from vfl_repro.data.types import Split
from vfl_repro.errors import UserError
from vfl_repro.evasion.attacks.borrow import Borrow
from vfl_repro.evasion.attacks.square import Square
from vfl_repro.evasion.certificates.tracing import NoBoundError
from vfl_repro.evasion.certifier import Certifier
from vfl_repro.evasion.deliverables import OUTCOMES
from vfl_repro.evasion.reach import UNCLIPPED
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.rounds.cautions import missing_gradients
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.settings import Settings
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.victim import Victim, make_victim
from vfl_repro.evasion.worst_case import Standing, passes, sweep
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.randomness import numpy_stream
from vfl_repro.support.runtime import full_precision

BROKEN, UNDECIDED, PROVED = map(OUTCOMES.index, ("broken", "undecided", "proved"))
QUICK = ("white_box", "borrow")
THOROUGH = ("corner", "square")
DONORS = 64
FEW_LEFT = 8  # undecided pairs of sample and coalition, for which branch and bound is worth it
CONTROL_SAMPLES = 50
CONTROL_SHARE = 0.9


class Target:
    """Its samples are attacked in one random `order`, whatever the threat.

    Samples for `choosing` a defence give no figure to report, and are spared the dearest steps.
    """

    def __init__(self, victim: Victim, steps: Steps, seed: int, choosing: bool = False) -> None:
        self.victim = victim
        self.steps = steps
        self.seed = seed
        self.labels = victim.labels
        assert victim.source is not None
        self.source = victim.source
        self.choosing = choosing
        self.order = numpy_stream(seed, "audited samples").permutation(len(victim.labels))
        self._attackers: dict[bool, Attacker] = {}

    @cached_property
    def _identity(self) -> str | None:
        victim = self.victim
        source = self.source
        if not victim.top.differentiable:  # a function may read anything, such as a remote model
            return None
        model = victim.top.model, victim.top.outputs, list(source.bottoms), source.device.type
        return identify(model, source.test, source.training, victim.labels, self.seed)

    def for_choosing(self, split: Split) -> "Target":
        """The same model on other samples."""
        victim = self.victim
        source = self.source
        parts = source.bottoms, victim.top, split, source.training, victim.clients, source.device
        with full_precision():
            return Target(make_victim(*parts), self.steps, self.seed, choosing=True)

    def key(self, *parts: object) -> str | None:
        return self.steps.key(self._identity, self.choosing, *parts)

    def attacker(self, threat: Threat) -> Attacker:
        """On all the samples, as the server receives them under this threat."""
        clips = threat.reach == "any"
        if clips not in self._attackers:
            settings = Settings(batch_size=1024, attack_seed=self.seed, store=False)
            self._attackers[clips] = Attacker(self.victim, Server(), Square(), threat, settings)
        return self._attackers[clips]

    def right(self, threat: Threat) -> np.ndarray:
        return np.asarray(self.attacker(threat).predictions == self.labels)

    def correct(self, threat: Threat) -> np.ndarray:
        """The samples that the model gets right, in order."""
        return self.order[self.right(threat)[self.order]]

    def on(self, rows: np.ndarray, threat: Threat, betas: Tensor | None = None) -> Attacker:
        return self.attacker(threat).on(rows, threat, betas)

    def outcomes(self, threat: Threat, rows: np.ndarray) -> dict[str, Any]:
        """The `outcomes` of correct samples, how many each attack `broke`, and the `gaps`."""
        return self.steps.kept(self.key(threat, rows), lambda: self._outcomes(threat, rows))

    def _outcomes(self, threat: Threat, rows: np.ndarray) -> dict[str, Any]:
        attacker = self.on(rows, threat)
        certifier = None
        gaps = []
        narrowest = min(self.victim.widths[party] for party in attacker.arms.untrusted)
        if threat.shares_a_range and threat.corrupt == narrowest == 1:
            raise UserError("One value has no range to move in. Use threat.range=value.")
        if missing_gradients(attacker):
            gaps.append("The model passes back no gradients, so only black-box attacks ran.")
        try:
            certifier = Certifier(attacker)
        except NoBoundError as error:
            gaps.append(f"Nothing can be proved, since there is no bound for {error}.")
        standing = Standing(attacker, threat, np.ones(len(rows), bool), certifier)
        if self.choosing:
            self.attack_quickly(standing)
        else:
            self.attack(standing, QUICK)
            standing.tighten(branch=False)
            if 0 < (~standing.proved & ~standing.fallen).sum() <= FEW_LEFT:
                standing.tighten()
            self.attack(standing, THOROUGH)
        outcomes = np.select([standing.fallen, standing.certified], [BROKEN, PROVED], UNDECIDED)
        broke = {name: int(fell.sum()) for name, fell in standing.broken_by.items()}
        return {"outcomes": outcomes, "broke": broke, "gaps": gaps, "provable": bool(certifier)}

    def attack(self, standing: Standing, names: tuple[str, ...]) -> None:
        """Each attack tries what is neither broken nor proved."""
        for name in names:
            for attacker in self._passes(name, standing.attacker):
                if (worth := ~standing.proved & ~standing.fallen).any():
                    standing.add(name, sweep(attacker, worth, standing.weakest_first()))

    def attack_quickly(self, standing: Standing) -> None:
        self.attack(standing, QUICK + THOROUGH * bool(missing_gradients(standing.attacker)))

    def _passes(self, name: str, attacker: Attacker) -> Iterator[Attacker]:
        if name == "borrow":
            if not attacker.threat.shares_a_range:
                yield attacker.variant(self._borrowing(attacker), attacker.threat)
        elif name != "white_box" or not missing_gradients(attacker):
            yield from passes(name, attacker, attacker.threat, witnessed=True)

    @torch.no_grad()
    def _borrowing(self, attacker: Attacker) -> Borrow:
        """The donors are the samples of each predicted class in turn."""
        space = attacker.space
        threat = attacker.threat
        predicted = attacker.predictions
        order = stratified_order(predicted, self.seed)
        turns = np.empty(len(order))
        for one in np.unique(predicted):
            turns[predicted[order] == one] = np.arange((predicted == one).sum())
        rows = order[np.argsort(turns, kind="stable")[:DONORS]]
        donors = None
        for arm in range(space.arms.count):
            box = space.allowance(arm, rows, None, False)
            assert box.view is not None
            joined = self.victim.columns(space.arms.members(arm)), sum(self.victim.widths)
            columns, width = box.place or joined
            donors = box.view.new_zeros(len(rows), width) if donors is None else donors
            donors[:, columns] = box.view
        assert donors is not None
        anything = 1.0 if space.clips else UNCLIPPED
        size = {"any": anything, "features": threat.share, "bounded": threat.beta}[threat.reach]
        room = donors.new_full([len(predicted)], size) if space.betas is None else space.betas
        return Borrow(donors, room, space.clips or threat.reach == "features")

    def gives_up(self, threat: Threat) -> str | None:
        """A control: all parties together, sending anything, must be able to flip a decision."""
        everyone = len(self.victim.widths)
        free = Threat(
            reach="any",
            corrupt=everyone,
            queries=threat.queries,
            repeats=threat.repeats,
            clip=threat.clip,
        )
        rows = self.correct(free)[:CONTROL_SAMPLES]

        def flipped() -> int:
            standing = Standing(self.on(rows, free), free, np.ones(len(rows), bool), None)
            self.attack(standing, QUICK + THOROUGH)
            return int(standing.fallen.sum())

        count = self.steps.kept(self.key("control", free), flipped) if len(rows) else 0
        if count >= CONTROL_SHARE * len(rows):
            return None
        return (
            f"The attacks give up on this model: even with all parties sending anything, they flip "
            f"only {count} of {len(rows)} decisions. Raise threat.queries, and check that the "
            "model's answers vary."
        )
