"""What the defences in training share: the threat that they train for, and their schedule."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Generator, Tensor, nn

from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.evasion.threat import Reach, Threat
from vfl_repro.federation.decision import HIGHEST, Decision
from vfl_repro.federation.defense import Plan, Received, Stage, TrainingDefense
from vfl_repro.federation.modules import Federation, TopModel, both_classes
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.models.hardened import Clip, with_clip
from vfl_repro.support.settings import whole_number

# How fast a tracked range forgets an extreme. A clip forgets sooner, which keeps it narrow.
FORGETTING = 0.005
CLIP_FORGETTING = 0.1


class Hardening(TrainingDefense):
    """The base of the defences that train a model against evasion.

    Attributes:
        corrupt: The number of clients to withstand. None is the threat's.
        length: The training's length as a multiple of the model's epochs, unless those are set.
        batch_size: Of the training.
        learning_rate: At the start. It falls to 0.
        clients: Those that may be corrupted, numbered from 0. `against` sets them.
        can_vote: Whether the honest clients are a majority. `against` sets it.
        decision: What it trains for. `deciding` sets it. At a threshold T, to miss a positive
            costs (1 - T) / T false alarms.
    """

    corrupt: int | None
    length: float
    batch_size: int
    learning_rate: float

    suits = ("decisions",)
    protects = "decisions"
    stage = Stage.TOP
    needs_attacker = True
    keeps_last_epoch = True  # the most accurate epoch is often the least robust
    clients: tuple[int, ...] = ()
    can_vote = False
    decision = HIGHEST

    def against(self, threat: Threat, names: Sequence[str]) -> Self:
        """A copy that holds just what training needs of the threat, since that keys its weights."""
        bound = copy.copy(self)
        bound.corrupt = self.corrupt or threat.corrupt
        bound.clients = threat.corruptible(names)
        whole_number("defense.corrupt", bound.corrupt, 1, len(bound.clients))
        bound.can_vote = 2 * threat.corrupt < len(names)
        return bound

    def deciding(self, decision: Decision) -> Self:
        if decision.threshold is None:
            return self
        weighted = copy.copy(self)
        weighted.decision = decision
        return weighted

    def scheduled(self, model: TrainedModel, data: VerticalData) -> TrainedModel:
        model = copy.copy(model)
        model.batch_size = self.batch_size
        model.epochs = model.epochs or math.ceil(self.length * model.epochs_for(data))
        return model

    def threat_in_words(self) -> str:
        """The end of a sentence that begins "It was trained against 2 corrupted clients"."""
        return " that may send anything"

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        if not self.clients:
            raise UserError(f"{type(self).__name__} is a defence for study=evasion only.")
        top = TopModel(self.new_top(federation.top.net, plan))
        return Annealed(list(federation.bottoms), top, plan.rounds, self.learning_rate)

    def new_top(self, top: nn.Module, plan: Plan) -> nn.Module:
        """The top to train, given the model's own."""
        return top


class Annealed(Federation):
    """The learning rate falls along a cosine. It follows Adam's own count, so it resumes too."""

    def __init__(self, bottoms: Any, top: TopModel, rounds: int, peak: float) -> None:
        super().__init__(bottoms, top)
        self.rounds = rounds
        self.peak = peak

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = super().configure_optimizers()

        def anneal(*_: Any) -> None:
            state = next(iter(optimizer.state.values()), {"step": 0})
            done = float(state["step"]) / self.rounds
            optimizer.param_groups[0]["lr"] = self.peak * math.cos(done * math.pi / 2) ** 2

        optimizer.register_step_pre_hook(anneal)
        return optimizer


class _Tracking(nn.Module):
    """A top in training, with the range that each of its inputs has lately had."""

    def __init__(self, net: nn.Module, width: int, rounds: int, clips: bool) -> None:
        super().__init__()
        self.net = net
        self.rounds = rounds
        self.clips = clips
        self.range = Clip(torch.zeros(width), torch.zeros(width))

    @torch.no_grad()
    def track(self, joined: Tensor, first: bool) -> None:
        low, high = joined.aminmax(dim=0)
        forgetting = CLIP_FORGETTING if self.clips else FORGETTING
        rate = 1.0 if first else forgetting
        self.range.low.lerp_(low, rate)
        self.range.high.lerp_(high, rate)
        if not self.clips:
            self.range.low.clamp_(max=low)
            self.range.high.clamp_(min=high)

    def forward(self, joined: Tensor) -> Tensor:
        return self.net(self.range(joined) if self.clips else joined)


class BoxTraining(Hardening):
    """Each sample draws an arm, and the loss is that of the worst case in the arm's box.

    Attributes:
        reach: The threat to train for. None is the run's. Against "any" and "features" the top
            learns a clip.
        beta: The bound to train for. None is the run's.
        clean: The share of the plain loss.
        ramp: The share of the training over which the box grows.
        by_value: Whether `beta` is a share of each value's own range. `against` sets it.
    """

    reach: Reach | None
    beta: float | None
    clean: float
    ramp: float
    by_value = False

    def against(self, threat: Threat, names: Sequence[str]) -> Self:
        bound = super().against(threat, names)
        if (self.reach or threat.reach) != "bounded":
            bound.reach = "any"
            bound.beta = None
        else:
            bound.reach = "bounded"
            bound.by_value = threat.range == "value"
            bound.beta = threat.beta if self.beta is None else self.beta
        return bound

    def threat_in_words(self) -> str:
        if self.beta is None:
            return " that may send anything within a clip, which is now a part of its top"
        if self.by_value:
            return f" with β={self.beta:g} of each value's range"
        return f" with β={self.beta:g}"

    def new_top(self, top: nn.Module, plan: Plan) -> nn.Module:
        return _Tracking(top, sum(plan.widths), plan.rounds, clips=self.reach == "any")

    def deployed(self, top: nn.Module) -> nn.Module:
        assert isinstance(top, _Tracking)
        return with_clip(top.net, top.range.low, top.range.high) if top.clips else top.net

    def worst_loss(
        self,
        net: nn.Module,
        low: Tensor,
        high: Tensor,
        labels: Tensor,
        grown: float,
        generator: Generator,
    ) -> Tensor:
        """The loss of the worst case between `low` and `high`, a share `grown` of the full box.

        `net` is in evaluation mode, as it will be under attack.
        """
        raise NotImplementedError

    def loss(self, top: nn.Module, received: Received, generator: Generator) -> Tensor:
        tracking = top.net
        assert isinstance(tracking, _Tracking)
        joined = torch.cat(list(received.embeddings), dim=1).float()
        tracking.track(joined, first=received.round == 0)
        joined = tracking.range(joined) if tracking.clips else joined
        clean = cross_entropy(tracking.net(joined.clone()), received.labels, self.decision)
        grown = min(1.0, (received.round + 1) / max(1.0, self.ramp * tracking.rounds))
        corrupted = self._drawn(received, generator)
        down, up = self._room(joined, corrupted, tracking.range)
        tracking.net.eval()
        worst = self.worst_loss(
            tracking.net,
            low=joined - grown * down,
            high=joined + grown * up,
            labels=received.labels,
            grown=grown,
            generator=generator,
        )
        tracking.net.train()
        return torch.lerp(worst, clean.to(worst), 1 - grown * (1 - self.clean))

    def _drawn(self, received: Received, generator: Generator) -> Tensor:
        """(samples, width): whether a value is corrupted."""
        assert self.corrupt is not None
        count = len(received.labels)
        order = torch.rand(count, len(self.clients), generator=generator).argsort(1)
        members = torch.tensor(self.clients)[order[:, : self.corrupt]]
        chosen = torch.zeros(count, len(received.embeddings), dtype=torch.bool)
        widths = torch.tensor([part.shape[1] for part in received.embeddings])
        corrupted = chosen.scatter_(1, members, True).repeat_interleave(widths, dim=1)
        return corrupted.to(received.labels.device)

    def _room(self, joined: Tensor, corrupted: Tensor, ends: Clip) -> tuple[Tensor, Tensor]:
        """How far down and how far up each value may move."""
        if self.beta is None:
            return (joined - ends.low) * corrupted, (ends.high - joined) * corrupted
        span = ends.high - ends.low
        if not self.by_value:
            highest = joined.masked_fill(~corrupted, -torch.inf).amax(1, keepdim=True)
            span = highest - joined.masked_fill(~corrupted, torch.inf).amin(1, keepdim=True)
        room = self.beta * span * corrupted
        return room, room


def cross_entropy(logits: Tensor, labels: Tensor, decision: Decision = HIGHEST) -> Tensor:
    """One logit stands for two classes.

    At a threshold the classes are weighted, and the logits are measured from it. The two cancel in
    the probabilities that are learnt, and put the margin where the decision is made.
    """
    logits = decision.shifted(both_classes(logits.reshape(len(labels), -1)))
    return nn.functional.cross_entropy(logits, labels, weight=decision.class_weights(logits))
