"""How far a class is sure to lead each other class, whatever the top receives from a box.

At a threshold a lead counts only as far as it exceeds what the decision needs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vfl_repro.evasion.certificates import bounds, thresholds
from vfl_repro.evasion.certificates.branching import Branching
from vfl_repro.evasion.certificates.layers import LARGEST, Ends
from vfl_repro.evasion.certificates.propagation import Propagation
from vfl_repro.evasion.certificates.tracing import NoBoundError, checked_graph
from vfl_repro.federation.decision import HIGHEST, Decision
from vfl_repro.federation.own.copies import is_patched
from vfl_repro.models.hardened import Vote, without_clip

# A smaller lead could be lost in rounding the softmax. Each layer's own rounding is in its bound.
SLACK = 1e-4


class Intervals(NamedTuple):
    """A box around `clean` values, each (samples, width) in float64. An end may be infinite."""

    clean: Tensor
    low: Tensor
    high: Tensor


class LayerProver:
    """For a top that is a graph of layers. `examples` are some joined embeddings."""

    def __init__(
        self,
        top: nn.Module,
        examples: Tensor,
        outputs: str = "logits",
        decision: Decision = HIGHEST,
    ) -> None:
        as_logits = decision.threshold is not None
        self.graph = checked_graph(top, examples, outputs=outputs, as_logits=as_logits)
        self.decision = decision
        self.needed = thresholds.needed_by_logits(decision, max(2, self.graph.sizes[-1]))

    def limits(self, box: Intervals) -> bool:
        """Whether the outputs stay finite in an endless box, as behind a clamp of the top's own."""
        ends = Propagation(self.graph, Ends(box.low, box.high)).output_ends()
        return bool((ends.magnitude < LARGEST).all())

    def leads(self, box: Intervals, classes: Tensor, method: str, wanted: Tensor) -> Tensor:
        """(samples, classes) lower bounds. Effort goes only into the `wanted` ones.

        `method` is "interval", "crown", "alpha_crown" or "branching", each dearer than the last.
        """
        weights = bounds.leads(classes, self.graph.sizes[-1], box.low)
        needed = self.needed.to(weights)[classes]
        enough = torch.where(wanted & weights.any(2), needed + SLACK, -torch.inf)
        leads = self._leads(box, method, weights, enough)
        return thresholds.spare_logits(self.decision, leads, classes)

    def _leads(self, box: Intervals, method: str, weights: Tensor, enough: Tensor) -> Tensor:
        _, low, high = box
        if method == "interval" or not bounds.is_dear(self.graph):
            return self._bound(method, Ends(low, high), weights, enough)
        found = torch.full_like(enough, -torch.inf)
        hopeful = (bounds.ceiling(self.graph, low, high, weights, enough) > enough).all(1)
        if hopeful.any():
            ends = Ends(low[hopeful], high[hopeful])
            found[hopeful] = self._bound(method, ends, weights[hopeful], enough[hopeful])
        return found

    def _bound(self, method: str, box: Ends, weights: Tensor, enough: Tensor) -> Tensor:
        if method == "alpha_crown":
            return bounds.alpha_crown(self.graph, *box, weights, enough=enough)
        if method == "branching":
            parts = (tensor.split(1) for tensor in (*box, weights, enough))
            return torch.cat([self._branch(*sample) for sample in zip(*parts, strict=True)])
        return getattr(bounds, method)(self.graph, *box, weights)

    def _branch(self, low: Tensor, high: Tensor, weights: Tensor, enough: Tensor) -> Tensor:
        """For one sample, the hardest class first, until one cannot be proved."""
        found, passed = bounds.tightest(self.graph, Ends(low, high), weights, enough)
        branching = Branching(passed)
        for rival in found[0].argsort().tolist():
            if enough[0, rival].isfinite() and found[0, rival] <= enough[0, rival]:
                aim = float(enough[0, rival]) + SLACK
                if not branching.proves(weights[0, rival], aim):
                    break
                found[0, rival] = aim
        return found

    def leads_for_any(
        self, box: Intervals, classes: Tensor, method: str, clients: Sequence[int], corrupt: int
    ) -> Tensor:
        """Whichever `corrupt` of the `clients` use their part of the box. Here all of them do."""
        return self.leads(box, classes, method, wanted=torch.ones((), dtype=torch.bool))


class VoteProver:
    """A client moves the lead of one class over another only by its own vote, within [-1, 1]."""

    def __init__(self, top: nn.Module, examples: Tensor, decision: Decision = HIGHEST) -> None:
        self.clip, vote = without_clip(top)
        assert isinstance(vote, Vote)
        self.needed = thresholds.needed_by_votes(decision, vote)
        self.widths = vote.widths
        self.classes = vote.classes
        parts = examples.split(self.widths, dim=1)
        self.heads = [
            checked_graph(head, part) for head, part in zip(vote.heads, parts, strict=True)
        ]

    def limits(self, box: Intervals) -> bool:
        return True

    def leads(self, box: Intervals, classes: Tensor, method: str, wanted: Tensor) -> Tensor:
        leads = self._by_client(box.low, box.high, classes, method).sum(1)
        return leads - self.needed.to(leads)[classes]

    def leads_for_any(
        self, box: Intervals, classes: Tensor, method: str, clients: Sequence[int], corrupt: int
    ) -> Tensor:
        honest = self._by_client(box.clean, box.clean, classes, "interval")
        losses = (honest - self._by_client(box.low, box.high, classes, method)).clamp(min=0)
        leads = honest.sum(1) - losses[:, list(clients)].topk(corrupt, dim=1).values.sum(1)
        return leads - self.needed.to(leads)[classes]

    def _by_client(self, low: Tensor, high: Tensor, classes: Tensor, method: str) -> Tensor:
        """(samples, clients, classes): the least by which each vote favours the sample's class."""
        if self.clip is not None:
            low = torch.where(low.isinf(), low, self.clip(low))
            high = torch.where(high.isinf(), high, self.clip(high))
        weights = bounds.leads(classes, self.classes, low)
        both = torch.cat([weights, -weights], dim=1)
        found = []
        parts = zip(self.heads, low.split(self.widths, 1), high.split(self.widths, 1), strict=True)
        for head, floor, ceiling in parts:
            if not (floor.isfinite().all() and ceiling.isfinite().all()):
                found.append(torch.full_like(weights[..., 0], -1))
                continue
            bound = bounds.interval if torch.equal(floor, ceiling) else getattr(bounds, method)
            least, most = bound(head, floor, ceiling, both).chunk(2, dim=1)
            found.append(_least_lead(most, -least))
        return torch.stack(found, dim=1).nan_to_num(-1)


def _least_lead(low: Tensor, high: Tensor) -> Tensor:
    """Of softmax's p(y) - p(k), when each logit less y's lies between `low` and `high`."""
    # The rival is at its highest. The others dilute a lead most when high, and a deficit when low.
    same = torch.eye(low.shape[1], dtype=torch.bool, device=low.device)
    highest = same | (high <= 0).unsqueeze(2)
    total = torch.where(highest, high.unsqueeze(1), low.unsqueeze(1)).logsumexp(2)
    return (-total).exp() - (high - total).exp()


Prover = LayerProver | VoteProver


def is_vote(top: object) -> bool:
    """Whether it is exactly a bounded vote, with or without a clip."""
    if not isinstance(top, nn.Module) or any(map(is_patched, top.modules())):
        return False
    return type(without_clip(top)[1]) is Vote


def prover_for(
    top: object, examples: Tensor, outputs: str = "logits", decision: Decision = HIGHEST
) -> Prover:
    """Raises `NoBoundError` for a top that has no bound."""
    if not isinstance(top, nn.Module):
        raise NoBoundError("a top that is not a torch module")
    if is_vote(top):
        return VoteProver(top, examples, decision)
    return LayerProver(top, examples, outputs, decision)
