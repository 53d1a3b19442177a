"""The two networks of the CAFE paper (Jin et al. 2021)."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from vfl_repro.errors import UserError, require_flag, require_int
from vfl_repro.models.fourier import FourierConv

KERNEL = 5
CHANNELS = (64, 128)
VERTICAL_WIDTHS = (256, 64)
HORIZONTAL_WIDTHS = (512, 256)


class Cafe:
    """Convolutions with ReLU and 2×2 max-pooling, then linear layers.

    Several workers each end in one unit per class, and the server's linear layer joins them.
    One shared model has `horizontal_widths`, and the server's layer is its last.
    `final_relu` ends each of several workers in a ReLU, as the authors' code does.
    """

    def __init__(
        self,
        channels: Sequence[int] = CHANNELS,
        vertical_widths: Sequence[int] = VERTICAL_WIDTHS,
        horizontal_widths: Sequence[int] = HORIZONTAL_WIDTHS,
        final_relu: bool = False,
    ) -> None:
        self.final_relu = require_flag("model.final_relu", final_relu)
        self.channels = _sizes("model.channels", channels)
        self.vertical_widths = _sizes("model.vertical_widths", vertical_widths)
        self.horizontal_widths = _sizes("model.horizontal_widths", horizontal_widths)
        sizes = self.channels, self.vertical_widths, self.horizontal_widths
        changed = sizes != (CHANNELS, VERTICAL_WIDTHS, HORIZONTAL_WIDTHS)
        self.notes = ("The model's layer sizes are not the CAFE paper's.",) if changed else ()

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


def _sizes(name: str, values: Sequence[int]) -> tuple[int, ...]:
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise UserError(f"{name}={values} is not valid. Use a list of sizes, such as [64,128].")
    return tuple(require_int(name, value, 1, 65_536) for value in values)
