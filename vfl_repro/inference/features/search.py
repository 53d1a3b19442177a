"""What a search for a bottom's inputs needs: useful slopes, and a way through looked-up codes."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from vfl_repro.inference.features.view import ServerView
from vfl_repro.support.progress import progress

DEAD_SLOPE = 0.3
PROBED_ROWS = 8
MAX_CODES = 50_000  # over all features: each takes a pass through the bottom in each sweep

# A bottom, as a function of flat features.
Send = Callable[[Tensor], Tensor]


class _NeverDead(nn.Module):
    """A ReLU that keeps a slope below zero, so that a search can wake a unit that should be on."""

    def forward(self, values: Tensor) -> Tensor:
        leaky = nn.functional.leaky_relu(values, DEAD_SLOPE)
        return leaky + (values.relu() - leaky).detach()


def searchable(module: nn.Module) -> nn.Module:
    """`module`, changed in place so that it gives the same values and more useful slopes."""
    if isinstance(module, nn.RNNBase):  # cuDNN gives slopes only in training mode
        module.dropout = 0.0
        module.train()
    for name, child in module.named_children():
        setattr(module, name, _NeverDead() if type(child) is nn.ReLU else searchable(child))
    return module


def taking_flat_rows(bottom: nn.Module, view: ServerView) -> Send:
    return lambda inputs: bottom(inputs.reshape(len(inputs), *view.shape))


def features_with_slope(send: Send, typical: Tensor, view: ServerView) -> Tensor | None:
    """For each feature, whether the embedding has a slope in it. A looked-up code has none.

    It is tried near the `typical` row. None if the bottom does not take such rows.
    """
    generator = torch.Generator().manual_seed(view.seed)
    shifts = torch.rand(PROBED_ROWS, len(typical), generator=generator)
    probed = typical.detach() + 0.01 * shifts.to(typical)
    for feature, values in view.whole_numbers.items():
        probed[:, feature] = torch.linspace(values[0], values[-1], PROBED_ROWS).round()
    try:
        embeddings = send(probed.requires_grad_())
    except (RuntimeError, ValueError):
        return None
    if not embeddings.requires_grad:
        return torch.zeros_like(typical, dtype=torch.bool)
    weights = torch.randn(embeddings.shape, generator=generator).to(embeddings)
    (slopes,) = torch.autograd.grad(embeddings, probed, weights, materialize_grads=True)
    return (slopes != 0).any(0)


def affordable(codes: dict[int, range]) -> dict[int, range]:
    """The features with the fewest codes, up to `MAX_CODES` in all."""
    kept = {}
    total = 0
    for feature, values in sorted(codes.items(), key=lambda item: item[1].stop - item[1].start):
        total += values.stop - values.start
        if total <= MAX_CODES:
            kept[feature] = values
    return kept


@torch.no_grad()
def with_best_codes(send: Send, inputs: Tensor, codes: dict[int, range], target: Tensor) -> Tensor:
    """Feature by feature, each row takes the code that brings its embedding nearest to `target`."""
    best = inputs.clone()
    lowest = (send(best) - target).square().sum(1)
    with progress("Inversion of codes", sum(map(len, codes.values()))) as advance:
        for feature, values in codes.items():
            tried = best.clone()
            for code in values:
                tried[:, feature] = code
                errors = (send(tried) - target).square().sum(1)
                best[errors < lowest, feature] = code
                lowest = lowest.fmin(errors)
                advance()
    return best


class Lookups:
    """Reads or replaces the vectors that a bottom takes from its embedding tables.

    They are flat and side by side: (rows, values).
    """

    def __init__(self, bottom: nn.Module, send: Send) -> None:
        kinds = (nn.Embedding, nn.EmbeddingBag)
        self.tables = [module for module in bottom.modules() if isinstance(module, kinds)]
        self.send = send

    def vectors(self, inputs: Tensor) -> Tensor:
        found = [inputs[:, :0]]

        def keep(vectors: Tensor) -> Tensor:
            found.append(vectors.flatten(1).to(inputs))
            return vectors

        self._send_through(keep, inputs)
        return torch.cat(found, dim=1)

    def send_with(self, inputs: Tensor, vectors: Tensor) -> Tensor:
        """The embeddings, had the tables given these `vectors`."""
        used = 0

        def swap(looked_up: Tensor) -> Tensor:
            nonlocal used
            start = used
            used += looked_up[0].numel()
            return vectors[:, start:used].reshape(looked_up.shape).to(looked_up)

        return self._send_through(swap, inputs)

    def _send_through(self, change: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        def hook(table: nn.Module, codes: object, vectors: Tensor) -> Tensor:
            # A table may also hold what no row chooses, such as a sequence's positions.
            is_by_row = vectors.ndim > 1 and len(vectors) == len(inputs)
            return change(vectors) if is_by_row else vectors

        with ExitStack() as hooks:
            for table in self.tables:
                hooks.enter_context(table.register_forward_hook(hook))
            return self.send(inputs)
