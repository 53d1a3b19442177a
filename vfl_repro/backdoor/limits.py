"""What a party may use in place of its honest values: those within range, or valid features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vfl_repro.data.types import VerticalData
from vfl_repro.evasion.edits import read_columns


class Limits:
    """Each value stays within its range on the training rows, from `low` to `high`."""

    def __init__(self, low: Tensor, high: Tensor) -> None:
        self.low = low
        self.high = high

    def nearest(self, wanted: Tensor, honest: Tensor) -> Tensor:
        """The allowed (rows, width) values nearest to `wanted`. An honest value is allowed."""
        return wanted.clamp(self.low.minimum(honest), self.high.maximum(honest))


class ValidFeatures(Limits):
    """Also keeps a whole number whole and a category a category, as `reach=features` does.

    Gradients pass through the rounding as if it were not there.
    """

    def __init__(self, data: VerticalData, party: int, device: torch.device) -> None:
        def tensor(array: object) -> Tensor:
            return torch.as_tensor(array, device=device)

        read = read_columns(data.train.features[party], False, data.clients[party].codings)
        super().__init__(tensor(read.low).float(), tensor(read.high).float())
        self.discrete = tensor(read.numbers[read.discrete])
        self.levels = tensor(read.levels).float()
        self.categories = [
            (tensor(category.columns), tensor(category.patterns).float())
            for category in read.categories
        ]
        self.columns: list[Sequence[int]] = [[place] for place in read.numbers.tolist()]
        self.columns += [category.columns.tolist() for category in read.categories]

    def nearest(self, wanted: Tensor, honest: Tensor) -> Tensor:
        within = super().nearest(wanted, honest)
        plain = within.detach()
        valid = plain.clone()
        if len(self.discrete):
            valid[:, self.discrete] = self._nearest_levels(plain[:, self.discrete])
        valid = torch.where(plain == honest, honest, valid)
        for places, patterns in self.categories:
            distances = (plain[:, None, places] - patterns).square().sum(2)
            untouched = (plain[:, places] == honest[:, places]).all(1, keepdim=True)
            nearest = patterns[distances.argmin(1)]
            valid[:, places] = torch.where(untouched, honest[:, places], nearest)
        return valid + (within - plain)

    def _nearest_levels(self, values: Tensor) -> Tensor:
        wanted = values.T.contiguous()
        places = torch.searchsorted(self.levels, wanted).clamp(max=self.levels.shape[1] - 1)
        above = self.levels.gather(1, places)
        below = self.levels.gather(1, (places - 1).clamp(min=0))
        return torch.where((above - wanted).abs() < (wanted - below).abs(), above, below).T
