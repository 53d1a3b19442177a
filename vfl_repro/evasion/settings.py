"""The settings of an evasion run, its attacks and its defences, checked without importing torch.

Each attack or defence explains its own settings, in the docstring of its class.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.evasion.threat import NAMES_SHOWN, Reach, Threat
from vfl_repro.support.settings import (
    Count,
    NonNegative,
    Positive,
    Proportion,
    Seed,
    Settings,
    whole_number,
)

MAX_ROUNDS = 1_000_000
MAX_RESAMPLED = 1_000_000  # in a round; without replacement the pool is the limit

CrossCheck = Literal["white_box", "nes", "square", "sign_hunter", "corner", "label_search"]
Samples = Annotated[int, Field(ge=1, le=2**31)]
TwoOrMore = Annotated[int, Field(ge=2)]
Width = Annotated[int, Field(ge=1, le=4096)]
Length = Annotated[float, Field(gt=0, le=1000)]


@dataclass(frozen=True)
class RoundSettings(Settings):
    """How a run is carried out, apart from what is attacked and by what.

    The fields are the config keys of the same names; see docs/configuration.md.
    """

    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)] = 750
    batch_size: Samples = 32
    seed: Seed = 0
    attack_seed: Seed = 0
    pool: Samples | None = None
    resample: bool = False
    pool_seed: Seed = 0
    measure_arms: bool | None = None
    store: bool = True
    fast: bool = True
    chunk: Samples | None = None
    asr_over: Literal["attacked", "batch"] = "attacked"
    certify: bool = False
    cross_check: Sequence[CrossCheck] = ()
    bracket: Annotated[int, Field(ge=0, le=2**31)] = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "cross_check", tuple(dict.fromkeys(self.cross_check)))
        if self.resample:
            whole_number("batch_size", self.batch_size, 1, MAX_RESAMPLED)


# Attacks


@dataclass(eq=False)
class NesSettings(Settings):
    group = "attack"

    population: TwoOrMore = 20
    sigma: Positive = 0.1
    step: Positive = 0.25
    momentum: Proportion = 0.0
    update: Literal["sign", "gradient"] = "sign"
    loss: Literal["margin", "cross_entropy"] = "margin"
    units: Literal["bound", "absolute"] = "bound"
    noise: Literal["shared", "own"] = "shared"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population % 2:
            raise UserError(
                f"attack.population={self.population} must be even: probes come in pairs."
            )


@dataclass(eq=False)
class SquareSettings(Settings):
    group = "attack"

    share: Annotated[float, Field(gt=0, le=1)] = 0.1


@dataclass(eq=False)
class SignHunterSettings(Settings):
    group = "attack"


@dataclass(eq=False)
class CornerSettings(Settings):
    group = "attack"

    blocks: Count = 48
    optimism: NonNegative = 2.0
    restart: TwoOrMore | None = None


@dataclass(eq=False)
class LabelSearchSettings(Settings):
    group = "attack"

    noise: NonNegative = 1.0
    trust: NonNegative = 1.0


@dataclass(eq=False)
class WhiteBoxSettings(Settings):
    group = "attack"

    steps: TwoOrMore = 30
    restarts: Count | None = None


# Defences of the server


@dataclass(eq=False)
class SmoothingSettings(Settings):
    group = "defense"

    sigma: NonNegative = 0.5
    votes: Annotated[int, Field(ge=1, le=100_000)] = 10


@dataclass(eq=False)
class InferenceDropoutSettings(Settings):
    group = "defense"

    rate: Annotated[float, Field(ge=0, lt=1)] = 0.3


@dataclass(eq=False)
class ReplyNoiseSettings(Settings):
    group = "defense"

    sigma: NonNegative = 0.3


@dataclass(eq=False)
class LabelOnlySettings(Settings):
    group = "defense"


@dataclass(eq=False)
class RepeatGuardSettings(Settings):
    group = "defense"

    radius: NonNegative = 0.1
    history: Annotated[int, Field(ge=1, le=1024)] = 32
    refuse: bool = True


@dataclass(eq=False)
class ManifoldProjectionSettings(Settings):
    group = "defense"

    width: Width = 32
    steps: Count = 1500
    seed: Seed = 0


# Defences in training


@dataclass(eq=False)
class ClippingSettings(Settings):
    group = "defense"


@dataclass(eq=False)
class DroppingSettings(Settings):
    group = "defense"

    parties: Sequence[Count | str]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.parties:
            raise UserError("defense.parties names no party to drop. Give one, as in [shop].")

    def kept(self, names: Sequence[str]) -> tuple[int, ...]:
        """The parties that stay, numbered from 0."""
        dropped = {_number_of(party, names) for party in self.parties}
        if len(dropped) == len(names):
            raise UserError("defense.parties drops every party. Keep at least one.")
        return tuple(party for party in range(len(names)) if party not in dropped)

    def threat_left(self, threat: Threat, names: Sequence[str]) -> Threat | None:
        """Among the parties that stay, numbered anew. None if all of them are trusted."""
        untrusted = threat.corruptible(names)
        kept = self.kept(names)
        trusted = [place for place, party in enumerate(kept, 1) if party not in untrusted]
        attackers = len(kept) - len(trusted)
        if not attackers:
            return None
        return replace(threat, trusted=trusted, corrupt=min(threat.corrupt, attackers))


def _number_of(party: int | str, names: Sequence[str]) -> int:
    if str(party) in names:  # a command line turns a name made of digits into a number
        return names.index(str(party))
    if isinstance(party, int) and party <= len(names):
        return party - 1
    shown = ", ".join(map(repr, names[:NAMES_SHOWN]))
    raise UserError(
        f"defense.parties names {party!r}, which is not a party. Use a number from 1 to "
        f"{len(names)}, or a name such as: {shown}.{did_you_mean(str(party), names)}"
    )


@dataclass(eq=False)
class AdversarialTrainingSettings(Settings):
    group = "defense"

    steps: Annotated[int, Field(ge=1, le=1000)] = 3
    reach: Reach | None = None
    beta: NonNegative | None = None
    corrupt: Count | None = None
    clean: Proportion = 0.5
    ramp: Proportion = 0.2
    length: Length = 1.0
    batch_size: TwoOrMore = 256
    learning_rate: Positive = 0.005


@dataclass(eq=False)
class CertifiedTrainingSettings(Settings):
    group = "defense"

    crown: Proportion = 1.0
    reach: Reach | None = None
    beta: NonNegative | None = None
    corrupt: Count | None = None
    clean: Proportion = 0.5
    ramp: Proportion = 0.4
    length: Length = 1.0
    batch_size: TwoOrMore = 256
    learning_rate: Positive = 0.005


@dataclass(eq=False)
class BoundedVoteSettings(Settings):
    group = "defense"

    width: Width = 128
    depth: Annotated[int, Field(ge=0, le=8)] = 1
    sharpness: Positive = 2.0
    clean: NonNegative = 1.5
    alone: NonNegative = 0.1
    corrupt: Count | None = None
    length: Length = 2.5
    batch_size: TwoOrMore = 256
    learning_rate: Positive = 0.01
    embedding: Width = 96


@dataclass(eq=False)
class RobustLeavesSettings(Settings):
    group = "defense"

    clean: Proportion = 0.8
    steps: Count = 150
    learning_rate: Positive = 0.01
    reach: Reach | None = None
    beta: NonNegative | None = None
    corrupt: Count | None = None
