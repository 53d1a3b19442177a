"""The settings of each model in conf/model, which are checked before torch loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from vfl_repro.errors import UserError
from vfl_repro.federation.settings import Join, Outputs, TrainingSettings
from vfl_repro.federation.settings import OwnArchitectureSettings as OwnArchitectureSettings
from vfl_repro.support.settings import Name, NonNegative, Positive, Seed, Settings

PAPER_TASKS = ("credit", "real_sim", "fashion_mnist", "cifar10", "caltech7", "imdb")

Width = Annotated[int, Field(ge=1, le=4096)]
LayerSizes = Sequence[Annotated[int, Field(ge=1, le=65_536)]]


@dataclass(eq=False)
class SmallModelSettings(TrainingSettings):
    width: Width = 32
    weight_decay: NonNegative | None = None


@dataclass(eq=False)
class SummedModelSettings(TrainingSettings):
    width: Width = 32


@dataclass(eq=False)
class PaperModelSettings(TrainingSettings):
    task: str | None
    top: Literal["standard", "deep", "dropout"] = "standard"
    pools: Annotated[int, Field(ge=2, le=3)] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task not in PAPER_TASKS:
            raise UserError(
                f"model=paper exists for the datasets {', '.join(PAPER_TASKS)}. Use model=small."
            )
        if self.top != "standard" and self.task != "real_sim":
            raise UserError(f"model.top={self.top} exists only for real_sim. Use standard.")


@dataclass(eq=False)
class CafeSettings(Settings):
    group = "model"

    channels: LayerSizes = (64, 128)
    vertical_widths: LayerSizes = (256, 64)
    horizontal_widths: LayerSizes = (512, 256)
    final_relu: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("channels", "vertical_widths", "horizontal_widths"):
            if not getattr(self, name):
                raise UserError(f"model.{name} is empty. Use a list of sizes, such as [64,128].")


@dataclass(eq=False)
class TreeModelSettings(Settings):
    group = "model"

    weights: Name | Path | None = None
    trees: Annotated[int, Field(ge=1, le=10_000)] = 100
    depth: Annotated[int, Field(ge=1, le=16)] = 5
    learning_rate: Positive = 0.1
    seed: Seed = 0


@dataclass(eq=False)
class OwnModelSettings(Settings):
    group = "model"

    network: Any
    weights: Name | Path
    outputs: Outputs = "logits"
    join: Join = "concat"
