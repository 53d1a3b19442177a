"""A small task on which a backdoor can be planted in a fraction of a second."""

import numpy as np
import torch

from vfl_repro.backdoor.poisoning import Twins
from vfl_repro.backdoor.run import Backdoor, split_defense
from vfl_repro.backdoor.settings import Threat
from vfl_repro.backdoor.swap import Swap
from vfl_repro.data.types import Client, Split, VerticalData
from vfl_repro.federation.subject import Subject
from vfl_repro.models.small import SmallModel

NAMES = ("bank", "shop", "phone", "post")
RATE = 0.08
BUDGET = 48


def three_classes():
    """Each party alone tells the classes apart fairly well. The rows are sorted by class."""
    rng = np.random.default_rng(0)
    centres = 1.5 * np.eye(3, 6)

    def split(rows):
        labels = np.arange(rows) * 3 // rows
        shares = [centres[labels] + rng.normal(size=(rows, 6)) for _ in NAMES]
        return Split(tuple(share.astype(np.float32) for share in shares), labels)

    clients = tuple(map(Client, NAMES))
    splits = split(600), split(60), split(300)
    return VerticalData("made up", *splits, clients, ("low", "middle", "high"), checksum="")


def small_subject(epochs=6, **settings):
    settings = {"select_on": "last"} | settings
    model = SmallModel(16, epochs=epochs, batch_size=100, learning_rate=0.01, **settings)
    return Subject(model, three_classes(), torch.device("cpu"))


def backdoor(defense=None, subject=None, steps=5, **threat):
    subject = subject or small_subject()
    in_training, guard = split_defense(defense, subject)
    threat = Threat(**{"party": 1, "target": 2, "rate": RATE} | threat)
    return Backdoor(Twins(subject, in_training, seed=0), guard, threat, steps)


def measured(defense=None, attack=None, **settings):
    return backdoor(defense, **settings).run(attack or Swap())
