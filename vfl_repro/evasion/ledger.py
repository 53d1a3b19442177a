"""The oracle's books: what each sample has spent, and whether it has fallen."""

import torch
from torch import Tensor

from vfl_repro.errors import UserError
from vfl_repro.evasion.threat import Threat
from vfl_repro.support.alarms import Alarms


class ThreatViolationError(UserError):
    """An attack asked for something that the threat model does not allow."""


class Ledger:
    """Listing the active samples waits for the device, so only every `patience`-th call does.

    In between, samples that have fallen stay listed but pay nothing, which gives the same books.
    """

    def __init__(self, goals: Tensor, threat: Threat, alarms: Alarms, patience: int) -> None:
        self.threat, self.alarms, self.patience = threat, alarms, patience
        self.spent, self._spent_at_check = torch.zeros_like(goals), torch.zeros_like(goals)
        self.success = torch.zeros_like(goals, dtype=torch.bool)
        self._listed = torch.arange(len(goals), device=goals.device)
        self._paying, self._calls, self._most_spent = ~self.success, 0, 0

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
