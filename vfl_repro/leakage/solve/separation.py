"""From one round's gradients to the features of each image in its batch.

A round's rows span its batch's features, so an image's features are the one vector that lies in
the row space of every round that held it. V drops out, and with it the labels, the workers'
offsets and all later layers. Where that intersection fails, the round is unmixed by itself.

Unmixed parts come in no order, and must be joined into images. All the rows of V that belong to an
image come from one gradient at the logits, and no two images have the same. That shows whatever
the indices, and however fast the model moves.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.layouts import Shape
from vfl_repro.leakage.network import FirstLinear
from vfl_repro.leakage.solve.unmixing import Anchor, unmix

# Squared sine of the angle that rounding alone puts between two rounds' copies of a vector.
SAME_VECTOR = 2e-8
SEPARATED = 1e-4  # the same, for any other vector, if an intersection is to count as unique
MOST_VALUES = 2**26  # of the normal equations for all pairs of parts
SAME_IMAGE = 1e-6  # share of two rows' squared norm that one gradient at the logits may leave
MARGIN = 20  # by which any other pairing must fit worse


@dataclass(frozen=True)
class Separated:
    """`features` is (parts, K, features), and `exact` (parts, K) marks those that are verified.

    If `ordered`, row n was worked out for the batch's n-th index and not matched to it later.
    Unless `joined`, which parts belong together is a guess.
    """

    features: Tensor
    exact: Tensor
    ordered: bool
    joined: bool


@dataclass(frozen=True)
class LaterLayers:
    """The model from its first linear layers on, with the `parameters` that it once had."""

    model: Federation
    layers: Sequence[FirstLinear]
    parameters: State
    part_shape: Shape

    @torch.enable_grad()
    def jacobians(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Of the logits by each first layer's `outputs`: (images, units, classes)."""
        given = [output.float().requires_grad_() for output in outputs]
        blank = [output.new_zeros(len(output), *self.part_shape) for output in given]
        with ExitStack() as hooks:
            for first, output in zip(self.layers, given, strict=True):
                hooks.enter_context(first.layer.register_forward_hook(partial(_put_out, output)))
            logits = torch.func.functional_call(self.model, self.parameters, (blank,))
        by_class = [
            torch.autograd.grad(column.sum(), given, retain_graph=True, materialize_grads=True)
            for column in logits.T
        ]
        return [torch.stack(slopes, dim=2).double() for slopes in zip(*by_class, strict=True)]


def _put_out(replacement: Tensor, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return replacement.clone()  # the next layer may work in place


def separate(
    anchors: Sequence[Anchor],
    later: Sequence[Sequence[Tensor]],
    *,
    held: Tensor | None,
    batch_size: int,
    clean: bool,
    still: bool,
    generator: torch.Generator,
    later_layers: LaterLayers | None,
) -> Separated:
    """The features of one batch.

    Args:
        anchors: Each part's gradient in this round.
        later: For each part, the row spaces of other rounds.
        held: (K, other rounds): which of them held each image. None if the indices are hidden,
            and then the images come in any order.
        batch_size: K.
        clean: Whether the gradients are free of noise. If not, no zero can be trusted.
        still: Whether the model stood still. If not, an intersection is only a guess, however
            sharp it looks.
        generator: For the unmixing.
        later_layers: For joining unmixed parts into images.
    """
    coordinates = []
    exact = []
    ordered = held is not None
    # The later rounds that each slot's image attends. Without indices, the first part sets it.
    expected = None if held is None else held.double()
    for anchor, others in zip(anchors, later, strict=True):
        basis = anchor.basis
        rows = basis[:, -1].repeat(batch_size, 1) / basis[:, -1].square().sum()
        sure = torch.zeros(batch_size, dtype=torch.bool, device=basis.device)
        if basis[:, :-1].any():
            gaps = _gaps(basis, others)
            guesses = rows[:0]
            if held is not None and len(others):
                rows, sure = _intersect(basis, gaps, held)
                sure &= still
                guesses = rows[~sure]
            unmixed = None
            if clean and not sure.all():
                unmixed = unmix(anchor, guesses, rows[sure], generator)
            if unmixed is not None:
                found, verified = unmixed
                ordered = False
                attended = _attendance(found, gaps)
                if expected is None:
                    expected = attended.new_zeros(batch_size, len(others))
                    expected[: len(found)] = attended
                slots, picks = _best_pairs(expected @ attended.T, is_open=~sure)
                rows[slots] = found[picks]
                sure[slots] = verified[picks]
        coordinates.append(rows)
        exact.append(sure)

    joined = ordered or len(anchors) == 1
    if not joined and later_layers is not None:
        orders = _joining_orders(anchors, coordinates, exact, later_layers)
        if orders is not None:
            coordinates = [rows[order] for rows, order in zip(coordinates, orders, strict=True)]
            exact = [sure[order] for sure, order in zip(exact, orders, strict=True)]
            joined = True
    pairs = zip(coordinates, anchors, strict=True)
    features = torch.stack([rows @ anchor.basis[:, :-1] for rows, anchor in pairs])
    return Separated(features.float().nan_to_num(0, 0, 0), torch.stack(exact), ordered, joined)


def _gaps(basis: Tensor, others: Sequence[Tensor]) -> Tensor:
    """(rounds, rank, rank): aᵀ·gap·a is the squared distance of a·basis from that round's span."""
    identity = torch.eye(len(basis)).to(basis)
    gaps = basis.new_empty(len(others), *identity.shape)
    for number, other in enumerate(others):
        cosines = basis @ other.to(basis).T
        gaps[number] = identity - cosines @ cosines.T
    return gaps


def _intersect(basis: Tensor, gaps: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's coordinates in `basis`, and whether they are exact.

    A round counts for less the further the model has drifted, which shows in the vectors that it
    should share.
    """
    rank = len(basis)
    ones = basis[:, -1]
    shared = held.sum(0).clamp(1, rank)
    smallest_sums = torch.linalg.eigvalsh(gaps).abs().cumsum(1)
    drift = smallest_sums.gather(1, shared[:, None] - 1)[:, 0] / shared
    weighted = torch.einsum("nt,tij->nij", held / (drift + SAME_VECTOR), gaps)
    ridge = 2 * torch.eye(rank).to(basis)
    rows = torch.linalg.solve(weighted + ridge, ones.expand(len(held), -1)[..., None])[..., 0]
    rows = rows / (rows @ ones)[:, None]

    summed = torch.einsum("nt,tij->nij", held.to(gaps), gaps)
    distance = torch.einsum("ni,nij,nj->n", rows, summed, rows) / rows.square().sum(1)
    alone = (torch.linalg.eigvalsh(summed)[:, 1:] > SEPARATED).all(1)
    return rows, (distance < SAME_VECTOR * held.sum(1)) & alone


def _attendance(rows: Tensor, gaps: Tensor) -> Tensor:
    """(rows, rounds): high where a round's span comes unusually near to that row's vector."""
    unit = rows / rows.norm(dim=1, keepdim=True)
    nearness = -torch.einsum("ni,tij,nj->nt", unit, gaps, unit).clamp(min=SAME_VECTOR).log()
    nearness = nearness.nan_to_num()
    nearness = nearness - nearness.mean(0)
    return nearness - nearness.mean(1, keepdim=True)


def _best_pairs(affinity: Tensor, is_open: Tensor) -> tuple[Tensor, Tensor]:
    """The slots that are still open, and the row that the best assignment gives to each."""
    rows, columns = linear_sum_assignment(affinity.cpu().numpy(), maximize=True)
    slots = torch.tensor(rows, device=affinity.device)
    picks = torch.tensor(columns, device=affinity.device)
    return slots[is_open[slots]], picks[is_open[slots]]


class _LogitFit(NamedTuple):
    """For each row of V: the normal equations of its gradient at the logits, and its squared norm.

    Those of an image's parts add up.
    """

    normal: Tensor
    sums: Tensor
    power: Tensor


def _joining_orders(
    anchors: Sequence[Anchor], rows: Sequence[Tensor], exact: Sequence[Tensor], later: LaterLayers
) -> list[Tensor] | None:
    """For each part, the order of its `rows` that lines them up with the first part's.

    None if the fits do not prove it, as under a top that is not linear.
    """
    if not all(own.isfinite().all() for own in rows):
        return None
    outputs = [own @ anchor.outputs.T for own, anchor in zip(rows, anchors, strict=True)]
    jacobians = later.jacobians(outputs)
    count, _, classes = jacobians[0].shape
    if (count * classes) ** 2 > MOST_VALUES:
        return None
    fits = [
        _logit_fit(anchor, rows[part], exact[part], jacobians[part])
        for part, anchor in enumerate(anchors)
    ]
    joined = fits[0]
    slots = torch.arange(count, device=rows[0].device)
    orders = [slots]
    for fit, sure in zip(fits[1:], exact[1:], strict=True):
        left = _unexplained(joined, fit)
        # A row that is not exact fits anything, and takes what the others leave.
        both_exact = (joined.power > 0)[:, None] & sure
        cost = torch.where(both_exact, left, 10 * SAME_IMAGE).log()
        _, columns = linear_sum_assignment(cost.cpu().numpy())
        order = torch.from_numpy(columns).to(slots.device)
        left = torch.where(both_exact, left, 1)
        matched = left[slots, order]
        unrivalled = (left < MARGIN * matched[:, None]).sum(1) == 1
        proved = (matched < SAME_IMAGE) & unrivalled
        if 2 * proved.sum() < count:
            return None
        joined = _LogitFit(
            normal=joined.normal + fit.normal[order],
            sums=joined.sums + fit.sums[order],
            power=joined.power + fit.power[order],
        )
        orders.append(order)
    return orders


def _logit_fit(anchor: Anchor, rows: Tensor, exact: Tensor, jacobian: Tensor) -> _LogitFit:
    """Zero for the rows that are not exact."""
    v = anchor.loadings @ rows.pinverse()
    # Those rows leave each v open by a multiple of theirs.
    unsure = torch.linalg.qr(v[:, ~exact]).Q
    v = (v - unsure @ (unsure.T @ v)).T * exact[:, None]
    jacobian = (jacobian - unsure @ (unsure.T @ jacobian)) * exact[:, None, None]
    return _LogitFit(jacobian.mT @ jacobian, (v[:, None] @ jacobian)[:, 0], v.square().sum(1))


def _unexplained(first: _LogitFit, second: _LogitFit) -> Tensor:
    """For each pair of rows, the share of their squared norm that one gradient cannot explain."""
    normal = first.normal[:, None] + second.normal
    sums = first.sums[:, None] + second.sums
    power = first.power[:, None] + second.power
    size = normal.diagonal(dim1=2, dim2=3).mean(2)[..., None, None]
    normal = normal + (1e-15 * size + 1e-300) * torch.eye(normal.shape[-1]).to(normal)
    gradient = torch.linalg.solve_ex(normal, sums[..., None]).result[..., 0]
    explained = (sums * gradient).sum(2)
    return (1 - explained / power.clamp(min=1e-300)).nan_to_num(1).clamp(1e-14, 1)
