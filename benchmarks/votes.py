"""The accuracy and the proofs of `separate_vote` and `unanimity`, on FashionMNIST's test rows.

Their settings were chosen on validation rows, with the seed 100.
"""

from pathlib import Path

import torch

from benchmarks.common import SMALL, Row, overrides
from vfl_repro.backdoor.votes import SeparateVote, Unanimity
from vfl_repro.federation.defense import ABSTAIN
from vfl_repro.studies.configs import compose
from vfl_repro.studies.job import Job

DEFENSES = {"none": None, "separate_vote": SeparateVote(), "unanimity": Unanimity()}
SEEDS = range(3)


def run() -> list[Row]:
    return [measure(name, seed) for name in DEFENSES for seed in SEEDS]


def measure(name: str, seed: int) -> Row:
    defense = DEFENSES[name]
    width = f"model.width={defense.embedding}" if isinstance(defense, SeparateVote) else ""
    config, choices = compose(overrides(f"{SMALL} {width} model.seed={seed}"))
    subject = Job(config, Path(), choices).subject()
    labels = torch.as_tensor(subject.data.test.labels)
    row: Row = {"defense": name, "seed": seed}
    if defense is None:
        predicted = subject.predictions(subject.trained())
        return row | {"accuracy": _share(torch.as_tensor(predicted) == labels)}
    federation = subject.trained([defense], seed=seed)
    embeddings = torch.cat(subject.freeze(federation, subject.data.test).embeddings, dim=1)
    answers = defense.answers(federation.top, embeddings).cpu()
    parties = range(len(subject.clients))
    proofs = torch.stack([defense.proved(federation.top, embeddings, party) for party in parties])
    right = answers == labels
    return row | {
        "accuracy": _share(right),
        "answered": _share(answers != ABSTAIN),
        "answered_accuracy": _share(right[answers != ABSTAIN]),
        "right_and_proved_for_any_party": _share(right & proofs.all(0).cpu()),
    }


def _share(rows: torch.Tensor) -> float:
    return round(float(rows.float().mean()), 4)
