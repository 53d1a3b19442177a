"""Two defences whose proofs hold for a client that cheats in training and in prediction alike.

Each trains several models side by side, and nothing that one model receives reaches another. The
models without the cheat are then bit for bit those of an honest training. Both assume an honest
server and honest labels. Another defence can join them only if it keeps the clients apart too.
"""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from vfl_repro.backdoor.votes_settings import SeparateVoteSettings, UnanimitySettings
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import UserError
from vfl_repro.evasion.certificates.provers import SLACK
from vfl_repro.evasion.defenses.hardening import Annealed
from vfl_repro.federation.defense import ABSTAIN, Gradients, Plan, Received, Stage, TrainingDefense
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.federation.own.bottoms import OwnBottom
from vfl_repro.federation.subject import Subject
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.models.exported import origin_of, save_model
from vfl_repro.models.hardened import Copies, Unanimous, Vote, without_clip
from vfl_repro.support.randomness import stream_seed
from vfl_repro.support.runtime import seeded

LARGEST_GRADIENT = 1e15  # whose square Adam can still hold
MOST_UNANIMOUS_CLIENTS = 32  # they train 992 bottoms


class _Apart(Annealed):
    """Each bottom has its own random stream, so that no client can move another's dropout."""

    rounds_done: Tensor

    def __init__(
        self, bottoms: Sequence[nn.Module], top: TopModel, rounds: int, peak: float
    ) -> None:
        super().__init__(bottoms, top, rounds, peak)
        self.seed = int(torch.randint(2**31, ()))
        self.register_buffer("rounds_done", torch.tensor(0))  # a buffer, so that it resumes

    def embed(self, features: Sequence[Tensor]) -> list[Tensor]:
        if not self.training:
            return super().embed(features)
        self.rounds_done += 1
        embeddings = []
        for client, (bottom, share) in enumerate(zip(self.bottoms, features, strict=True)):
            with seeded(stream_seed(self.seed, "own stream", client, int(self.rounds_done))):
                embeddings.append(bottom(share))
        return embeddings


class SeparateTraining(TrainingDefense):
    """The base of a defence whose top has several heads, each trained on its own loss.

    Attributes:
        width: Of a head's hidden layer.
        length: The training's length as a multiple of the model's epochs, unless those are set.
        batch_size: Of the training.
        learning_rate: At the start. It falls to 0.
    """

    width: int
    length: float
    batch_size: int
    learning_rate: float

    suits: ClassVar[tuple[str, ...]] = ("backdoor",)
    protects = "backdoor"
    keeps_last_epoch = True  # the best epoch would depend on the cheat's messages
    stage = Stage.TOP
    replaces_top = True

    def keeps_promise_with(self, other: TrainingDefense) -> bool:
        return other.keeps_clients_apart

    def clash_with(self, other: TrainingDefense) -> str | None:
        if self.keeps_promise_with(other):
            return None
        return f"under {other.title} a cheat could reach the others' models, which voids the proof"

    def scheduled(self, model: TrainedModel, data: VerticalData) -> TrainedModel:
        model = copy.copy(model)
        model.epochs = model.epochs or math.ceil(self.length * model.epochs_for(data))
        model.batch_size = self.batch_size
        return model

    def _apart(self, bottoms: Sequence[nn.Module], top: nn.Module, plan: Plan) -> Federation:
        return _Apart(bottoms, TopModel(top), plan.rounds, self.learning_rate)

    def loss(self, top: nn.Module, received: Received, generator: Generator) -> Tensor:
        assert isinstance(top.net, Vote | Unanimous)
        logits = top.net.logits(torch.cat(list(received.embeddings), dim=1))
        losses = [nn.functional.cross_entropy(own, received.labels) for own in logits.unbind(1)]
        return torch.stack(losses).sum()

    def protect(self, gradients: Gradients, generator: Generator) -> Gradients:
        """A cheat that sends NaN must not stop the training. Each value is treated on its own."""
        return {
            name: gradient.nan_to_num().clamp_(-LARGEST_GRADIENT, LARGEST_GRADIENT)
            for name, gradient in gradients.items()
        }


class SeparateVote(SeparateVoteSettings, SeparateTraining):
    """Each client trains its bottom and a head alone, and the heads' probabilities are added up.

    A row is proved if the other clients' lead is more than the one vote of the cheat.

    Args:
        width: Of a head's hidden layer.
        length: The training's length as a multiple of the model's epochs, unless those are set.
        batch_size: Of the training.
        learning_rate: At the start. It falls to 0.
        temperature: Divides each head's logits after the training. Sharper votes prove more rows.
        embedding: In a config, the default of `model.width`, since each client now decides from its
            own embedding.
    """

    notes = (
        "The proof holds whatever one party does, in training and in prediction. It assumes an "
        "honest server and honest labels.",
    )

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        if len(plan.widths) < 3:
            raise UserError(
                f"defense=separate_vote needs an honest majority, so 3 clients or more, and there "
                f"are {len(plan.widths)}. Use defense=unanimity."
            )
        # A copy of each, since a user's bottoms may share weights.
        bottoms = [copy.deepcopy(bottom) for bottom in federation.bottoms]
        vote = Vote(plan.widths, [self.width], len(plan.data.class_names), in_float64=True)
        return self._apart(bottoms, vote, plan)

    @torch.no_grad()
    def deployed(self, top: nn.Module) -> nn.Module:
        """With the temperature in its weights it is a plain vote, to export and to certify."""
        vote = copy.deepcopy(top)
        assert isinstance(vote, Vote)
        for head in vote.heads:
            *_, last = head.children()
            for weights in last.parameters():
                weights.div_(self.temperature)
        return vote

    @torch.no_grad()
    def proved(self, top: nn.Module, embeddings: Tensor, party: int) -> Tensor:
        votes = _logits(top, embeddings).double().softmax(2)
        votes[:, party] = 0
        totals = votes.sum(1)
        answers = self.answers(top, embeddings).unsqueeze(1)
        rivals = totals.scatter(1, answers, -torch.inf).amax(1)
        return totals.gather(1, answers).squeeze(1) - rivals > 1 + SLACK


class Unanimity(UnanimitySettings, SeparateTraining):
    """Trains a model without each client, and answers only if all of them agree.

    So every answer is that of a model that the cheat never touched. It needs no majority, costs a
    training for each client, and lets the cheat force abstentions.

    Args:
        width: Of the hidden layer in each model's top.
        length: The training's length as a multiple of the model's epochs, unless those are set.
        batch_size: Of the training.
        learning_rate: At the start. It falls to 0.
    """

    abstains = True
    notes = (
        "Whatever one party does, in training and in prediction, each answer is that of a model "
        "without it. It can force the model to abstain. This assumes an honest server and honest "
        "labels.",
    )

    def adapt(self, federation: Federation, plan: Plan) -> Federation:
        clients = len(plan.widths)
        if not 2 <= clients <= MOST_UNANIMOUS_CLIENTS:
            raise UserError(
                f"defense=unanimity trains a model without each client, so it takes 2 to "
                f"{MOST_UNANIMOUS_CLIENTS} clients, and there are {clients}. Change "
                "dataset.clients, or choose another defence."
            )
        bottoms = [
            BottomModel(Copies([copy.deepcopy(net) for _ in range(clients - 1)]))
            for net in _nets(federation)
        ]
        top = Unanimous(plan.widths, [self.width], len(plan.data.class_names))
        return self._apart(bottoms, top, plan)

    def answers(self, top: nn.Module, embeddings: Tensor) -> Tensor:
        scores = top(embeddings)
        columns = scores.argmax(1)
        return columns.masked_fill(columns == scores.shape[1] - 1, ABSTAIN)

    @torch.no_grad()
    def proved(self, top: nn.Module, embeddings: Tensor, party: int) -> Tensor:
        best = _logits(top, embeddings)[:, party].topk(2, dim=1)
        is_clear = best.values[:, 0] - best.values[:, 1] > SLACK
        return is_clear & (best.indices[:, 0] == self.answers(top, embeddings))


def _logits(top: nn.Module, embeddings: Tensor) -> Tensor:
    """Of each head, also behind a clip."""
    clip, heads = without_clip(top.net)
    assert isinstance(heads, Vote | Unanimous)
    return heads.logits(embeddings if clip is None else clip(embeddings))


def export(subject: Subject, defense: object, federation: Federation, path: Path) -> None:
    """Write a federation that was trained under one of these defences, for `load_model`."""
    require_exportable(defense)
    about = {**origin_of(subject), "clients": subject.names}
    nets = _nets(federation)
    if isinstance(defense, Unanimity):
        copies = [list(map(_unadapted, net.get_submodule("copies").children())) for net in nets]
        about["copy_keys"] = [getattr(own[0], "key", None) for own in copies]
        bottoms: list[nn.Module] = [Copies(list(map(_layers, own))) for own in copies]
    else:
        bottoms = list(map(_unadapted, nets))
    save_model(path, bottoms, federation.top.net, "logits", about=about)


def require_exportable(defense: object) -> None:
    if not isinstance(defense, SeparateTraining):
        raise UserError(
            "study=backdoor exports only the models of defense=separate_vote and "
            "defense=unanimity. Leave out export, or export this model with study=evasion."
        )


def _nets(federation: Federation) -> list[nn.Module]:
    return [bottom.get_submodule("net") for bottom in federation.bottoms]


def _unadapted(net: nn.Module) -> nn.Module:
    """A user's bottom without the casts that the training put around it. Ours have none."""
    return next((layer for layer in net.modules() if isinstance(layer, OwnBottom)), net)


def _layers(bottom: nn.Module) -> nn.Module:
    return bottom.net if isinstance(bottom, OwnBottom) else bottom
