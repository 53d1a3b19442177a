"""All that an attack holds. The oracle alone counts queries, enforces the bound, judges success."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vfl_repro.errors import UserError
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.threat import Box, Threat
from vfl_repro.evasion.top import Inputs, Queries
from vfl_repro.support.progress import check_time
from vfl_repro.support.runtime import Alarms


class ThreatViolationError(UserError):
    """An attack asked for something that the threat model does not allow."""


class Reply(NamedTuple):
    """The server's answer to a query. Both parts are NaN where it refused.

    Attributes:
        scores: (samples, copies, classes) log-probabilities.
        loss: (samples, copies): the margin left to the goal, which is negative beyond it.
    """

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

    Under any threat but the paper's, -1 and 1 are the ends of each value's own room, ε is 1, and
    `embeddings` are shares of their ranges. Under `features` the columns are those of the features.

    Attributes:
        goals: Each sample's class to reach if `targeted`, or else to leave.
        embeddings: (samples, columns): the attacker's own clean values.
        epsilon: Each sample's bound, in the units of `embeddings`.
        columns: The places of the attacker's values among the `joint_width` of all clients.
        keys: A number for each sample that does not depend on its batch, to vary draws with.
        loose_probes: Whether a probe may lie up to 1 from an allowed point, as the E-TS authors'
            threat has it.
        free_checks: Whether only single rows and `check` can end a sample, as it has too.

    Args:
        server: Answers the queries. A run makes the oracle, so an attack passes none of these.
        inputs: The batch's clean embeddings, and the corrupted columns.
        goals: As above.
        classes: The number of classes.
        threat: Gives the budget, and what counts as a success.
        chunk: The most rows that go through the model at once.
        allowed: What the clients may send. The default is the paper's bound.
        keys: As above. The default is each sample's place in the batch.
        patience: How many calls of `active` may pass between two waits for the device.
        witnessed: Whether to keep the perturbation of each success.
    """

    def __init__(
        self,
        server: Server,
        inputs: Inputs,
        goals: Tensor,
        classes: int,
        threat: Threat,
        chunk: int,
        allowed: Box | None = None,
        keys: Tensor | None = None,
        patience: int = 1,
        witnessed: bool = False,
    ) -> None:
        own = inputs.clean[:, inputs.columns]
        allowed = allowed or threat.allowance(own)
        inputs = Inputs(inputs.top, allowed.received(inputs.clean), inputs.columns, inputs.fast)
        columns, joint_width = allowed.place or (inputs.columns, inputs.clean.shape[1])
        view = own.masked_fill(own.isnan(), 0) if allowed.view is None else allowed.view
        self.__allowed = allowed
        self.__server = server
        self.__inputs = inputs
        self.__threat = threat
        self.__goals = goals
        self.__chunk = chunk
        self.__width = len(columns)
        self.__witnesses = torch.zeros_like(view) if witnessed else None
        self.__alarms = inputs.top.alarms
        self.__alarms.deferred = patience > 1
        self.__ledger = Ledger(goals, threat, self.__alarms, patience)
        server.begin(inputs)

        # Copies: nothing that an attack does to these reaches the verdict.
        self.goals = goals.clone()
        self.epsilon = allowed.epsilon.clone()
        self.embeddings = view.clone()
        self.columns = columns.clone()
        self.joint_width = joint_width
        self.targeted = threat.targeted
        self.classes = classes
        self.chunk = chunk
        self.device = own.device
        self.keys = torch.arange(len(goals), device=own.device) if keys is None else keys
        self.loose_probes = allowed.probe_limit > 1
        self.free_checks = threat.success == "steps"

    def active(self, cost: int = 1) -> Tensor:
        """The samples that have not succeeded and can still afford `cost` rows."""
        check_time()
        return self.__ledger.active(cost)

    def project(self, samples: Tensor, points: Tensor) -> Tensor:
        """The nearest (samples, columns) perturbations that the threat allows."""
        return self.__allowed.project(samples, points)

    def query(self, samples: Tensor, perturbations: Tensor) -> Reply:
        """Send (samples, copies, columns) perturbations. Each row costs its sample a query."""
        perturbations = perturbations.detach()
        repeats = self.__threat.repeats
        self.__charge(samples, perturbations, repeats)
        copies = perturbations.shape[1]
        goals = self.__goals[samples].repeat_interleave(copies)
        scores = self.__ask(samples, perturbations)
        for _ in range(repeats - 1):
            scores = scores + self.__ask(samples, perturbations)
        if repeats > 1:
            scores = scores / repeats
        loss = margin(scores, goals, self.__threat.targeted)
        if copies == 1 or self.__threat.success == "any_row":
            self.__judge(samples, perturbations, scores, goals=goals, loss=loss)
        shape = len(samples), copies
        return Reply(scores.reshape(*shape, self.classes), loss.view(shape))

    def check(self, samples: Tensor, points: Tensor) -> None:
        """End the samples whose (samples, columns) points reach the goal. It gives no reply."""
        if self.__threat.success != "steps":
            raise ThreatViolationError("A check is free only under threat.success=steps.")
        points = points.detach().unsqueeze(1)
        self.__validate(samples, points, limit=1)
        self.__ledger.allow_free_check(samples)
        if not self.__server.randomised:
            self.__settle(samples, points)

    def _traced(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        """Scores with their autograd graph, at one query a row. For `WhiteBoxOracle` alone."""
        self.__charge(samples, perturbations.detach(), 1)
        scores = self.__server.scores(self.__queries(samples, perturbations))
        plain = scores.detach()
        goals = self.__goals[samples]
        loss = margin(plain, goals, self.__threat.targeted)
        self.__judge(samples, perturbations.detach(), plain, goals=goals, loss=loss)
        return scores

    def _verdict(self, final: Tensor) -> Outcomes:
        """Called by the harness with the perturbations that the attack returned."""
        self.__alarms.deferred = False
        self.__alarms.check()
        everyone = torch.arange(len(self.__goals), device=self.device)
        if not isinstance(final, Tensor) or final.dim() != 2:
            raise ThreatViolationError("An attack must return a (samples, columns) tensor.")
        self.__validate(everyone, final.unsqueeze(1), limit=1)
        if self.__server.randomised or self.__threat.success == "steps":
            self.__settle(everyone, final.unsqueeze(1))
        return Outcomes(self.__ledger.success.cpu().numpy(), self.__ledger.spent.cpu().numpy())

    def _witnesses(self) -> Tensor:
        """For the harness: the perturbation with which each sample that fell reached its goal."""
        assert self.__witnesses is not None
        return self.__witnesses

    def __mark(self, samples: Tensor, reached: Tensor, points: Tensor, rows: Tensor | None) -> None:
        """`rows` picks those of the (samples, copies, columns) points that were judged."""
        if self.__witnesses is not None:
            points = points.flatten(0, 1) if rows is None else points.flatten(0, 1)[rows]
            for row in (reached & ~self.__ledger.success[samples]).nonzero().squeeze(1).tolist():
                self.__witnesses[samples[row]] = points[row]
        self.__ledger.mark(samples, reached)

    def __validate(self, samples: Tensor, perturbations: Tensor, limit: int) -> None:
        width = self.__width
        if perturbations.dim() != 3 or perturbations.shape[::2] != (len(samples), width):
            raise ThreatViolationError(
                f"The attack sent perturbations of shape {tuple(perturbations.shape)}. Only the "
                f"corrupted clients' columns may change: send ({len(samples)}, copies, {width})."
            )
        if samples.dtype != torch.int64 or samples.dim() != 1:
            raise ThreatViolationError("Name samples by a 1-D int64 tensor, as `active` gives it.")
        if perturbations.numel():
            low, high = perturbations.aminmax()
            self.__alarms.require(
                torch.maximum(-low, high) <= limit,
                ThreatViolationError,
                "The attack sent a perturbation beyond the bound, or NaN. Clamp to [-1, 1].",
            )

    def __charge(self, samples: Tensor, perturbations: Tensor, repeats: int) -> None:
        self.__validate(samples, perturbations, self.__allowed.probe_limit)
        self.__ledger.charge(samples, perturbations.shape[1] * repeats)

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

    def __settle(self, samples: Tensor, points: Tensor) -> None:
        """Judge one point for each sample on a fresh, uncounted query."""
        reached = self.__reached(self.__ask(samples, points), self.__goals[samples])
        self.__mark(samples, reached, points, rows=None)

    def __judge(
        self, samples: Tensor, perturbations: Tensor, scores: Tensor, goals: Tensor, loss: Tensor
    ) -> None:
        """End the samples of which a row within the bound has reached the goal."""
        if self.__server.randomised or not len(loss):
            return
        if self.__alarms.deferred:
            rows = torch.arange(len(loss), device=self.device)
        else:
            # Few rows get further, and argmax, which settles ties, is slow on a CPU.
            rows = (loss <= 0).nonzero().squeeze(1)
            if not len(rows):
                return
        reached = self.__reached(scores[rows], goals[rows])
        if self.__allowed.probe_limit > 1:
            reached &= perturbations.flatten(0, 1)[rows].abs().amax(1) <= 1
        self.__mark(samples[rows // perturbations.shape[1]], reached, perturbations, rows)


class WhiteBoxOracle(Oracle):
    """Also gives gradients, which is outside the threat model. Only white-box attacks get one."""

    def traced_scores(self, samples: Tensor, perturbations: Tensor) -> Tensor:
        """Differentiable (samples, classes) scores for (samples, columns) perturbations."""
        return self._traced(samples, perturbations.unsqueeze(1))


class Ledger:
    """The oracle's books: what each sample has spent, and whether it has fallen.

    Listing the active samples waits for the device, so only every `patience`-th call does. In
    between, samples that have fallen stay listed but pay nothing, which gives the same books.
    """

    def __init__(self, goals: Tensor, threat: Threat, alarms: Alarms, patience: int) -> None:
        self.threat = threat
        self.alarms = alarms
        self.patience = patience
        self.spent = torch.zeros_like(goals)
        self._spent_at_check = torch.zeros_like(goals)
        self.success = torch.zeros_like(goals, dtype=torch.bool)
        self._listed = torch.arange(len(goals), device=goals.device)
        self._paying = ~self.success
        self._calls = 0
        self._most_spent = 0

    def active(self, cost: int) -> Tensor:
        cost *= self.threat.repeats
        self._calls += 1
        self._most_spent += cost
        if self.patience > 1:
            self._paying = ~self.success
            if self._calls % self.patience and self._most_spent <= self.threat.queries:
                return self._listed
            self.alarms.check()
            self._most_spent = int((self.spent * self._paying).max()) + cost
        affordable = self.spent <= self.threat.queries - cost
        self._listed = (affordable & ~self.success).nonzero().squeeze(1)
        return self._listed

    def charge(self, samples: Tensor, rows: int) -> None:
        # A sample named twice pays twice.
        spent = self.spent.index_add(0, samples, self._paying[samples] * rows)
        self.alarms.require(
            spent.max() <= self.threat.queries,
            ThreatViolationError,
            f"The attack tried to spend more than threat.queries={self.threat.queries} on a "
            "sample. Query only the samples in `oracle.active(cost)`.",
        )
        self.spent = spent

    def allow_free_check(self, samples: Tensor) -> None:
        checks = torch.zeros_like(self.spent).index_add_(0, samples, self._paying[samples].long())
        self.alarms.require(
            (checks <= (self.spent > self._spent_at_check)).all(),
            ThreatViolationError,
            "Only one check is free after each query. Query a sample before checking it again.",
        )
        self._spent_at_check = torch.where(checks > 0, self.spent, self._spent_at_check)

    def mark(self, samples: Tensor, fallen: Tensor) -> None:
        self.success.index_put_((samples,), fallen, accumulate=True)
