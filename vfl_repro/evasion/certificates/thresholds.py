"""By how much a class must lead each other one, for a decision at a threshold to stay.

With two classes these leads are exactly what it takes. With more they are enough.
"""

import math

import torch
from torch import Tensor

from vfl_repro.evasion.certificates.graph import NoBoundError
from vfl_repro.federation.decision import Decision
from vfl_repro.models.hardened import Vote


def needed_by_logits(decision: Decision, count: int) -> Tensor:
    """(classes, classes): the lead that the row's class needs over the column's."""
    if decision.threshold is None:
        return torch.zeros(count, count, dtype=torch.float64)
    # All the other classes may be as high as the highest of them.
    to_stay = decision.log_odds + math.log(count - 1)
    rounding = decision.rounding
    return _table(decision, count, to_stay + rounding, rounding - decision.log_odds)


def needed_by_votes(decision: Decision, vote: Vote) -> Tensor:
    """The same for the sum of the clients' votes."""
    count = vote.classes
    if decision.threshold is None and vote.tilt is None:
        return torch.zeros(count, count, dtype=torch.float64)
    tilted, tilt = vote.tilt or (decision.positive, 0.0)
    if decision.threshold is None or tilted != decision.positive:
        raise NoBoundError("a vote that was trained for another class's threshold")
    share = 1 / (1 + math.exp(tilt - decision.log_odds))  # of the votes that the positive needs
    to_stay = share - (1 - share) / (count - 1)
    rounding = decision.rounding
    return len(vote.widths) * _table(decision, count, to_stay + rounding, 1 - 2 * share + rounding)


def _table(decision: Decision, count: int, of_positive: float, over_positive: float) -> Tensor:
    needed = torch.zeros(count, count, dtype=torch.float64)
    needed[decision.positive, :] = of_positive
    needed[:, decision.positive] = over_positive
    return needed.fill_diagonal_(0)


def spare_logits(decision: Decision, leads: Tensor, classes: Tensor) -> Tensor:
    """By how much the (samples, classes) least `leads` of the samples' classes are enough."""
    count = leads.shape[1]
    spare = leads - needed_by_logits(decision, count).to(leads)[classes]
    if decision.threshold is None or count == 2:
        return spare
    assert decision.positive is not None
    # A positive that leads the others together stays, though one of them may come close.
    is_own = torch.arange(count, device=leads.device) == classes.unsqueeze(1)
    together = -(-leads).masked_fill(is_own, -torch.inf).logsumexp(1, keepdim=True)
    together = together - decision.log_odds - decision.rounding
    is_flagged = (classes == decision.positive).unsqueeze(1)
    return torch.where(is_flagged & ~is_own, spare.fmax(together), spare)
