"""All that an attack holds. The oracle alone counts queries, enforces the bound, judges success."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vfl_repro.errors import UserError
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.threat import Threat
from vfl_repro.evasion.top import Inputs, Queries


class ThreatViolationError(UserError):
    """An attack asked for something that the threat model does not allow."""


class Reply(NamedTuple):
    """Log-probabilities (samples, copies, classes) and the margin left to the goal, which is
    negative beyond it (samples, copies). Both are NaN where the server refused."""

    scores: Tensor
    loss: Tensor


@dataclass(frozen=True)
class Outcomes:
    """Per sample: whether the attack succeeded, and the queries it spent."""

    success: np.ndarray
    queries: np.ndarray


def margin(scores: Tensor, goals: Tensor, targeted: bool) -> Tensor:
    """How far (rows, classes) scores are from a goal per row."""
    by_class = scores.T
    own = by_class.gather(0, goals.unsqueeze(0)).squeeze(0)
    rival = by_class.scatter(0, goals.unsqueeze(0), -math.inf).amax(0)
    return rival - own if targeted else own - rival


class Oracle:
    """Answers queries about one batch of samples, which are numbered from 0.

    Perturbations are in units of each sample's bound ε, so every value lies in [-1, 1], and they
    cover the corrupted clients' columns only. A sample ends with the first call in which a row
    reaches the goal. Against a randomised server none ends early: the perturbation that the attack
    returns is judged on a fresh, uncounted query.

    `goals` has each sample's class to reach if `targeted`, or else to leave. `embeddings` has the
    attacker's own clean values, `columns` their places among the `joint_width` of all clients.
    """

    def __init__(
        self,
        server: Server,
        inputs: Inputs,
        goals: Tensor,
        classes: int,
        threat: Threat,
        chunk: int,
    ) -> None:
        self.__server, self.__inputs, self.__threat, self.__goals = server, inputs, threat, goals
        self.__chunk = chunk
        own = inputs.clean[:, inputs.columns]
        self.__allowed = threat.allowance(own)
        self.__spent = torch.zeros_like(goals)
        self.__success = torch.zeros_like(goals, dtype=torch.bool)
        server.begin(inputs)

        # Copies: nothing that an attack does to these reaches the verdict.
        self.goals, self.epsilon = goals.clone(), self.__allowed.epsilon.clone()
        self.embeddings, self.columns = own, inputs.columns.clone()
        self.targeted, self.classes, self.chunk = threat.targeted, classes, chunk
        self.joint_width, self.device = inputs.clean.shape[1], own.device

    def active(self, cost: int = 1) -> Tensor:
        """The samples that have not succeeded and can still afford `cost` rows."""
        affordable = self.__spent <= self.__threat.queries - cost * self.__threat.repeats
        return (affordable & ~self.__success).nonzero().squeeze(1)

    def query(self, samples: Tensor, perturbations: Tensor) -> Reply:
        """Send (samples, copies, columns) perturbations. Each row costs its sample a query."""
        perturbations, repeats = perturbations.detach(), self.__threat.repeats
        self.__charge(samples, perturbations, repeats)
        copies = perturbations.shape[1]
        goals = self.__goals[samples].repeat_interleave(copies)
        scores = self.__ask(samples, perturbations)
        for _ in range(repeats - 1):
            scores = scores + self.__ask(samples, perturbations)
        loss = self.__judge(samples, scores / repeats if repeats > 1 else scores, goals)
        scores = scores.reshape(len(samples), copies, self.classes)
        return Reply(scores / repeats if repeats > 1 else scores, loss)

    def _traced(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        """Scores with their autograd graph, at one query a row. For `WhiteBoxOracle` alone."""
        self.__charge(samples, perturbations.detach(), 1)
        scores = self.__server.scores(self.__queries(samples, perturbations))
        self.__judge(samples, scores.detach(), self.__goals[samples])
        return scores

    def _verdict(self, final: Tensor) -> Outcomes:
        """Called by the harness with the perturbations that the attack returned."""
        everyone = torch.arange(len(self.__goals), device=self.device)
        if not isinstance(final, Tensor) or final.dim() != 2:
            raise ThreatViolationError("An attack must return a (samples, columns) tensor.")
        self.__check(everyone, final.unsqueeze(1))
        if self.__server.randomised:
            self.__success = self.__reached(self.__ask(everyone, final.unsqueeze(1)), self.__goals)
        return Outcomes(self.__success.cpu().numpy(), self.__spent.cpu().numpy())

    def __check(self, samples: Tensor, perturbations: Tensor) -> None:
        width = len(self.__inputs.columns)
        if perturbations.dim() != 3 or perturbations.shape[::2] != (len(samples), width):
            raise ThreatViolationError(
                f"The attack sent perturbations of shape {tuple(perturbations.shape)}. Only the "
                f"corrupted clients' columns may change: send ({len(samples)}, copies, {width})."
            )
        if perturbations.numel() and not self.__allowed.allows(perturbations):
            raise ThreatViolationError(
                "The attack sent a perturbation beyond the bound, or NaN. Clamp to [-1, 1]."
            )

    def __charge(self, samples: Tensor, perturbations: Tensor, repeats: int) -> None:
        self.__check(samples, perturbations)
        if samples.dtype != torch.int64 or samples.dim() != 1:
            raise ThreatViolationError("Name samples by a 1-D int64 tensor, as `active` gives it.")
        cost = torch.full_like(samples, perturbations.shape[1] * repeats)
        spent = self.__spent.index_add(0, samples, cost)  # a sample named twice pays twice
        if int(spent.max()) > self.__threat.queries:
            raise ThreatViolationError(
                f"The attack tried to spend more than threat.queries={self.__threat.queries} on a "
                "sample. Query only the samples in `oracle.active(cost)`."
            )
        self.__spent = spent

    def __queries(self, samples: Tensor, perturbations: Tensor) -> Queries:
        return Queries(self.__inputs, samples, self.__allowed.offsets(samples, perturbations))

    def __ask(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        """The server's replies, (rows, classes), at most a chunk of rows at a time."""
        copies = perturbations.shape[1]
        if not len(samples) or not copies:
            return perturbations.new_empty(0, self.classes)
        step = max(1, self.__chunk // copies)
        replies = [
            self.__server.reply(self.__queries(samples[start : start + step], part))
            for start in range(0, len(samples), step)
            for part in perturbations[start : start + step].split(self.__chunk, dim=1)
        ]
        return replies[0] if len(replies) == 1 else torch.cat(replies)

    def __reached(self, scores: Tensor, goals: Tensor) -> Tensor:
        answered = ~scores[:, 0].isnan()
        return answered & ((scores.argmax(1) == goals) == self.__threat.targeted)

    def __judge(self, samples: Tensor, scores: Tensor, goals: Tensor) -> Tensor:
        loss = margin(scores, goals, self.__threat.targeted)
        copies = len(loss) // max(1, len(samples))
        if not self.__server.randomised:
            # Few rows get this far, and argmax, which settles ties, is slow.
            rows = (loss <= 0).nonzero().squeeze(1)
            if len(rows):
                winners = rows[self.__reached(scores[rows], goals[rows])]
                self.__success[samples[winners // copies]] = True
        return loss.view(len(samples), copies)


class WhiteBoxOracle(Oracle):
    """Also gives gradients, which is outside the threat model. Only white-box attacks get one."""

    def traced_scores(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        """Differentiable (samples, classes) scores for (samples, columns) perturbations."""
        return self._traced(samples, perturbations.unsqueeze(1))
