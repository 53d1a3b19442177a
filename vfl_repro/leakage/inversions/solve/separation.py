"""One round's gradients to the features of each image in its batch, with later rounds' help."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vfl_repro.leakage.inversions.row_spaces import attendance, gaps, intersect
from vfl_repro.leakage.inversions.solve.joining import LaterLayers, orders
from vfl_repro.leakage.inversions.solve.unmixing import Anchor, unmix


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
    coordinates, exact, ordered = [], [], held is not None
    reference = None if held is None else held.double()
    for anchor, others in zip(anchors, later, strict=True):
        basis = anchor.basis
        rows = basis[:, -1].repeat(batch_size, 1) / basis[:, -1].square().sum()
        sure = torch.zeros(batch_size, dtype=torch.bool, device=basis.device)
        if basis[:, :-1].any():
            gap, guesses = gaps(basis, others), rows[:0]
            if held is not None and len(others):
                rows, sure = intersect(basis, gap, held)
                sure &= still
                guesses = rows[~sure]
            unmixed = None
            if clean and not sure.all():
                unmixed = unmix(anchor, guesses, rows[sure], generator)
            if unmixed is not None:
                (found, verified), ordered = unmixed, False
                signature = attendance(found, gap)
                if reference is None:
                    reference = signature.new_zeros(batch_size, len(others))
                    reference[: len(found)] = signature
                slots, picks = _best_pairs(reference @ signature.T)
                slots, picks = slots[~sure[slots]], picks[~sure[slots]]
                rows[slots], sure[slots] = found[picks], verified[picks]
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
