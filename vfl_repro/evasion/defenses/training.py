"""Bounded voting: no client can move the result by more than its own vote.

Adversarial training (Madry et al. 2018) at the cut layer.

Certified training: the loss of a bound on the worst case (Gowal et al. 2018).
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Generator, Tensor, nn

from vfl_repro.errors import UserError, require_int, require_number
from vfl_repro.evasion.certificates import bounds
from vfl_repro.evasion.certificates.tracing import NoBoundError, trace
from vfl_repro.evasion.defenses.hardening import BoxTraining, Hardening, cross_entropy
from vfl_repro.evasion.threat import Threat
from vfl_repro.federation.defense import Plan, Received
from vfl_repro.models.hardened import Vote


class AdversarialTraining(BoxTraining):
    """Trains on the point that `steps` signed gradient steps find, from a random start."""

    def __init__(
        self,
        steps: int = 3,
        reach: str | None = None,
        beta: float | None = None,
        corrupt: int | None = None,
        clean: float = 0.5,
        ramp: float = 0.2,
        length: float = 1.0,
        batch_size: int = 256,
        learning_rate: float = 0.005,
    ) -> None:
        super().__init__(reach, beta, clean, ramp, corrupt, length, batch_size, learning_rate)
        self.steps = require_int("defense.steps", steps, 1, 1000)

    def worst_loss(
        self,
        net: nn.Module,
        low: Tensor,
        high: Tensor,
        labels: Tensor,
        grown: float,
        rng: Generator,
    ) -> Tensor:
        # From 0 at the box's lower end to 1 at its upper one.
        place = torch.rand(low.shape, generator=rng).to(low)
        for step in range(self.steps):
            point = low.lerp(high, place).detach().requires_grad_()
            (slope,) = torch.autograd.grad(cross_entropy(net(point.clone()), labels), point)
            place = place.add(slope.sign(), alpha=1 - step / self.steps).clamp_(0, 1)
        return cross_entropy(net(low.lerp(high, place)), labels)


class CertifiedTraining(BoxTraining):
    """While the box grows, the share of CROWN in the bound falls from 1 to `crown`."""

    def __init__(
        self,
        crown: float = 1.0,
        reach: str | None = None,
        beta: float | None = None,
        corrupt: int | None = None,
        clean: float = 0.5,
        ramp: float = 0.4,
        length: float = 1.0,
        batch_size: int = 256,
        learning_rate: float = 0.005,
    ) -> None:
        super().__init__(reach, beta, clean, ramp, corrupt, length, batch_size, learning_rate)
        self.crown = require_number("defense.crown", crown, 0, 1)

    def worst_loss(
        self,
        net: nn.Module,
        low: Tensor,
        high: Tensor,
        labels: Tensor,
        grown: float,
        rng: Generator,
    ) -> Tensor:
        try:
            chain = trace(net, (low.shape[1],), low)
        except NoBoundError as error:
            raise UserError(
                f"defense=certified_training needs a bound, and there is none for {error}. Use "
                "defense=adversarial_training or bounded_vote."
            ) from error
        weights = bounds.leads(labels, chain.layers[-1].size, low)
        leads = bounds.for_training(chain, low, high, weights, 1 - grown * (1 - self.crown))
        return nn.functional.cross_entropy(-leads, labels)


class BoundedVote(Hardening):
    """Replaces the top by a head for each client, of `depth` hidden layers `width` wide.

    The loss is that of the worst case, whose leads count `sharpness` times. The plain sum's loss
    is added with the weight `clean`, and each head's own with the weight `alone`. Each client
    votes from its own embedding, so in a config `embedding` is the default of `model.width`.
    """

    replaces_top = True

    def __init__(
        self,
        width: int = 128,
        depth: int = 1,
        sharpness: float = 2.0,
        clean: float = 1.5,
        alone: float = 0.1,
        corrupt: int | None = None,
        length: float = 2.5,
        batch_size: int = 256,
        learning_rate: float = 0.01,
        embedding: int = 96,
    ) -> None:
        super().__init__(corrupt, length, batch_size, learning_rate)
        require_int("defense.embedding", embedding, 1, 4096)
        self.width = require_int("defense.width", width, 1, 4096)
        self.depth = require_int("defense.depth", depth, 0, 8)
        self.sharpness = require_number("defense.sharpness", sharpness, above=True)
        self.clean = require_number("defense.clean", clean)
        self.alone = require_number("defense.alone", alone)

    def against(self, threat: Threat, names: Sequence[str]) -> Self:
        for key, count in (("threat", threat.corrupt), ("defense", self.corrupt or 0)):
            if 2 * count >= len(names):
                most = (len(names) - 1) // 2
                fix = f"Use {key}.corrupt={most} or less" if most else "It needs 3 clients or more"
                raise UserError(
                    f"defense=bounded_vote needs an honest majority, and {count} of {len(names)} "
                    f"clients can tie or outvote the rest. {fix}, or choose another defence."
                )
        return super().against(threat, names)

    def new_top(self, top: nn.Module, plan: Plan) -> nn.Module:
        return Vote(plan.widths, [self.width] * self.depth, len(plan.data.class_names))

    def loss(self, top: nn.Module, received: Received, generator: Generator) -> Tensor:
        assert isinstance(top.net, Vote)
        assert self.corrupt is not None
        labels = received.labels
        # (classes, clients, samples), because torch is slow along a short last axis.
        logits = top.net.logits(torch.cat(list(received.embeddings), dim=1)).permute(2, 1, 0)
        scores = logits.contiguous().log_softmax(0)
        own = scores.gather(0, labels.expand(1, *scores.shape[1:]))
        votes = scores.exp()
        leads = own.exp() - votes
        plain = leads.sum(1)
        lost = leads[:, list(self.clients)].topk(self.corrupt, dim=1).values.sum(1) + self.corrupt
        worst = (plain - lost).scatter(0, labels.unsqueeze(0), 0.0)
        worst, plain = ((-self.sharpness * each).logsumexp(0).mean() for each in (worst, plain))
        return worst + self.clean * plain - self.alone * own.mean()
