"""The smooth network of "Deep Leakage from Gradients" (Zhu, Liu and Han 2019)."""

from torch import nn

CHANNELS = 12


class LeNet:
    """Three 5×5 convolutions with sigmoids and a linear layer, all uniform in ±0.5."""

    notes = ("The model is the DLG paper's LeNet, not the CAFE paper's network.",)

    def networks(
        self, shape: tuple[int, int, int], parts: int, classes: int
    ) -> tuple[list[nn.Sequential], nn.Module]:
        bottoms = [self._bottom(shape, classes) for _ in range(parts)]
        return bottoms, nn.Identity() if parts == 1 else nn.Linear(parts * classes, classes)

    def _bottom(self, shape: tuple[int, int, int], classes: int) -> nn.Sequential:
        inputs, height, width = shape
        net = nn.Sequential()
        for stride in (2, 2, 1):
            net.extend([nn.Conv2d(inputs, CHANNELS, 5, stride, padding=2), nn.Sigmoid()])
            inputs = CHANNELS
            height = -(-height // stride)
            width = -(-width // stride)
        net.extend([nn.Flatten(), nn.Linear(CHANNELS * height * width, classes)])
        for parameter in net.parameters():
            nn.init.uniform_(parameter, -0.5, 0.5)
        return net
