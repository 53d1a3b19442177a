"""What is proved of tops with sums, skips, curved layers and wide layers, and how long it takes.

Seven clients share FashionMNIST. The first and the last move their embeddings by β = 0.05.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

from torch import Tensor, nn

from benchmarks.common import SMALL, Row, overrides, timed
from vfl_repro.data.types import VerticalData
from vfl_repro.evasion import Nes, Server, Threat
from vfl_repro.evasion.certificates import bounds, propagation
from vfl_repro.evasion.certifier import Certifier
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.evasion.victim import Victim, victim_of
from vfl_repro.evasion.worst_case import Standing
from vfl_repro.federation.modules import Federation, TopModel
from vfl_repro.federation.subject import Subject
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.inference import SummedModel
from vfl_repro.models.small import linear_bottom
from vfl_repro.studies.configs import compose
from vfl_repro.studies.job import Job

POOL = 200
EPOCHS = 2
THREAT = Threat(corrupt=2, beta=0.05, trusted=(2, 3, 4, 5, 6), queries=300)
ATTACKS = ("white_box", "scatter", "square")


def stack(
    bend: Callable[[int], list[nn.Module]], inputs: int, first: int = 128, second: int = 64
) -> nn.Module:
    layers = [nn.Linear(inputs, first), *bend(first), nn.Linear(first, second), *bend(second)]
    return nn.Sequential(*layers, nn.Linear(second, 10))


class Residual(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU())
        self.block = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
        self.last = nn.Linear(64, 10)

    def forward(self, joined: Tensor) -> Tensor:
        hidden = self.first(joined)
        return self.last((hidden + self.block(hidden)).relu())


TOPS: dict[str, Callable[[int], nn.Module]] = {
    "relu": partial(stack, lambda _: [nn.ReLU()]),
    "leaky_relu": partial(stack, lambda _: [nn.LeakyReLU()]),
    "residual": Residual,
    "tanh": partial(stack, lambda _: [nn.Tanh()]),
    "sigmoid": partial(stack, lambda _: [nn.Sigmoid()]),
    "silu": partial(stack, lambda _: [nn.SiLU()]),
    "elu": partial(stack, lambda _: [nn.ELU()]),
    "gelu": partial(stack, lambda _: [nn.GELU()]),
    "layer_norm": partial(stack, lambda width: [nn.LayerNorm(width), nn.ReLU()]),
    "wide_768": partial(stack, lambda _: [nn.ReLU()], first=768, second=768),
    "wide_1024": partial(stack, lambda _: [nn.ReLU()], first=1024, second=1024),
}


class WithTop(TrainedModel):
    def __init__(self, name: str, seed: int) -> None:
        super().__init__(epochs=EPOCHS, seed=seed)
        self.name = name

    def build(self, data: VerticalData) -> Federation:
        bottoms = [linear_bottom(share, 32) for share in data.train.features]
        return Federation(bottoms, TopModel(TOPS[self.name](32 * len(bottoms))))


def run(seed: int = 0, split: str = "test") -> list[Row]:
    subject = fashion_mnist()
    victims = {name: trained(subject, name, seed, split) for name in ("sum", *TOPS)}
    rows = [{"top": name} | measure(victim, seed) for name, victim in victims.items()]
    return [*rows, {"top": "wide_1024_unlimited"} | without_limits(victims["wide_1024"], seed)]


def fashion_mnist() -> Subject:
    config, choices = compose(overrides(SMALL))
    return Job(config, Path(), choices).subject()


def trained(subject: Subject, name: str, seed: int, split: str) -> Victim:
    model = SummedModel(epochs=EPOCHS, seed=seed) if name == "sum" else WithTop(name, seed)
    federation = model.federation(subject.data, subject.device)
    return victim_of(subject.freeze(federation, getattr(subject.data, split)), subject.clients)


def without_limits(victim: Victim, seed: int) -> Row:
    """With each layer in one chunk, every unit tuned, and no sample given up beforehand."""
    with (
        mock.patch.object(propagation, "CHUNK_WEIGHTS", 2**40),
        mock.patch.object(bounds, "TUNED_WEIGHTS", 2**40),
        mock.patch.object(bounds, "is_dear", return_value=False),
    ):
        return measure(victim, seed)


def measure(victim: Victim, seed: int) -> Row:
    settings = RoundSettings(pool=POOL, pool_seed=seed, attack_seed=seed, store=False)
    attacker = Attacker(victim, Server(), Nes(), THREAT, settings)
    right = attacker.attackable
    standing, crown_seconds = timed(lambda: Standing(attacker, THREAT, right, Certifier(attacker)))
    by_crown = int(standing.certified.sum())
    _, attack_seconds = timed(lambda: [standing.attack(name, witnessed=False) for name in ATTACKS])
    _, tightening_seconds = timed(lambda: standing.prove(branch=True))
    withstand = int((right & ~standing.fallen).sum())
    proved = int(standing.certified.sum())
    return {
        "right": int(right.sum()),
        "withstand": withstand,
        "proved_by_crown": by_crown,
        "proved": proved,
        "share": round(proved / withstand, 3),
        "crown_s": round(crown_seconds, 1),
        "attack_s": round(attack_seconds, 1),
        "alpha_and_branching_s": round(tightening_seconds, 1),
    }
