"""Defences that change the model: a clip, or a training on attacks, on bounds or as a vote."""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Generator, Tensor, nn

from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.evasion.certificates import bounds
from vfl_repro.evasion.certificates.curves import Relu
from vfl_repro.evasion.certificates.graph import Graph, Input, Node
from vfl_repro.evasion.certificates.layers import Dense, Layer
from vfl_repro.evasion.certificates.tracing import NoBoundError, trace
from vfl_repro.evasion.defenses.hardening import BoxTraining, Hardening, cross_entropy
from vfl_repro.evasion.settings import (
    AdversarialTrainingSettings,
    BoundedVoteSettings,
    CertifiedTrainingSettings,
    ClippingSettings,
)
from vfl_repro.evasion.threat import Threat
from vfl_repro.federation.defense import Plan, Received, Stage, TrainingDefense
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own.copies import is_patched
from vfl_repro.federation.own.top import OwnTop
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.models.hardened import Vote, with_clip
from vfl_repro.models.recipes import without_logarithm


class Clipping(ClippingSettings, Hardening):
    """Puts a clip into the top, which keeps each value within its range on training data.

    The weights stay as they are. It takes no arguments.
    """

    stage = Stage.CLIP
    keeps_last_epoch = False
    needs_attacker = False
    keeps_clients_apart = True
    filters = False  # the attacks on decisions know a clip

    def against(self, threat: Threat, names: Sequence[str]) -> Self:
        return self

    def scheduled(self, model: TrainedModel, data: VerticalData) -> TrainedModel:
        return model

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        return federation

    def calibrated(self, top: nn.Module, sent: Callable[[], Sequence[Tensor]]) -> nn.Module:
        return with_clip(top, *torch.cat(list(sent()), dim=1).aminmax(dim=0))


class AdversarialTraining(AdversarialTrainingSettings, BoxTraining):
    """Trains on the worst point that an attack finds at the cut layer (Madry et al. 2018).

    Args:
        steps: The attack's signed gradient steps, from a random start.
        reach: The threat to train for: "bounded", "any" or "features". None is the run's.
        beta: The bound to train for. None is the run's.
        corrupt: The number of clients to withstand. None is the run's.
        clean: The share of the plain loss.
        ramp: The share of the training over which the threat grows to its full size.
        length: The training's length as a multiple of the model's epochs, unless those are set.
        batch_size: Of the training.
        learning_rate: At the start. It falls to 0.
    """

    def worst_loss(
        self,
        net: nn.Module,
        low: Tensor,
        high: Tensor,
        labels: Tensor,
        grown: float,
        generator: Generator,
    ) -> Tensor:
        # From 0 at the box's lower end to 1 at its upper one.
        place = torch.rand(low.shape, generator=generator).to(low)
        for step in range(self.steps):
            point = low.lerp(high, place).detach().requires_grad_()
            loss = cross_entropy(net(point.clone()), labels, self.decision)
            (slope,) = torch.autograd.grad(loss, point)
            place = place.add(slope.sign(), alpha=1 - step / self.steps).clamp_(0, 1)
        return cross_entropy(net(low.lerp(high, place)), labels, self.decision)


class CertifiedTraining(CertifiedTrainingSettings, BoxTraining):
    """Trains on a bound of the worst case, so that certificates succeed (Gowal et al. 2018).

    Args:
        crown: The share of CROWN in the bound once the threat is full; the rest is intervals.
            While the threat grows, the share falls from 1 to this.
        reach: The threat to train for: "bounded", "any" or "features". None is the run's.
        beta: The bound to train for. None is the run's.
        corrupt: The number of clients to withstand. None is the run's.
        clean: The share of the plain loss.
        ramp: The share of the training over which the threat grows to its full size.
        length: The training's length as a multiple of the model's epochs, unless those are set.
        batch_size: Of the training.
        learning_rate: At the start. It falls to 0.
    """

    def clash_with(self, other: TrainingDefense) -> str | None:
        return f"there is no bound for the top of {other.title}" if other.replaces_top else None

    def worst_loss(
        self,
        net: nn.Module,
        low: Tensor,
        high: Tensor,
        labels: Tensor,
        grown: float,
        generator: Generator,
    ) -> Tensor:
        try:
            graph = _graph_of(net, low)
        except NoBoundError as error:
            vote = " or bounded_vote" if self.can_vote else ""
            raise UserError(
                f"defense=certified_training needs a bound, and there is none for {error}. Use "
                f"defense=adversarial_training{vote}."
            ) from error
        weights = bounds.leads(labels, graph.sizes[-1], low)
        crown = 1 - grown * (1 - self.crown)
        leads = bounds.for_training(graph, low, high, weights, share=crown)
        return cross_entropy(-leads, labels, self.decision)


def _graph_of(net: nn.Module, rows: Tensor) -> Graph:
    if graph := plain_graph(net, rows):
        return graph
    if (probabilities := without_logarithm(net)) is not None:
        return trace(probabilities, [rows], rows.dtype, "probabilities")
    if not isinstance(net, OwnTop) or not net.unsaturates:
        return trace(net, [rows], rows.dtype, "logits")
    plain = copy.copy(net)
    plain.unsaturates = False  # the graph leaves out its last softmax or sigmoid anyway
    return trace(plain, [rows], rows.dtype, "probabilities")


def plain_graph(net: nn.Module, rows: Tensor) -> Graph | None:
    """Of linear layers and ReLUs in a row. Tracing them in each round takes a fifth of the time."""
    if type(net) is not nn.Sequential or any(map(is_patched, net.modules())):
        return None
    nodes = [Node(Input(rows.shape[1]), ())]
    for place, module in enumerate(net):
        layer: Layer
        if type(module) is nn.Linear and module.bias is not None:
            # Copies, as the tracer takes, so that the gradients add up in the same order.
            layer = Dense(*(own.to(rows.dtype, copy=True) for own in (module.weight, module.bias)))
        elif type(module) is nn.ReLU:
            layer = Relu(nodes[-1].layer.size)
        else:
            return None
        nodes.append(Node(layer, (place,)))
    return Graph(nodes, len(net))


class BoundedVote(BoundedVoteSettings, Hardening):
    """Replaces the top by a head for each client, whose class probabilities are added up.

    So no client can move the result by more than its own vote. The loss is that of the worst case.

    Args:
        width: Of a head's hidden layers.
        depth: Their number.
        sharpness: The factor on a class's lead in the loss.
        clean: The weight of the plain sum's loss.
        alone: The weight of each head's own loss.
        corrupt: The number of clients to withstand. None is the run's.
        length: The training's length as a multiple of the model's epochs, unless those are set.
        batch_size: Of the training.
        learning_rate: At the start. It falls to 0.
        embedding: In a config, the default of `model.width`, since each client now decides from its
            own embedding.
    """

    replaces_top = True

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
        positive = self.decision.positive
        tilt = None if positive is None else (positive, self.decision.log_odds)
        return Vote(plan.widths, [self.width] * self.depth, len(plan.data.class_names), tilt=tilt)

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
        # The clients that help the true class most take their lead away, and vote for the rival.
        lost = leads[:, list(self.clients)].topk(self.corrupt, dim=1).values.sum(1) + self.corrupt
        worst = (plain - lost).scatter(0, labels.unsqueeze(0), 0.0)
        weights = self.decision.class_weights(plain.T)

        def mean(losses: Tensor) -> Tensor:
            if weights is None:
                return losses.mean()
            return (losses * weights[labels]).mean() / weights[labels].mean()

        worst_loss = mean((-self.sharpness * worst).logsumexp(0))
        plain_loss = mean((-self.sharpness * plain).logsumexp(0))
        return worst_loss + self.clean * plain_loss - self.alone * mean(own)
