"""The config keys of the inference attacks and defences, checked without loading torch.

The class of the same name, less `Settings`, says what each key means.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from vfl_repro.support.settings import Count, NonNegative, Settings

Secret = Literal["labels", "features"]
Scale = Literal["sample", "batch"]
Width = Annotated[int, Field(ge=1, le=4096)]
NoiseLevel = Annotated[float, Field(ge=0, le=1e4)]
PenaltyWeight = Annotated[float, Field(ge=0, le=1e6)]


@dataclass(eq=False)
class LabelAttackSettings(Settings):
    group = "label_attack.NAME"  # one class may run under several names


@dataclass(eq=False)
class GradientAttackSettings(LabelAttackSettings):
    epoch: Count | None = None
    scale: Scale = "sample"


@dataclass(eq=False)
class NormSettings(LabelAttackSettings):
    epoch: Count | None = None


@dataclass(eq=False)
class DirectionSettings(GradientAttackSettings):
    pass


@dataclass(eq=False)
class ClustersSettings(GradientAttackSettings):
    pass


@dataclass(eq=False)
class AxesSettings(GradientAttackSettings):
    pass


@dataclass(eq=False)
class PursuitSettings(LabelAttackSettings):
    epoch: Count | None = None


@dataclass(eq=False)
class MixtureSettings(LabelAttackSettings):
    epoch: Count | None = None


@dataclass(eq=False)
class SignSettings(GradientAttackSettings):
    pass


@dataclass(eq=False)
class EmbeddingsSettings(LabelAttackSettings):
    pass


@dataclass(eq=False)
class EmbeddingClustersSettings(LabelAttackSettings):
    pass


@dataclass(eq=False)
class SelfTrainingSettings(LabelAttackSettings):
    pass


@dataclass(eq=False)
class CompletionSettings(Settings):
    group = "label_attack.completion"

    labels: Count | None = None


@dataclass(eq=False)
class DecoderSettings(Settings):
    group = "feature_attack.decoder"

    steps: Annotated[int, Field(ge=0, le=10**6)] = 2000
    width: Annotated[int, Field(ge=1, le=8192)] = 256


@dataclass(eq=False)
class InversionSettings(Settings):
    group = "feature_attack.inversion"

    steps: Annotated[int, Field(ge=1, le=10**6)] = 600
    smoothness: NonNegative = 3.0


@dataclass(eq=False)
class UnSplitSettings(Settings):
    group = "feature_attack.unsplit"

    turns: Annotated[int, Field(ge=1, le=10**5)] = 20
    steps: Annotated[int, Field(ge=1, le=10**5)] = 15
    smoothness: NonNegative = 0.1


@dataclass(eq=False)
class DefenseSettings(Settings):
    group = "defense"


@dataclass(eq=False)
class IsotropicNoiseSettings(DefenseSettings):
    ratio: NoiseLevel = 2.0


@dataclass(eq=False)
class MaxNormSettings(DefenseSettings):
    pass


@dataclass(eq=False)
class MarvellSettings(DefenseSettings):
    strength: Annotated[float, Field(gt=0, le=1e6)] = 4.0


@dataclass(eq=False)
class LabelDPSettings(DefenseSettings):
    epsilon: Annotated[float, Field(gt=0, le=30)] = 1.0


@dataclass(eq=False)
class NoGradientsSettings(DefenseSettings):
    pass


@dataclass(eq=False)
class EmbeddingNoiseSettings(DefenseSettings):
    clip: Annotated[float, Field(gt=0, le=1e6)] = 3.0
    sigma: NoiseLevel = 0.3
    frozen: bool = False
    delta: Annotated[float, Field(gt=0, le=0.5)] = 1e-5


@dataclass(eq=False)
class NarrowEmbeddingSettings(DefenseSettings):
    width: Width = 2


@dataclass(eq=False)
class ClientVotesSettings(DefenseSettings):
    width: Width = 64


@dataclass(eq=False)
class EarlyStoppingSettings(DefenseSettings):
    pass


@dataclass(eq=False)
class WeightDecaySettings(DefenseSettings):
    weight: PenaltyWeight = 0.01


@dataclass(eq=False)
class DistanceCorrelationSettings(DefenseSettings):
    weight: PenaltyWeight = 0.3
    protects: Secret = "labels"


@dataclass(eq=False)
class BottleneckSettings(DefenseSettings):
    weight: PenaltyWeight = 0.01
    protects: Secret = "labels"
