"""Every attack against every evasion defence, on the small FashionMNIST model."""

from collections.abc import Callable
from functools import partial
from itertools import product

from benchmarks.common import (
    SEEDS,
    SMALL,
    TUNING_SEED,
    Row,
    attack_outer_pair,
    over_seeds,
    spelt,
    victim,
)
from vfl_repro import evasion
from vfl_repro.evasion import Attack, Server, Threat
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.settings import RoundSettings

BETA = 0.15
BUDGET = 250
POOL = 128
TUNING_POOL = 96
REPEATS = (1, 3, 10)
DEFENSES: dict[str, Callable[[], Server]] = {
    "none": Server,
    "smoothing": evasion.Smoothing,
    "dropout": evasion.InferenceDropout,
    "manifold": evasion.ManifoldProjection,
    "reply_noise": evasion.ReplyNoise,
    "label_only": evasion.LabelOnly,
    "refuse_repeats": evasion.RepeatGuard,
    "cache_repeats": partial(evasion.RepeatGuard, refuse=False),
}
# Settings to choose from on validation samples: larger moves survive noise and repeat guards.
ATTACKS: dict[str, list[Attack]] = {
    "nes": [evasion.Nes(sigma=sigma, step=0.5, momentum=0.9) for sigma in (0.1, 1.0)],
    "sign_hunter": [evasion.SignHunter()],
    "square": [evasion.Square(share) for share in (0.1, 0.5)],
    "label_search": [evasion.LabelSearch()],
    "corner": [evasion.Corner(blocks) for blocks in (48, 6)],
    "white_box": [evasion.WhiteBox()],
}


def run() -> list[Row]:
    rows = []
    for defense, make in DEFENSES.items():
        attacker = Attacker(victim(SMALL), make(), evasion.Nes(), Threat(), RoundSettings())
        accuracy = round((attacker.predictions == victim(SMALL).labels).mean(), 4)
        found = [{"attack": name} | _measure(options, make) for name, options in ATTACKS.items()]
        best = max(row["asr"] for row in found if row["attack"] != "white_box")
        for row in found:
            strongest = row["asr"] == best and row["attack"] != "white_box"
            rows.append({"defense": defense, "accuracy": accuracy, **row, "strongest": strongest})
        print(rows[-len(found) :], flush=True)
    return rows


def _measure(options: list[Attack], make: Callable[[], Server]) -> Row:
    """The ASR of the option, and the number of repeats, that do best on validation samples."""

    def asr(attack: Attack, repeats: int, split: str, seed: int) -> float:
        threat = Threat("untargeted", beta=BETA, queries=BUDGET, repeats=repeats)
        pool = POOL if split == "test" else TUNING_POOL
        target = victim(SMALL, split)
        found = attack_outer_pair(target, attack, threat, seed=seed, pool=pool, server=make())
        return float(found.success.mean())

    averaged = make().randomised and not options[0].white_box
    choices = list(product(options, REPEATS if averaged else [1]))
    attack, repeats = choices[0]
    if len(choices) > 1:
        attack, repeats = max(choices, key=lambda choice: asr(*choice, "validation", TUNING_SEED))
    settings = {key: value for key, value in vars(attack).items() if not key.startswith("_")}
    values = [asr(attack, repeats, "test", seed) for seed in SEEDS]
    return {"settings": spelt(settings), "repeats": repeats} | over_seeds(values)
