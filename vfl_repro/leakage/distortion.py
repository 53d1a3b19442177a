"""What the server can tell of a defended gradient from knowing the defence, but not its draws."""

import numpy as np
import torch
from torch import Tensor

ORDER_ERRORS = 4  # standard errors by which an entry must undercut the Gaussian of its rank


class Distortion:
    """Unbiased noise of one size on every entry. It stands for any defence that says no more."""

    censors = False  # whether each entry is either exact or tells next to nothing

    def weights(self, sent: Tensor) -> Tensor:
        """How far to trust a matrix's entries: (rows, 1), or 0 and 1 for each if it `censors`."""
        return sent.new_ones(len(sent), 1)


class Rounded(Distortion):
    """An entry lies within one step of what was sent, and the nearer to zero the less it varies."""

    def __init__(self, levels: int) -> None:
        self.levels = levels

    def weights(self, sent: Tensor) -> Tensor:
        sizes = sent.abs()
        step = (sizes.max() / self.levels).clamp(min=1e-15)
        moved = (sizes / step).clamp(max=1).mean(1, keepdim=True)
        return 1 / (step.square() * (moved / (1 + 5 * moved) + 0.01))


class Pruned(Distortion):
    """An entry is exact, or lies below the smallest that was sent."""

    censors = True

    def weights(self, sent: Tensor) -> Tensor:
        return (sent != 0).to(sent)


class Capped(Distortion):
    """An entry is exact, or was cut to the entry of its rank in a Gaussian vector."""

    censors = True

    def weights(self, sent: Tensor) -> Tensor:
        sizes = sent.abs()
        ranked = torch.from_numpy(np.sort(sizes.cpu().numpy(), axis=None))
        count = len(ranked)
        ranks = torch.linspace(0, count - 1, min(count, 512)).long()
        share = (ranks + 1) / (count + 1)
        gaussian = torch.special.ndtri((1 + share) / 2)
        density = (2 / torch.pi) ** 0.5 * (-gaussian.square() / 2).exp()
        error = (share * (1 - share) / count).sqrt() / density
        # No entry exceeds its cap, so this bounds the Gaussian's scale from below.
        scale = (ranked[ranks] / (gaussian + error)).max()
        doubtful = ranked[ranks] > scale * (gaussian - ORDER_ERRORS * error).clamp(min=0)
        first = int(doubtful.int().argmax())
        return (sizes <= (float(ranked[ranks[first - 1]]) if first else 0.0)).to(sent)
