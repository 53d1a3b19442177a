import numpy as np
import pytest
import torch

from tests import soak
from vfl_repro.data.splits import gather, split_rows
from vfl_repro.data.types import Client, VerticalData
from vfl_repro.inference import Decoder, Inversion
from vfl_repro.inference.features.attacks import PATIENCE
from vfl_repro.inference.run import Inference, as_defense, default_attacks
from vfl_repro.models import SmallModel


def made_up(classes=2, rows=1500):
    """The labels follow from the second client's columns. The first's tell nothing of them."""
    generator = np.random.default_rng(0)
    shares = [generator.normal(size=(rows, 4)).astype(np.float32) for _ in range(2)]
    cuts = [0.75] if classes == 2 else np.arange(1, classes) / classes
    signal = shares[1][:, 0] + 0.5 * generator.normal(size=rows)
    labels = np.digitize(signal, np.quantile(signal, cuts))
    clients = Client("bank", tuple("abcd")), Client("shop", tuple("efgh"))
    splits = gather(shares, labels, split_rows(labels, 0))
    return VerticalData("made-up", *splits, clients, tuple(map(str, range(classes))), "")


@pytest.fixture(autouse=True)
def impatient_decoders(monkeypatch):
    """Each run trains one for its baseline, and on these tables it soon has all there is."""
    monkeypatch.setattr("vfl_repro.inference.features.attacks.PATIENCE", soak.size(2, PATIENCE))


@pytest.fixture(scope="session")
def make_data():
    return made_up


@pytest.fixture(scope="session")
def measure():
    """One quick measurement, by default on two made-up classes."""

    def measure(secret="labels", defense=None, attacks=None, data=None, model=None, party=1):
        if secret == "features":
            attacks = attacks or {"decoder": Decoder(100), "inversion": Inversion(100)}
        elif not isinstance(attacks, dict):
            every = default_attacks(secret)
            attacks = {name: every[name] for name in attacks or every}
        study = Inference(secret, party, attacks, as_defense(defense, secret), scored_rows=300)
        model = model or SmallModel(width=16, epochs=4, learning_rate=0.01)
        return study.run(model, data or made_up(), torch.device("cpu"))

    return measure
