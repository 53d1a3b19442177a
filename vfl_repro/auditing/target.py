"""One model under attack. Every model gets the same attacks and proofs, defended or not."""

from dataclasses import asdict, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from vfl_repro.auditing.steps import Steps
from vfl_repro.data.types import Split
from vfl_repro.errors import UserError
from vfl_repro.evasion.attacks.square import Square
from vfl_repro.evasion.certificates.tracing import NoBoundError
from vfl_repro.evasion.certifier import Certifier
from vfl_repro.evasion.controls import CERTIFIED, ROBUST, doubts_on_threat
from vfl_repro.evasion.deliverables import OUTCOMES
from vfl_repro.evasion.reach import is_clipped
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.rounds.cautions import missing_gradients
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.evasion.student import Student
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.victim import Victim, make_victim
from vfl_repro.evasion.worst_case import AUDIT, DECIDES_OTHERWISE, GLANCE, Prove, worst_case
from vfl_repro.records.doubts import CONTRADICTED, Doubt
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.randomness import numpy_stream
from vfl_repro.support.runtime import full_precision

BROKEN = OUTCOMES.index("broken")
UNDECIDED = OUTCOMES.index("undecided")
PROVED = OUTCOMES.index("proved")
BATCH_SIZE = 1024  # of an attack with memory, which learns between its batches


class Target:
    """A model and its test samples, which are attacked in one random `order` whatever the threat.

    Args:
        victim: The model, with its bottoms and features.
        steps: Keeps each finished piece of work, and the time budget.
        seed: Of the order and of the attacks' draws.
        choosing: Whether the samples serve only to choose a defence. They then give no figure to
            report, and are spared the dearest steps.

    Attributes:
        unsound: The doubts on every threat's figures, once any proof has been contradicted.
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
        self.unsound: list[Doubt] = []
        self._refuted: set[int] = set()  # with a flip that the user's own top did not confirm
        self._attackers: dict[bool, Attacker] = {}

    @cached_property
    def _identity(self) -> str | None:
        victim = self.victim
        source = self.source
        if not victim.top.differentiable:  # a function may read anything, such as a remote model
            return None
        model = victim.top.model, victim.top.outputs, list(source.bottoms), source.device.type
        samples = source.test, source.training, victim.labels
        return identify(model, victim.decision, samples, self.seed)

    def for_choosing(self, split: Split) -> "Target":
        """The same model on other samples."""
        victim = self.victim
        source = self.source
        with full_precision():
            other = make_victim(
                source.bottoms,
                victim.top,
                test=split,
                training=source.training,
                clients=victim.clients,
                device=source.device,
            )
        return Target(other, self.steps, self.seed, choosing=True)

    def key(self, *parts: object) -> str | None:
        """Under which a piece of work on this model is kept. None if it cannot be."""
        return self.steps.key(self._identity, self.choosing, *parts)

    def attacker(self, threat: Threat) -> Attacker:
        """On all the samples, as the server receives them under this threat."""
        clips = is_clipped(self.victim, threat)
        if clips not in self._attackers:
            if len(threat.trusted) == len(self.victim.clients):  # it then serves only to predict
                threat = replace(threat, trusted=[])
            settings = RoundSettings(batch_size=BATCH_SIZE, attack_seed=self.seed, store=False)
            attacker = Attacker(self.victim, Server(), Square(), threat=threat, settings=settings)
            attacker.student = lru_cache(partial(self._student, attacker.victim, clips))
            self._attackers[clips] = attacker
        return self._attackers[clips]

    def _student(self, victim: Victim, clips: bool) -> Student:
        """One serves all the workers."""
        return Student(victim, self.seed, self.key("student", clips))

    def right(self, threat: Threat) -> np.ndarray:
        """For each sample, whether the model gets it right."""
        return np.asarray(self.attacker(threat).predictions == self.labels)

    def correct(self, threat: Threat) -> np.ndarray:
        """The samples that the model gets right, in order."""
        return self.order[self.right(threat)[self.order]]

    def on(self, rows: np.ndarray, threat: Threat, betas: Tensor | None = None) -> Attacker:
        """An attacker whose pool is these samples. With `betas`, each has a bound of its own."""
        attacker = self.attacker(threat).on(rows, threat, betas)
        attacker.refuted = set()  # so that a step does not depend on what its process did before
        return attacker

    def outcomes(self, threat: Threat, rows: np.ndarray) -> dict[str, Any]:
        """The `outcomes` of correct samples, and the `doubts` on them.

        Also whether the model is `provable`, and the `gaps`: notes on what could not be run.
        """
        found = self.steps.kept(self.key(threat, rows), lambda: self._outcomes(threat, rows))
        doubts = self._read(found["doubts"])
        self._refuted.update(found["refuted"])
        if self._refuted.intersection(rows[np.equal(found["outcomes"], UNDECIDED)].tolist()):
            doubts.append(Doubt(CONTRADICTED, DECIDES_OTHERWISE, ROBUST))
        return found | {"doubts": doubts}

    def proves_all(self, threat: Threat, rows: np.ndarray) -> bool:
        """Whether the bounds alone, without branching, prove each of these correct samples."""

        def prove() -> dict[str, Any]:
            attacker = self.on(rows, threat)
            try:
                certifier = Certifier(attacker)
            except NoBoundError:  # for some of these rows, such as those with a missing value
                return {"proved": False, "doubts": []}
            standing = worst_case(attacker, [Prove(branch=False)], certifier=certifier)
            return {"proved": standing.certified.all(), "doubts": _stored(standing.doubts)}

        found = self.steps.kept(self.key("proofs", threat, rows), prove)
        return not self._read(found["doubts"]) and found["proved"]

    def _read(self, stored: list[dict[str, Any]]) -> list[Doubt]:
        doubts = [Doubt(**fields) for fields in stored]
        for doubt in doubts:
            # What other threats have had proved was spared the attacks, so both figures go.
            if set(doubt.metrics) == set(CERTIFIED):
                self.unsound = [replace(doubt, metrics=ROBUST + CERTIFIED)]
        return doubts

    def _outcomes(self, threat: Threat, rows: np.ndarray) -> dict[str, Any]:
        attacker = self.on(rows, threat)
        certifier = None
        gaps = []
        narrowest = min(self.victim.widths[party] for party in attacker.arms.untrusted)
        if threat.shares_a_range and threat.corrupt == narrowest == 1:
            raise UserError("One value has no range to move in. Use threat.range=value.")
        if self.victim.trees is None and missing_gradients(attacker):
            gaps.append("The model passes back no gradients, so the attacks went without its own.")
        try:
            certifier = Certifier(attacker)
            gaps += certifier.notes
        except NoBoundError as error:
            gaps.append(f"Nothing can be proved, since there is no bound for {error}.")
        standing = worst_case(attacker, GLANCE if self.choosing else AUDIT, certifier=certifier)
        outcomes = np.select([standing.fallen, standing.certified], [BROKEN, PROVED], UNDECIDED)
        own = [*standing.doubts, *standing.doubts_on_trees()]
        doubts = _stored([*doubts_on_threat(attacker), *own])
        return {
            "outcomes": outcomes,
            "doubts": doubts,
            "gaps": gaps,
            "provable": bool(certifier),
            "refuted": np.array(sorted(attacker.refuted), int),
        }


def _stored(doubts: list[Doubt]) -> list[dict[str, Any]]:
    return list(map(asdict, doubts))
