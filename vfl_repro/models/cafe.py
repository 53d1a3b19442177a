"""The two networks of the CAFE paper (Jin et al. 2021)."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from vfl_repro.errors import UserError
from vfl_repro.models.fourier import FourierConv
from vfl_repro.models.settings import CafeSettings

KERNEL = 5


class Cafe(CafeSettings):
    """Convolutions with ReLU and 2×2 max-pooling, then linear layers.

    Args:
        channels: Of the convolutions.
        vertical_widths: Of the linear layers of each of several workers, before one unit per
            class. The server's linear layer joins those.
        horizontal_widths: Of the linear layers of one shared model. The server's is its last.
        final_relu: Whether each of several workers ends in a ReLU, as in the authors' code.
    """

    @property
    def notes(self) -> tuple[str, ...]:
        paper = CafeSettings(final_relu=self.final_relu)
        if all(getattr(self, name) == value for name, value in vars(paper).items()):
            return ()
        return ("The model's layer sizes are not the CAFE paper's.",)

    def networks(
        self, shape: tuple[int, int, int], parts: int, classes: int
    ) -> tuple[list[nn.Sequential], nn.Module]:
        """`parts` bottoms for inputs of `shape` (channels, height, width), and the top."""
        if parts == 1:
            widths = self.horizontal_widths
            return [self._bottom(shape, widths)], nn.Linear(widths[-1], classes)
        widths = self.vertical_widths
        bottoms = [
            self._bottom(shape, widths).append(nn.Linear(widths[-1], classes)) for _ in range(parts)
        ]
        if self.final_relu:
            bottoms = [bottom.append(nn.ReLU()) for bottom in bottoms]
        return bottoms, nn.Linear(parts * classes, classes)

    def _bottom(self, shape: tuple[int, int, int], widths: Sequence[int]) -> nn.Sequential:
        colours, height, width = shape
        shrink = 2 ** len(self.channels)
        if min(height, width) < shrink:
            raise UserError(
                f"A worker holds {height}×{width} pixels, and model=cafe needs {shrink}×{shrink} "
                "or more. Use larger images or fewer federation.workers."
            )
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise((colours, *self.channels)):
            # Pooling before the ReLU is the same function on a quarter of the values.
            layers += [FourierConv(inputs, outputs, KERNEL), nn.MaxPool2d(2), nn.ReLU()]
        layers.append(nn.Flatten())
        features = self.channels[-1] * (height // shrink) * (width // shrink)
        for inputs, outputs in pairwise((features, *widths)):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        return nn.Sequential(*layers)
