"""The config keys of the two defences with a proof, checked without loading torch.

The class of the same name, less `Settings`, says what each key means.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from vfl_repro.evasion.settings import Length, TwoOrMore, Width
from vfl_repro.support.settings import Positive, Settings


@dataclass(eq=False)
class SeparateTrainingSettings(Settings):
    group = "defense"

    width: Width = 128
    length: Length = 1.0
    batch_size: TwoOrMore = 256
    learning_rate: Positive = 0.01


@dataclass(eq=False)
class SeparateVoteSettings(SeparateTrainingSettings):
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 0.5
    embedding: Width = 96


@dataclass(eq=False)
class UnanimitySettings(SeparateTrainingSettings):
    pass
