"""Defences that leave the model as it is and tell the attacker less."""

import torch
from torch import Tensor

from vfl_repro.errors import require_flag, require_int, require_number
from vfl_repro.evasion.server import Server
from vfl_repro.evasion.top import LOG_FLOOR, Inputs, Queries


class LabelOnly(Server):
    """Replies with probability 1 for the predicted class."""

    certified_model = Server.certified_model

    def reply(self, queries: Queries) -> Tensor:
        scores = self.scores(queries)
        return torch.full_like(scores, LOG_FLOOR).scatter_(1, scores.argmax(1, keepdim=True), 0.0)


class RepeatGuard(Server):
    """Refuses a query near one of the last `history` that it answered for the same sample.

    Near means within `radius` times the length of the sample's joined embedding. With `refuse`
    off it repeats the earlier reply, so that the attacker cannot tell.
    """

    certified_model = Server.certified_model

    def __init__(self, radius: float = 0.1, history: int = 32, refuse: bool = True) -> None:
        self.radius = require_number("defense.radius", radius)
        self.history = require_int("defense.history", history, 1, 1024)
        self.refuse = require_flag("defense.refuse", refuse)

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
