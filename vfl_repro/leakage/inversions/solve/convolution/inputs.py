"""One image's gradient of a convolution, solved for the maps that entered it.

Each active feature adds its slope times one patch of those maps to its channel's gradient. Only
the pooling's choice of patch is unknown, so two linear problems alternate: the choices given the
maps, and the maps given the choices.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

MOST_POSITIONS = 1024
STEPS = 12
EXACT, USABLE = 1e-5, 0.1  # shares of the gradient's norm that are left unexplained
MOST_RIDGE = 1e-3


@dataclass(frozen=True)
class LastConvolution:
    """An encoder as `before`, then `layer`, then a ReLU and a max-pooling of size `pool`."""

    before: nn.Sequential
    layer: nn.Conv2d
    pool: int


def last_convolution(encoder: nn.Module) -> LastConvolution | None:
    """None unless the encoder ends in that way, after at least one other layer."""
    layers = list(encoder) if isinstance(encoder, nn.Sequential) else []
    places = [place for place, one in enumerate(layers) if isinstance(one, nn.Conv2d)]
    if not places or not places[-1]:
        return None
    layer, after = layers[places[-1]], layers[places[-1] + 1 :]
    pools = [one for one in after if isinstance(one, nn.MaxPool2d)]
    size = pools[0].kernel_size if pools else 1
    plain = (
        all(isinstance(one, nn.MaxPool2d | nn.ReLU | nn.Flatten) for one in after)
        and any(isinstance(one, nn.ReLU) for one in after)
        and len(pools) <= 1
        and all(
            (p.stride, p.padding, p.dilation, p.ceil_mode) == (size, 0, 1, False) for p in pools
        )
    )
    assert isinstance(layer, nn.Conv2d)
    if not (plain and isinstance(size, int) and layer.groups == 1):
        return None
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return None
    return LastConvolution(nn.Sequential(*layers[: places[-1]]), layer, size)


class Inputs(NamedTuple):
    """`maps` is (channels, positions), and `known` (positions,)."""

    maps: Tensor
    known: Tensor


class InputSolver:
    def __init__(self, cut: LastConvolution, height: int, width: int) -> None:
        layer, device, self.positions = cut.layer, cut.layer.weight.device, height * width
        numbers = torch.arange(1.0, self.positions + 1, device=device).view(1, height, width)
        window = layer.kernel_size, layer.dilation, layer.padding, layer.stride
        # (taps, outputs): the position that each tap reads, or the one after the last for padding.
        self.reads = (nn.functional.unfold(numbers, *window).long() - 1) % (self.positions + 1)  # type: ignore[arg-type]
        rows, columns = layer(numbers.new_zeros(1, layer.in_channels, height, width)).shape[2:]
        outputs = torch.arange(float(rows * columns), device=device).view(1, rows, columns)
        # (features, candidates): the outputs among which the pooling chooses.
        self.cells = nn.functional.unfold(outputs, cut.pool, stride=cut.pool).long().T

    def solve(self, gradient: Tensor, slopes: Tensor, guess: Tensor) -> Inputs:
        """Nothing is known if no choices explain `gradient`, (outputs, inputs, taps).

        `slopes` is (outputs, features), and `guess` the maps that any image gives.
        """
        live = slopes.any(1)
        best, least = Inputs(guess, guess.new_zeros(self.positions, dtype=torch.bool)), USABLE
        if not live.any():
            return best
        sizes = slopes[live].norm(dim=1)
        gradient, slopes = gradient[live].mT / sizes[:, None, None], slopes[live] / sizes[:, None]
        wanted = gradient.flatten(0, 1).double()
        maps, left, chosen = guess, 1.0, None
        for _ in range(STEPS):
            last, chosen = chosen, self._choose(gradient, slopes, maps, min(MOST_RIDGE, left**2))
            if left < EXACT or (last is not None and chosen.equal(last)):
                break
            design = self._design(chosen, slopes).double()
            normal = design.T @ design
            ridge = 1e-9 * normal.diagonal().mean()
            inverse = torch.linalg.inv_ex(normal + ridge * torch.eye(len(normal)).to(normal))[0]
            solved = inverse @ (design.T @ wanted + ridge * guess.T)
            maps, left = solved.T.float(), float((design @ solved - wanted).norm() / wanted.norm())
            if left < least:
                best, least = Inputs(maps, ridge * inverse.diagonal() < 1e-4), left
        return best

    def _choose(self, gradient: Tensor, slopes: Tensor, maps: Tensor, ridge: float) -> Tensor:
        """For each feature, the candidate whose patch takes the most weight in a regression."""
        patches = nn.functional.pad(maps.T, (0, 0, 0, 1))[self.reads.T[self.cells.flatten()]]
        patches, candidates = patches.flatten(1), self.cells.shape[1]
        even = (slopes / candidates).repeat_interleave(candidates, dim=1)
        gram, used = patches @ patches.T, (even != 0).to(even)
        normal = used[:, None] * gram * used[..., None]
        normal.diagonal(dim1=1, dim2=2).add_(max(ridge, 1e-6) * gram.diagonal().mean() + 1e-30)
        wanted = (gradient.flatten(1) @ patches.T - even @ gram) * used
        weights = even + torch.linalg.solve_ex(normal, wanted).result
        best = (weights * even.sign()).unflatten(1, (-1, candidates)).argmax(2)
        return self.cells[torch.arange(len(self.cells), device=best.device), best]

    def _design(self, chosen: Tensor, slopes: Tensor) -> Tensor:
        """(outputs × taps, positions), which takes the maps to the gradient."""
        read = self.reads[:, chosen].transpose(0, 1)
        design = slopes.new_zeros(*read.shape[:2], self.positions + 1)
        return design.scatter_add_(2, read, slopes[:, None].expand_as(read))[..., :-1].flatten(0, 1)
