"""One round's gradients to the features of each image in its batch, with later rounds' help.

Which workers' parts make up one image, from a single round.

All the rows of V that belong to an image come from one gradient at the logits, and no two images
have the same. That shows whatever the indices, and however fast the model moves.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vfl_repro.federation.modules import Federation
from vfl_repro.leakage.inversion import State
from vfl_repro.leakage.layouts import Shape
from vfl_repro.leakage.network import FirstLinear
from vfl_repro.leakage.regression import attendance, gaps, intersect
from vfl_repro.leakage.solve.unmixing import Anchor, unmix

MOST_VALUES = 2**26  # of the pairs' normal equations
SAME = 1e-6  # share of two rows' squared norm that one gradient at the logits may leave
MARGIN = 20  # by which any other pairing must fit worse


class LaterLayers:
    """The model from its first linear layers on, with the `parameters` that it once had."""

    def __init__(
        self, model: Federation, layers: Sequence[FirstLinear], parameters: State, shape: Shape
    ) -> None:
        self.model = model
        self.layers = layers
        self.parameters = parameters
        self.shape = shape

    @torch.enable_grad()
    def jacobians(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Of the logits by each first layer's `outputs`: (images, units, classes)."""
        given = [one.float().requires_grad_() for one in outputs]
        blank = [one.new_zeros(len(one), *self.shape) for one in given]
        with ExitStack() as hooks:
            for first, one in zip(self.layers, given, strict=True):
                hooks.enter_context(first.layer.register_forward_hook(lambda *_, x=one: x.clone()))
            logits = torch.func.functional_call(self.model, self.parameters, (blank,))
        slopes = [
            torch.autograd.grad(column.sum(), given, retain_graph=True, materialize_grads=True)
            for column in logits.T
        ]
        return [torch.stack(each, dim=2).double() for each in zip(*slopes, strict=True)]


def orders(
    anchors: Sequence[Anchor], rows: Sequence[Tensor], exact: Sequence[Tensor], later: LaterLayers
) -> list[Tensor] | None:
    """For each part, the order of its `rows` that lines them up with the first part's.

    None if the fits do not prove it, as under a top that is not linear.
    """
    if not all(one.isfinite().all() for one in rows):
        return None
    outputs = [own @ anchor.outputs.T for own, anchor in zip(rows, anchors, strict=True)]
    jacobians = later.jacobians(outputs)
    count, _, classes = jacobians[0].shape
    if (count * classes) ** 2 > MOST_VALUES:
        return None
    fits = [_fit(*each) for each in zip(anchors, rows, exact, jacobians, strict=True)]
    joined = fits[0]
    found = [torch.arange(count, device=rows[0].device)]
    for fit, sure in zip(fits[1:], exact[1:], strict=True):
        normal, sums, power = (a[:, None] + b for a, b in zip(joined, fit, strict=True))
        size = normal.diagonal(dim1=2, dim2=3).mean(2)[..., None, None]
        normal = normal + (1e-15 * size + 1e-300) * torch.eye(classes).to(normal)
        explained = (sums * torch.linalg.solve_ex(normal, sums[..., None]).result[..., 0]).sum(2)
        left = (1 - explained / power.clamp(min=1e-300)).nan_to_num(1).clamp(1e-14, 1)
        # A row that is not exact fits anything, and takes what the others leave.
        both = (joined[2] > 0)[:, None] & sure
        cost = torch.where(both, left, 10 * SAME).log().cpu().numpy()
        order = torch.from_numpy(linear_sum_assignment(cost)[1]).to(found[0].device)
        left = torch.where(both, left, 1)
        matched = left[found[0], order]
        proved = (matched < SAME) & ((left < MARGIN * matched[:, None]).sum(1) == 1)
        if 2 * proved.sum() < count:
            return None
        joined = [a + b[order] for a, b in zip(joined, fit, strict=True)]
        found.append(order)
    return found


def _fit(anchor: Anchor, rows: Tensor, exact: Tensor, jacobian: Tensor) -> list[Tensor]:
    """Per exact row, the normal equations of its gradient at the logits, and its squared norm."""
    v = anchor.loadings @ rows.pinverse()
    # The other rows leave each v open by a multiple of theirs.
    unsure = torch.linalg.qr(v[:, ~exact]).Q
    v = (v - unsure @ (unsure.T @ v)).T * exact[:, None]
    jacobian = (jacobian - unsure @ (unsure.T @ jacobian)) * exact[:, None, None]
    return [jacobian.mT @ jacobian, (v[:, None] @ jacobian)[:, 0], v.square().sum(1)]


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


def separate(
    anchors: Sequence[Anchor],
    later: Sequence[Sequence[Tensor]],
    held: Tensor | None,
    batch_size: int,
    clean: bool,
    still: bool,
    generator: torch.Generator,
    later_layers: LaterLayers | None,
) -> Separated:
    """`anchors[m]` is part m's gradient in this round, and `later[m]` other rounds' row spaces.

    `held` is (K, other rounds), or None if the indices are hidden. Then the images come in any
    order, but with their parts matched. Unless the gradients are `clean`, no zero can be trusted.
    Unless the model stood `still`, an intersection is only a guess, however sharp it looks.
    """
    coordinates = []
    exact = []
    ordered = held is not None
    reference = None if held is None else held.double()
    for anchor, others in zip(anchors, later, strict=True):
        basis = anchor.basis
        rows = basis[:, -1].repeat(batch_size, 1) / basis[:, -1].square().sum()
        sure = torch.zeros(batch_size, dtype=torch.bool, device=basis.device)
        if basis[:, :-1].any():
            gap = gaps(basis, others)
            guesses = rows[:0]
            if held is not None and len(others):
                rows, sure = intersect(basis, gap, held)
                sure &= still
                guesses = rows[~sure]
            unmixed = None
            if clean and not sure.all():
                unmixed = unmix(anchor, guesses, rows[sure], generator)
            if unmixed is not None:
                found, verified = unmixed
                ordered = False
                signature = attendance(found, gap)
                if reference is None:
                    reference = signature.new_zeros(batch_size, len(others))
                    reference[: len(found)] = signature
                slots, picks = _best_pairs(reference @ signature.T)
                slots, picks = slots[~sure[slots]], picks[~sure[slots]]
                rows[slots] = found[picks]
                sure[slots] = verified[picks]
        coordinates.append(rows)
        exact.append(sure)
    lined_up = None
    if later_layers and len(anchors) > 1 and not ordered:
        lined_up = orders(anchors, coordinates, exact, later_layers)
    if lined_up:
        coordinates = [rows[order] for rows, order in zip(coordinates, lined_up, strict=True)]
        exact = [sure[order] for sure, order in zip(exact, lined_up, strict=True)]
    bases = (anchor.basis[:, :-1] for anchor in anchors)
    features = torch.stack([rows @ basis for rows, basis in zip(coordinates, bases, strict=True)])
    joined = ordered or bool(lined_up) or len(anchors) == 1
    return Separated(features.float().nan_to_num(0, 0, 0), torch.stack(exact), ordered, joined)


def _best_pairs(affinity: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = linear_sum_assignment(affinity.cpu().numpy(), maximize=True)
    return torch.tensor(rows, device=affinity.device), torch.tensor(columns, device=affinity.device)
