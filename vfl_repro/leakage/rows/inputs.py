"""What entered a linear layer, by linear algebra alone. It then only remains to fit rows to it."""

import math

import numpy as np
import torch
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh
from torch import Tensor

from vfl_repro.leakage.rows.prior import Prior
from vfl_repro.leakage.rows.replay import Replay, Rounds
from vfl_repro.leakage.rows.spans import Layer, Spans
from vfl_repro.leakage.solve.unmixing import Anchor, unmix
from vfl_repro.support.progress import check_time
from vfl_repro.support.runtime import seeded

WIDE = 4  # inputs for each sample of a batch, from which a layer's spaces can be intersected
INTERSECTION_RIDGE = 1e-5  # of the largest variance
TYPICAL_SAMPLES = 64  # fakes that show what a layer's inputs are like
POWER_STEPS = 40
LANCZOS_RESTARTS = 40


def layer_inputs(
    all_spans: list[Spans], replay: Replay, prior: Prior, seen: Rounds, generator: torch.Generator
) -> dict[Layer, Tensor]:
    """What entered each layer, (samples, width), for those layers at which algebra gives it."""
    size = seen.indices.shape[1]
    epoch = math.ceil(replay.setting.images / size)
    found: dict[Layer, Tensor] = {}
    fakes = prior.draw(math.ceil(TYPICAL_SAMPLES / size), size, generator)[0]
    for spans in all_spans:
        layer = spans.layer
        inputs = None
        (typical,) = replay.inputs([layer.name], fakes, None)
        typical = typical.flatten(0, 1)
        if not seen.is_ordered:
            if layer.biased and typical.min() >= 0:
                inputs = _unmixed(layer, replay, seen, typical=typical, generator=generator)
        elif size == 1:
            if layer.biased and (layer.owner != "top" or len(found) < len(prior.clients)):
                first = seen.indices[:epoch, 0].argsort()
                inputs = _without_ones(spans.sized[first, 0])
        elif layer.owner != "top" and (layer.biased or layer.centred):
            # One-hot columns leave most directions out of a batch, and the others in every batch.
            wide = typical.shape[1] >= WIDE * size and not prior.categories
            inputs = _intersected(spans, seen.indices, generator) if wide else None
        if inputs is not None:
            mirrored = layer.centred and _skew(inputs) @ _skew(typical) < 0
            found[layer] = -inputs if mirrored else inputs
    if seen.is_ordered or len(found) <= 1:
        return found
    return dict([found.popitem()])  # each layer's come in an order of their own


def _without_ones(rows: Tensor) -> Tensor:
    """H from multiples of [H | 1]."""
    return (rows[:, :-1] / rows[:, -1:]).nan_to_num(0, 0, 0)


def _skew(rows: Tensor) -> Tensor:
    return (rows - rows.mean(0)).pow(3).mean(0)


def _intersected(spans: Spans, indices: Tensor, generator: torch.Generator) -> Tensor | None:
    """(samples, width): the inputs that lie in the spaces of all their rounds.

    It takes a wide layer whose inputs do not depend on the batch. Centred ones come back up to
    one factor and one offset.
    """
    count = int(indices.max()) + 1
    sized = spans.sized.flatten(0, 1)
    with seeded(0):
        _, values, axes = torch.svd_lowrank(sized, min(count, *sized.shape))
    spread = (values.square() + INTERSECTION_RIDGE * values[0] ** 2).sqrt().clamp(min=1e-30)
    live = spans.sized.norm(dim=2, keepdim=True) > 0
    bases = torch.linalg.qr((spans.sized @ (axes / spread)).mT).Q.mT
    bases = bases * live[:, : bases.shape[1]]

    def summed(batches: Tensor) -> Tensor:
        check_time()
        sums = batches.new_zeros(count, len(spread))
        return sums.index_add_(0, indices.flatten(), batches.flatten(0, 1))

    def outside(flat: np.ndarray) -> np.ndarray:
        rows = torch.from_numpy(flat).to(bases).view(count, -1)
        batches = rows[indices] - rows[indices].mean(1, keepdim=True)
        # The last term takes the offset, which every space allows, out of the null space.
        sums = summed(batches - batches @ bases.mT @ bases) + indices.numel() / count * rows.mean(0)
        return sums.flatten().cpu().numpy()

    found = torch.randn(count, len(spread), generator=generator).to(bases)
    if not spans.layer.centred:
        for _ in range(POWER_STEPS):
            found = torch.nn.functional.normalize(summed(found[indices] @ bases.mT @ bases), dim=1)
        return _without_ones((found * spread) @ axes.T)
    # Shifted by 1, since the tolerance is relative to an eigenvalue that would be 0.
    shifted = LinearOperator(
        (found.numel(), found.numel()), lambda flat: outside(flat) + flat, dtype=np.float32
    )
    try:
        start = found.flatten().cpu().numpy()
        vector = eigsh(shifted, 1, which="SA", v0=start, maxiter=LANCZOS_RESTARTS, tol=1e-5)[1]
    except ArpackNoConvergence:
        return None
    return (torch.from_numpy(vector).to(found).view_as(found) * spread) @ axes.T


def _unmixed(
    layer: Layer, replay: Replay, seen: Rounds, typical: Tensor, generator: torch.Generator
) -> Tensor | None:
    """Each batch's inputs in no order, from its gradient alone. They must come from a ReLU."""
    epoch = replay.setting.epoch_rounds
    gradients = layer.joined(replay.named(seen.gradients[:epoch])).double()
    now = replay.flat(replay.trained).expand(len(gradients), -1)
    weights = layer.joined(replay.named(now if seen.weights is None else seen.weights)).double()
    inputs = typical.mean(0).repeat(int(seen.indices.max()) + 1, 1)
    bases = layer.bases(gradients, replay.setting.batch_size)
    for held, gradient, weight, padded in zip(
        seen.indices, gradients, weights, bases, strict=False
    ):
        check_time()
        basis = padded[padded.norm(dim=1) > 0]
        anchor = Anchor(basis, gradient @ basis.T, weight @ basis.T)
        none = basis[:0, : len(basis)]
        if not len(basis) or (found := unmix(anchor, none, none, generator)) is None:
            return None
        rows = (found[0] @ basis)[:, :-1].float()
        # A row that is only a guess may be anything.
        rows = rows[rows.abs().amax(1) < 100 * typical.max()].clamp(min=0)
        inputs[held[: len(rows)]] = rows
    return inputs
