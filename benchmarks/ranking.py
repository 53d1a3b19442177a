"""Whether the audit finds a planted weak partner, in federations trained on made-up data."""

import numpy as np
import pandas as pd
import torch

from benchmarks.common import Row
from vfl_repro.auditing.ranking import rank
from vfl_repro.auditing.scope import Scope
from vfl_repro.auditing.steps import Steps
from vfl_repro.auditing.target import Target
from vfl_repro.data.splits import gather, split_rows
from vfl_repro.data.types import Client, VerticalData
from vfl_repro.evasion.top import Top
from vfl_repro.evasion.victim import make_victim
from vfl_repro.models import SmallModel

SEEDS = range(20)
ROWS = 2000
EPOCHS = 15
NAMES = ("trusted", "a", "b", "c")
CPU = torch.device("cpu")
# How much the planted partner counts in the label. The trusted one counts 3, and the others 1.
WEIGHTS = {"planted": 3.0, "alike": 1.0}


def run() -> list[Row]:
    rows = []
    for case, weight in WEIGHTS.items():
        found = pd.DataFrame([_ranking(weight, seed) for seed in SEEDS])
        rows.append({"case": case, "seeds": len(SEEDS)} | found.sum().to_dict())
    return rows


def _ranking(weight: float, seed: int) -> dict[str, bool]:
    rng = np.random.default_rng(seed)
    planted = 1 + seed % 3
    shares = rng.normal(size=(len(NAMES), ROWS, 4)).astype(np.float32)
    weights = [3.0, 1, 1, 1]
    weights[planted] = weight
    labels = (weights @ shares.sum(2) + rng.normal(size=ROWS) > 0).astype(np.int64)
    splits = gather(list(shares), labels, split_rows(labels, seed))
    clients = tuple(Client(name) for name in NAMES)
    data = VerticalData("made up", *splits, clients=clients, class_names=("no", "yes"), checksum="")
    model = SmallModel(epochs=EPOCHS, seed=seed).federation(data, CPU)
    parts = list(model.bottoms), Top(model.top), data.test, data.train.features, data.clients
    target = Target(make_victim(*parts, CPU), Steps(None), seed)
    table = rank(target, Scope({"trusted": ["trusted"]}, NAMES, built_in=True))
    names = table["party"].tolist()
    tied = table["tied"]
    return {
        "planted_first": names[0] == NAMES[planted],
        "tie": tied.sum() > 1,
        "all_tied": tied.all(),
        "trusted_named": "trusted" in names,
    }
