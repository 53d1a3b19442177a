"""The layers that a defence adds to a model: a clip, a bounded vote, and a unanimous one."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from vfl_repro.federation.own.outputs import Key, pick
from vfl_repro.support.runtime import seeded


class Clip(nn.Module):
    """Keeps each value within its own range. NaN counts as the lower end."""

    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.register_buffer("low", low.clone())
        self.register_buffer("high", high.clone())

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings.nan_to_num(-torch.inf).clamp(self.low, self.high)


class Vote(nn.Module):
    """A head for each client, whose softmax outputs are averaged. Returns the logarithms.

    Whatever a client sends, its head casts one vote: shares of the classes that sum to 1.

    Args:
        widths: Of each client's embedding.
        hidden: Of a head's hidden layers.
        classes: Their number.
        in_float64: Whether to add the votes in float64, since sharp ones often tie in float32.
        tilt: A class, and what is added to its logarithm. With a threshold's log-odds, half of the
            votes reach just that threshold, so neither side is any easier to outvote.
    """

    def __init__(
        self,
        widths: Sequence[int],
        hidden: Sequence[int],
        classes: int,
        in_float64: bool = False,
        tilt: tuple[int, float] | None = None,
    ) -> None:
        super().__init__()
        self.tilt = tilt
        self.in_float64 = in_float64
        self.widths = list(widths)
        self.hidden = list(hidden)
        self.classes = classes
        self.heads = nn.ModuleList(_head(width, *hidden, classes) for width in widths)

    def logits(self, embeddings: Tensor) -> Tensor:
        """(samples, clients, classes), finite also for a client that sends NaN or infinity."""
        parts = zip(self.heads, embeddings.float().split(self.widths, dim=1), strict=True)
        return torch.stack([head(part) for head, part in parts], dim=1).nan_to_num()

    def forward(self, embeddings: Tensor) -> Tensor:
        scores = self._counted(embeddings)
        if self.tilt is None:
            return scores
        tilted, size = self.tilt
        is_tilted = torch.arange(self.classes, device=scores.device) == tilted
        return (scores + size * is_tilted).log_softmax(1)

    def _counted(self, embeddings: Tensor) -> Tensor:
        if not self.in_float64:
            return self.logits(embeddings).softmax(2).mean(1).clamp_min(1e-30).log()
        scores = self.logits(embeddings).double().softmax(2).mean(1).clamp_min(1e-30).log()
        # Less the winner's score, a narrow lead survives the way back to float32.
        return (scores - scores.detach().amax(1, keepdim=True)).float()


class Copies(nn.Module):
    """A client's bottoms, one for each model that it is in. Their embeddings are joined.

    Args:
        bottoms: They all take the same inputs.
        key: If a bottom returns several things, which of them is its embedding.
    """

    def __init__(self, bottoms: Sequence[nn.Module], key: Key = None) -> None:
        super().__init__()
        self.copies = nn.ModuleList(bottoms)
        self.key = key

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        if not self.training:
            return torch.cat([self._embed(copy, inputs, named) for copy in self.copies], dim=1)
        parts = []
        # What one copy draws must not move the next one's dropout.
        seeds = torch.randint(2**31, (len(self.copies),)).tolist()
        for copy, seed in zip(self.copies, seeds, strict=True):
            with seeded(seed):
                parts.append(self._embed(copy, inputs, named))
        return torch.cat(parts, dim=1)

    def _embed(self, copy: nn.Module, inputs: Sequence[Tensor], named: dict[str, Tensor]) -> Tensor:
        # Clones, since a bottom may change its inputs in place.
        named = {name: values.clone() for name, values in named.items()}
        part = pick(copy(*(values.clone() for values in inputs), **named), self.key)
        return part.reshape(len(part), -1)


class Unanimous(nn.Module):
    """A model without each client. It answers only if all of them agree.

    It returns a column for each class, and a last one that is the largest if it abstains. A class's
    score is its least lead in any of the models.

    Args:
        widths: Of the embedding of one of each client's `Copies`.
        hidden: Of a model's hidden layers.
        classes: Their number.
    """

    def __init__(self, widths: Sequence[int], hidden: Sequence[int], classes: int) -> None:
        super().__init__()
        self.widths = list(widths)
        self.hidden = list(hidden)
        self.classes = classes
        self.heads = nn.ModuleList(_head(sum(widths) - width, *hidden, classes) for width in widths)

    def logits(self, embeddings: Tensor) -> Tensor:
        """(samples, models, classes). Model n is the one without client n."""
        count = len(self.widths) - 1
        sent = embeddings.float().split([count * width for width in self.widths], dim=1)
        # Each client's copies serve the models that it is in, in their order.
        copies = [iter(joined.chunk(count, dim=1)) for joined in sent]
        found = []
        for absent, head in enumerate(self.heads):
            parts = [next(own) for client, own in enumerate(copies) if client != absent]
            found.append(head(torch.cat(parts, dim=1)))
        return torch.stack(found, dim=1).nan_to_num()

    def forward(self, embeddings: Tensor) -> Tensor:
        logits = self.logits(embeddings)
        first, second = logits.topk(2, dim=2).values.split(1, dim=2)
        leads = (logits - torch.where(logits == first, second, first)).amin(1).nan_to_num()
        # Above 0, so that a model's tie is no agreement.
        abstention = torch.full_like(leads[:, :1], torch.finfo(leads.dtype).tiny)
        return torch.cat([leads, abstention], dim=1)


def _head(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def without_clip(top: Any) -> tuple[Clip | None, Any]:
    """The clip that `with_clip` put in front of a top, if any, and that top."""
    if type(top) is nn.Sequential and len(top) == 2 and type(top[0]) is Clip:
        return top[0], top[1]
    return None, top


def with_clip(top: nn.Module, low: Tensor, high: Tensor) -> nn.Sequential:
    inner, rest = without_clip(top)
    ends = (low, high) if inner is None else (inner(low), inner(high))
    return nn.Sequential(Clip(*ends), rest).train(top.training)
