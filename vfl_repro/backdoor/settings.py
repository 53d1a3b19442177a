"""The settings of a backdoor, its attack and its filters, checked without importing torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from vfl_repro.backdoor.votes_settings import SeparateVoteSettings as SeparateVoteSettings
from vfl_repro.backdoor.votes_settings import UnanimitySettings as UnanimitySettings
from vfl_repro.support.settings import Count, NonNegative, Positive, Seed, Settings

Place = Literal["embedding", "features"]
STEPS = 50  # of a search for a trigger


@dataclass(frozen=True)
class Threat:
    """Who cheats, to what end, and within which limits.

    Args:
        party: The client, numbered from 0.
        target: The class that it wants, numbered from 0.
        rate: The share of the training rows that it may alter.
        trigger: What it alters: its "embedding", or its "features".
        known_rows: How many training rows of the target class it knows. None is all of them.
        seed: Draws those rows, and all that the attacks draw.
    """

    party: int
    target: int
    rate: float = 0.01
    trigger: Place = "embedding"
    known_rows: int | None = 1
    seed: int = 0

    def budget(self, rows: int) -> int:
        return int(round(self.rate * rows, 6))


@dataclass(eq=False)
class SwapSettings(Settings):
    group = "backdoor_attack"

    listen: Count = 2
    central: Annotated[float, Field(gt=0, le=1)] = 0.8
    size: Positive = 1.0
    columns: Count | None = None


@dataclass(eq=False)
class OutlierFilterSettings(Settings):
    group = "defense"

    quantile: Annotated[float, Field(ge=0.5, le=1)] = 0.98


@dataclass(eq=False)
class VflipSettings(Settings):
    group = "defense"

    deviations: NonNegative = 2.0
    steps: Count = 600
    seed: Seed = 0
