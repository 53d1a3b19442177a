"""The top model as the server runs it: embeddings in, log-probabilities out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.federation.decision import HIGHEST, Decision
from vfl_repro.federation.modules import TopModel, both_classes
from vfl_repro.federation.own.copies import is_patched
from vfl_repro.federation.own.findings import users_code
from vfl_repro.federation.own.top import Smoothed
from vfl_repro.models.hardened import without_clip
from vfl_repro.models.trees.top import trees_of
from vfl_repro.support.runtime import Alarms
from vfl_repro.support.settings import checked

LOG_FLOOR = math.log(1e-30)
FAILED = (
    "The top model failed during the run: {}. It must take any number of samples, and embeddings "
    "outside the range it was trained on: clip them in the top if it cannot."
)


class Top:
    """Wraps a module (tensors) or any other function (NumPy arrays) of the joined embeddings.

    If the module starts with a linear layer, that is `first` and the others are `rest`. The
    highest of its scores is always the `decision`: at a threshold, they are measured from that.
    """

    def __init__(
        self, model: Callable[[Any], Any], outputs: str = "logits", decision: Decision = HIGHEST
    ) -> None:
        self.model = model.net if type(model) is TopModel else model
        if trees := trees_of(self.model):
            self.model = trees.at(decision)
        self.decision = decision
        self.outputs: str = checked("outputs", outputs, Literal["logits", "probabilities"])
        self.differentiable = isinstance(self.model, nn.Module)
        self.alarms = Alarms()
        self.first: nn.Linear | None = None
        # Exact types and no hooks: a subclass or a hook could compute something else.
        if type(self.model) is nn.Sequential and len(self.model):
            first = self.model[0]
            if type(first) is nn.Linear and not any(map(is_patched, (self.model, first))):
                self.first = first
                self.rest = self.model[1:]

    def __call__(self, embeddings: Tensor) -> Tensor:
        """(rows, width) to (rows, classes)."""
        clip, rest = without_clip(self.model)
        if self.decision.threshold is not None and isinstance(rest, Smoothed):
            # Which of its two precisions gives the scores depends on the decision.
            with users_code(FAILED.format):
                outputs = rest(embeddings if clip is None else clip(embeddings), self.decision)
            return self._checked(outputs)
        with users_code(FAILED.format):
            if self.differentiable:
                outputs = self.model(embeddings)
            else:
                array = np.array(self.model(embeddings.cpu().numpy()))
                outputs = torch.as_tensor(array, device=embeddings.device)
        return self.log_probabilities(outputs.reshape(len(embeddings), -1))

    def log_probabilities(self, outputs: Tensor) -> Tensor:
        """The model's outputs, checked, as finite (rows, classes) log-probabilities."""
        outputs = outputs.reshape(len(outputs), -1)
        scores = self._checked(outputs)
        if self.decision.threshold is None:
            return scores
        return self.decision.scores(scores, self.decision.flags(outputs.detach(), self.outputs))

    def _checked(self, outputs: Tensor) -> Tensor:
        outputs = both_classes(outputs, self.outputs)
        if self.outputs == "logits":
            # Transposed, because torch's softmax is slow along a short last axis.
            scores = outputs.T.log_softmax(0).T
        else:
            self.alarms.require(
                ~((outputs < -1e-6).any() | ((outputs.sum(1) - 1).abs() > 1e-2).any()),
                UserError,
                "The top model's outputs are not probabilities: they must be at least 0 and "
                "sum to 1. If they are logits, set outputs to logits.",
            )
            scores = outputs.clamp_min(math.exp(LOG_FLOOR)).log()
        if self.alarms.deferred or not math.isfinite(scores.detach().sum()):
            self.alarms.require(
                ~scores.isnan().any(),
                UserError,
                "The top model returned NaN or infinite values. Check its weights, and that it "
                "accepts embeddings outside the range it was trained on.",
            )
            # A masked class, or the logarithm of a probability that has rounded to 0.
            scores = scores.masked_fill(scores.isinf(), LOG_FLOOR)
        return scores.float()


class Inputs:
    """The clean embeddings of the samples under attack, and the columns that may change."""

    def __init__(self, top: Top, clean: Tensor, columns: Tensor, fast: bool = True) -> None:
        self.top = top
        self.clean = clean
        self.columns = columns
        self.fast = fast

    @cached_property
    def first_layer(self) -> tuple[Tensor, Tensor]:
        """The first layer's clean output, and its weights for the columns that may change."""
        assert self.top.first is not None
        return self.top.first(self.clean), self.top.first.weight[:, self.columns].T.contiguous()


@dataclass(frozen=True)
class Queries:
    """Perturbed copies of some inputs. `offsets` is (samples, copies, corrupted columns)."""

    inputs: Inputs
    samples: Tensor
    offsets: Tensor

    def rows(self) -> Tensor:
        """What the clients send: (samples × copies, width)."""
        rows = self.inputs.clean[self.samples].repeat_interleave(self.offsets.shape[1], dim=0)
        rows[:, self.inputs.columns] += self.offsets.flatten(0, 1)
        return rows

    def scores(self) -> Tensor:
        """The undefended top model's log-probabilities for `rows()`."""
        top = self.inputs.top
        if top.first is None or not self.inputs.fast:
            return top(self.rows())
        # A linear first layer lets the honest clients' share be computed once per sample.
        clean, weights = self.inputs.first_layer
        hidden = (self.offsets @ weights).add_(clean[self.samples].unsqueeze(1))
        rows = hidden.flatten(0, 1)
        with users_code(FAILED.format):
            outputs = top.rest(rows)
        return top.log_probabilities(outputs.reshape(len(rows), -1))
