"""The config keys of the inversions, gradient defences and layouts, checked without torch.

The class that each `NameSettings` belongs to says what the keys mean.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from vfl_repro.support.settings import Count, Natural, NonNegative, Positive, Proportion, Settings

Steps = Annotated[int, Field(ge=1, le=10**6)]
PixelStep = Annotated[float, Field(gt=0, le=1)]


@dataclass(eq=False)
class SolveSettings(Settings):
    group = "inversion"

    steps: Steps = 600


@dataclass(eq=False)
class CafeSettings(Settings):
    group = "inversion"

    beta: NonNegative = 0.01
    xi: NonNegative = 0.03
    gamma: NonNegative = 3.0
    distance: Literal["squared", "cosine"] = "squared"
    step_size: PixelStep = 0.06
    gate: Literal["image", "batch"] = "image"
    batch_xi: NonNegative = 0.128


@dataclass(eq=False)
class DlgSettings(Settings):
    group = "inversion"

    steps: Count = 1000
    restarts: Natural = 2


@dataclass(eq=False)
class InvertingGradientsSettings(Settings):
    group = "inversion"

    steps: Count = 1000
    tv: NonNegative = 0.01
    step_size: PixelStep = 0.03


@dataclass(eq=False)
class TabLeakSettings(Settings):
    group = "inversion"

    steps: Steps = 300
    restarts: Annotated[int, Field(ge=1, le=1000)] = 8
    step_size: Annotated[float, Field(gt=0, le=10)] = 0.2
    signed: bool = True


@dataclass(eq=False)
class HiddenIndicesSettings(Settings):
    group = "defense"


@dataclass(eq=False)
class ClippedNoiseSettings(Settings):
    group = "defense"

    clip: Positive = 3.0
    sigma: Annotated[float, Field(ge=0, le=1e6)] = 1e-3


@dataclass(eq=False)
class SampleClippingSettings(Settings):
    group = "defense"

    clip: Annotated[float, Field(gt=0, le=1e6)] = 1.0
    sigma: Annotated[float, Field(ge=0, le=1e4)] = 1.0
    delta: Annotated[float, Field(gt=0, le=0.5)] = 1e-5


@dataclass(eq=False)
class PruningSettings(Settings):
    group = "defense"

    share: Proportion = 0.9


@dataclass(eq=False)
class QuantizationSettings(Settings):
    group = "defense"

    bits: Annotated[int, Field(ge=2, le=24)] = 4


@dataclass(eq=False)
class FakeGradientsSettings(Settings):
    group = "defense"

    sigma: Annotated[float, Field(gt=0, le=1e6)] = 1.1
    tau: NonNegative = 1.0
    candidates: Annotated[int, Field(ge=1, le=10_000)] = 2
    max_draws: Annotated[int, Field(ge=1, le=1000)] = 2


@dataclass(eq=False)
class LayoutSettings(Settings):
    group = "federation"

    workers: Annotated[int, Field(ge=1, le=1024)] = 4


@dataclass(eq=False)
class VerticalSettings(LayoutSettings):
    pass


@dataclass(eq=False)
class HorizontalSettings(LayoutSettings):
    pass
