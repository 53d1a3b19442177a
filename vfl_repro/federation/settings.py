"""The settings of a training, which are checked before torch loads."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from vfl_repro.support.settings import Count, Positive, Seed, Settings

Outputs = Literal["logits", "probabilities"]
Join = Literal["concat", "sum", "mean"]


@dataclass(eq=False, kw_only=True)
class TrainingSettings(Settings):
    group = "model"

    epochs: Count | None = None
    batch_size: Annotated[int, Field(ge=2)] = 128
    learning_rate: Positive = 1e-3
    seed: Seed = 0
    select_on: Literal["validation", "test", "last"] = "validation"


@dataclass(eq=False)
class OwnArchitectureSettings(TrainingSettings):
    network: Any
    outputs: Outputs = "logits"
    join: Join = "concat"
