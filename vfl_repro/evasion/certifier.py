"""Hands the certificates a run's model and threat, as plain numbers.

A certificate is about the given weights. It does not bound a party that cheats in training.
"""

import copy
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from vfl_repro.evasion.certificates.proofs import Proofs, Region, SharedRange, embedding_ends
from vfl_repro.evasion.certificates.provers import VoteProver, prover_for
from vfl_repro.evasion.certificates.tracing import NoBoundError
from vfl_repro.evasion.exact.answers import Answers
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.victim import Victim
from vfl_repro.federation.batches import in_order
from vfl_repro.federation.own.bottoms import OwnBottom
from vfl_repro.federation.own.top import OwnTop, Smoothed
from vfl_repro.models.hardened import without_clip
from vfl_repro.models.recipes import without_logarithm
from vfl_repro.support.runtime import full_precision

EXAMPLES = 16  # on which the traced layers must agree with the model
ENDLESS = torch.tensor(torch.inf)
NO_CLIP = (
    "a server that accepts any value (defense=clip adds a clip, and threat.clip=true states that "
    "yours has one)"
)
NO_NAN = (
    "Your top limits its own inputs, so the certificates hold for any number that is sent, even "
    "infinity. NaN passes through a clamp, so the server must refuse or replace it."
)


class Certifier:
    """Makes the `proofs` for an attacker's pool, or for trees the exact `answers`.

    Raises `NoBoundError` if it can have none. `notes` say what else the proofs rest on.
    """

    @torch.no_grad()
    def __init__(self, attacker: Attacker) -> None:
        server = attacker.server
        top = attacker.victim.top
        threat = attacker.threat
        if server.randomised:
            raise NoBoundError("a randomised server")
        if not server.can_be_certified:
            raise NoBoundError(f"the defence {type(server).__name__}")
        if threat.clamp:
            raise NoBoundError("threat.clamp=true")
        if not top.differentiable and attacker.victim.trees is None:
            raise NoBoundError("a top that is not a torch module")
        if reasons := _inexact_parts(attacker.victim):
            raise NoBoundError(reasons[0])
        self.attacker = attacker
        self.clean = attacker.victim.embeddings[attacker.pool]
        self.votes = False
        self.notes: list[str] = []
        self._answers: dict[Threat, Answers] = {}
        if attacker.victim.trees is not None:
            return
        examples = attacker.victim.embeddings[np.arange(EXAMPLES) % len(attacker.victim.labels)]
        model = server.certified_model()
        outputs = top.outputs
        clip, rest = without_clip(top.model)
        if model is None and isinstance(rest, OwnTop) and rest.unsaturates:
            plain = copy.copy(rest)
            plain.unsaturates = False  # which keeps the order of the classes
            model = plain if clip is None else torch.nn.Sequential(clip, plain)
            outputs = "probabilities"
        elif model is None and isinstance(top.model, torch.nn.Module):
            model = without_logarithm(top.model)
            outputs = outputs if model is None else "probabilities"
        with full_precision():
            deciding = top.model if model is None else model
            self.prover = prover_for(deciding, examples, outputs, top.decision)
        self.arms = [attacker.arms.members(arm) for arm in range(attacker.arms.count)]
        self.votes = isinstance(self.prover, VoteProver)
        self._regions = {threat: self._region(threat)}

    def answers(self, threat: Threat) -> Answers:
        """For trees. What has been solved under a threat is kept."""
        if threat not in self._answers:
            attacker = self.attacker
            if threat != attacker.threat:
                attacker = attacker.variant(attacker.attack, threat)
            self._answers[threat] = Answers(attacker, cache(partial(self._edited_ends, threat)))
        return self._answers[threat]

    def proofs(self, threat: Threat) -> Proofs:
        """That each prediction stays, or under a targeted threat that it beats the goal."""
        attacker = self.attacker
        classes = attacker.predictions[attacker.pool]
        every_class = np.arange(attacker.victim.classes)
        if threat.targeted:
            rivals = every_class == attacker.goals[:, None]
        else:
            rivals = every_class != classes[:, None]
        # The goal has no bearing on what may be sent.
        same = replace(threat, goal=attacker.threat.goal, target=attacker.threat.target)
        region = self._regions.get(same) or self._region(threat)
        return Proofs(self.prover, region, self.arms, classes=classes, rivals=rivals)

    @torch.no_grad()
    def _region(self, threat: Threat) -> Region:
        clean = self.clean
        widths = self.attacker.victim.widths
        space = self.attacker.space
        if threat.shares_a_range:
            return SharedRange(clean, widths, threat.beta, pooled=self.attacker.range != "sample")
        if threat.reach == "bounded":
            radius = threat.beta * (space.ranges[1].double() - space.ranges[0])
            return Region(clean, widths, clean - radius, clean + radius)
        if threat.reach == "features":
            return Region(clean, widths, *self._edited_ends(threat))
        if space.clips and not self.votes:
            return Region(clean, widths, *space.ranges)
        region = Region(clean, widths, -ENDLESS.to(clean), ENDLESS.to(clean))
        first = torch.arange(1, device=clean.device)
        if not self.prover.limits(region.box(first, self.attacker.arms.untrusted)):
            raise NoBoundError(NO_CLIP)
        self.notes = [] if self.votes else [NO_NAN]
        return region

    def _edited_ends(self, threat: Threat) -> tuple[Tensor, Tensor]:
        """Of the joined embeddings, over all that the clients may make of their features."""
        ends = [self._ends(client, threat) for client in range(len(self.attacker.victim.widths))]
        lows, highs = zip(*ends, strict=True)
        return torch.cat(lows, dim=1), torch.cat(highs, dim=1)

    def _ends(self, client: int, threat: Threat) -> tuple[Tensor, Tensor]:
        """Of a client's embeddings, over all that it may make of its features."""
        attacker = self.attacker
        source = self.attacker.space.source
        own = self.clean[:, attacker.victim.columns([client])].double()
        bottom = source.bottoms[client]
        if client not in attacker.arms.untrusted:
            return own, own
        lows: list[Tensor] = []
        highs = []
        steps = []
        categories = []
        for columns in source.editable(client, threat):
            start = sum(map(len, lows))
            lows.append(own.new_tensor(columns.low))
            highs.append(own.new_tensor(columns.high))
            steps.append(torch.full_like(lows[-1], torch.inf if threat.share else 0))
            if threat.share < 1:
                steps[-1][columns.numbers] = threat.share * (highs[-1] - lows[-1])[columns.numbers]
            steps[-1][list(columns.fixed)] = 0
            for category in columns.categories if threat.share else ():
                places = start + own.new_tensor(category.columns).long()
                categories.append((places, own.new_tensor(category.patterns)))
        low, high, step = map(torch.cat, (lows, highs, steps))
        try:
            if not isinstance(bottom, torch.nn.Module):
                raise NoBoundError("a bottom that is not a torch module")
            found = []
            for batch in in_order(len(own)):
                features = source.inputs(client, attacker.pool[batch])
                if not all(given.isfinite().all() for given in features):
                    raise NoBoundError("features that are not finite")
                with full_precision():
                    ends = embedding_ends(
                        bottom, features, low=low, high=high, step=step, categories=categories
                    )
                found.append(ends)
        except NoBoundError as error:
            if self.votes:
                return own - torch.inf, own + torch.inf
            raise NoBoundError(f"{error} of client {client + 1}") from error
        return torch.cat([ends.low for ends in found]), torch.cat([ends.high for ends in found])


def _inexact_parts(victim: Victim) -> list[str]:
    """Those that can stray by more than the rounding of float32, which the bounds allow for."""
    parts = list(victim.unsteady)
    if isinstance(without_clip(victim.top.model)[1], Smoothed):
        parts.append("a top in half precision")
    for bottom in victim.source.bottoms if victim.source else ():
        if isinstance(bottom, OwnBottom) and bottom.half_type:
            parts.append("a bottom in half precision")
    return parts
