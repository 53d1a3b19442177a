"""The boxes that hold all that corrupted clients can send, worked out apart from the attacks'."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vfl_repro.evasion.certificates import bounds
from vfl_repro.evasion.certificates.layers import ROUNDING
from vfl_repro.evasion.certificates.provers import Box, checked_chain


class Region:
    """Each value of the (samples, width) `clean` ones has its own ends, whatever the arm."""

    def __init__(self, clean: Tensor, widths: Sequence[int], low: Tensor, high: Tensor) -> None:
        self.clean, self.low, self.high = clean, low.expand_as(clean), high.expand_as(clean)
        owners = torch.arange(len(widths)).repeat_interleave(torch.tensor(widths))
        self.owners = owners.to(clean.device)

    def ends(self, samples: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
        return self.low[samples].double(), self.high[samples].double()

    def box(self, samples: Tensor, clients: Sequence[int]) -> Box:
        """With these clients corrupted. It holds the box of any fewer."""
        moving = torch.isin(self.owners, self.owners.new_tensor(clients))
        clean, (low, high) = self.clean[samples].double(), self.ends(samples, moving)
        # What a client computes in float32 can land just outside.
        pad = 4 * ROUNDING * (low.abs() + high.abs() + clean.abs())
        low, high = (low - pad).minimum(clean), (high + pad).maximum(clean)
        return Box(clean, torch.where(moving, low, clean), torch.where(moving, high, clean))


class SharedRange(Region):
    """The paper's bound: `beta` times the range of the corrupted values.

    With `pooled`, that is the range of all the samples together with 0, which holds any batch's.
    """

    def __init__(self, clean: Tensor, widths: Sequence[int], beta: float, pooled: bool) -> None:
        low, high = clean.aminmax(dim=0)
        ends = (low.clamp(max=0), high.clamp(min=0)) if pooled else (clean, clean)
        super().__init__(clean, widths, *ends)
        self.beta = beta

    def ends(self, samples: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
        low, high = super().ends(samples, moving)
        radius = self.beta * (high[:, moving].amax(1) - low[:, moving].amin(1)).unsqueeze(1)
        return self.clean[samples] - radius, self.clean[samples] + radius


def embedding_ends(
    bottom: torch.nn.Module, features: Tensor, low: Tensor, high: Tensor, step: Tensor
) -> tuple[Tensor, Tensor]:
    """Of a bottom's output, when each feature moves by up to `step` within `low` and `high`."""
    chain, flat = checked_chain(bottom, features[:8], last=False), features.flatten(1).double()
    pad = 4 * ROUNDING * (low.abs() + high.abs() + flat.abs())
    lowest = (flat - step).maximum(low).minimum(flat) - pad
    return bounds.output_box(chain, lowest, (flat + step).minimum(high).maximum(flat) + pad)
