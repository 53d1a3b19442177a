"""Defences that leave the model as it is, and make the server's replies random or sparing."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.settings import (
    InferenceDropoutSettings,
    LabelOnlySettings,
    RepeatGuardSettings,
    ReplyNoiseSettings,
    SmoothingSettings,
)
from vfl_repro.evasion.top import LOG_FLOOR, Inputs, Queries, Top
from vfl_repro.federation.own.copies import layer_names


class Smoothing(SmoothingSettings, Server):
    """Replies with each class's share of several predictions on embeddings with Gaussian noise.

    Args:
        sigma: The noise's spread, as a multiple of the standard deviation of clean embeddings.
        votes: The number of predictions for each reply.
    """

    randomised = True

    def deploy(self, top: Top, training: Callable[[], Tensor], generator: torch.Generator) -> None:
        super().deploy(top, training, generator)
        self._deviation = self.sigma * float(training().std())

    def _noisy(self, rows: Tensor) -> Tensor:
        return self.top(rows.add(_noise_like(rows, self.generator), alpha=self._deviation))

    def scores(self, queries: Queries) -> Tensor:
        return self._noisy(queries.rows())

    def reply(self, queries: Queries) -> Tensor:
        rows = queries.rows()
        # A hundredth of a vote for each class keeps the logarithm finite.
        tally = torch.tensor(0.01, device=rows.device)
        for _ in range(self.votes):
            scores = self._noisy(rows)
            tally = tally + nn.functional.one_hot(scores.argmax(1), scores.shape[1])
        return (tally / tally.sum(1, keepdim=True)).log()


class InferenceDropout(InferenceDropoutSettings, Server):
    """Leaves the top model's dropout layers on. If it has none, drops embedding values.

    Args:
        rate: The chance that a value is dropped.
    """

    randomised = True

    def deploy(self, top: Top, training: Callable[[], Tensor], generator: torch.Generator) -> None:
        model = copy.deepcopy(top.model) if isinstance(top.model, nn.Module) else nn.Identity()
        self._has_layers = False
        for layer in model.modules():
            if isinstance(layer, nn.Dropout):
                # Torch's own dropout would draw from the global generator.
                layer.forward = self._drop  # type: ignore[method-assign, assignment]
                self._has_layers = True
        if not self._has_layers and "Dropout" in layer_names(model):
            raise UserError(
                "The top's dropout layers are compiled into TorchScript, where they cannot be "
                "turned on. Pass the module as it was before scripting."
            )
        if self._has_layers:
            top = Top(model, top.outputs, top.decision)
        super().deploy(top, training, generator)

    def _drop(self, values: Tensor) -> Tensor:
        kept = torch.rand(values.shape, generator=self.generator, device=values.device) >= self.rate
        return values * kept / (1 - self.rate)

    def scores(self, queries: Queries) -> Tensor:
        return queries.scores() if self._has_layers else self.top(self._drop(queries.rows()))


class ReplyNoise(ReplyNoiseSettings, Server):
    """Adds Gaussian noise to each log-probability, which may change the class.

    Args:
        sigma: The noise's standard deviation.
    """

    randomised = True

    def reply(self, queries: Queries) -> Tensor:
        scores = self.scores(queries)
        return scores.add(_noise_like(scores, self.generator), alpha=self.sigma).log_softmax(1)


class LabelOnly(LabelOnlySettings, Server):
    """Replies with probability 1 for the predicted class. It takes no arguments."""

    certified_model = Server.certified_model  # the top decides, so its certificates hold

    def reply(self, queries: Queries) -> Tensor:
        scores = self.scores(queries)
        return torch.full_like(scores, LOG_FLOOR).scatter_(1, scores.argmax(1, keepdim=True), 0.0)


class RepeatGuard(RepeatGuardSettings, Server):
    """Refuses a query near one that it has lately answered for the same sample.

    Args:
        radius: What is near, as a share of the length of the sample's joined embedding.
        history: How many answered queries it remembers for each sample.
        refuse: If False, it repeats the earlier reply, so that the attacker cannot tell.
    """

    certified_model = Server.certified_model  # the top decides, so its certificates hold

    def begin(self, inputs: Inputs) -> None:
        count = len(inputs.clean)
        self._limits = self.radius * inputs.clean.norm(dim=1)
        # Two queries for one sample differ only in their offsets.
        self._offsets = inputs.clean.new_full((count, self.history, len(inputs.columns)), torch.inf)
        self._answered = torch.zeros(count, dtype=torch.int64, device=inputs.clean.device)
        self._replies: Tensor | None = None

    def reply(self, queries: Queries) -> Tensor:
        samples = queries.samples
        replies = self.scores(queries).reshape(len(samples), queries.offsets.shape[1], -1).clone()
        if self._replies is None:
            self._replies = replies.new_zeros(len(self._offsets), self.history, replies.shape[2])
        for offsets, reply in zip(queries.offsets.unbind(1), replies.unbind(1), strict=True):
            distance, nearest = (self._offsets[samples] - offsets.unsqueeze(1)).norm(dim=2).min(1)
            repeated = (distance <= self._limits[samples]) & (self._answered[samples] > 0)
            earlier = self._replies[samples[repeated], nearest[repeated]]
            reply[repeated] = torch.nan if self.refuse else earlier
            new = samples[~repeated]
            slots = self._answered[new] % self.history
            self._offsets[new, slots] = offsets[~repeated]
            self._replies[new, slots] = reply[~repeated]
            self._answered[new] += 1
        return replies.flatten(0, 1)


def _noise_like(values: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(values.shape, generator=generator, device=values.device)
