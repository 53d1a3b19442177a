"""A small table with a category and a count for each client, and a model that fits it."""

from functools import cache

import numpy as np
import torch
from torch import nn

from vfl_repro import Threat, audit
from vfl_repro.support.runtime import seeded

NAMES = ["bank", "shop", "phone"]
QUICK = {"rounds": 2, "batch_size": 8, "bracket": 0, "store": False}


@cache
def table(samples, seed):
    """Each client's columns: a number, a count from 0 to 9, and a category of three."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=samples)
    shares = []
    for _ in NAMES:
        number = labels + rng.normal(0, 0.4, samples)
        count = 3 * labels + rng.integers(4, size=samples)
        kind = np.where(rng.random(samples) < 0.9, labels, rng.integers(3, size=samples))
        shares.append(np.column_stack([number, count, np.eye(3)[kind]]).astype(np.float32))
    return shares, labels


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottoms = nn.ModuleList(nn.Sequential(nn.Linear(5, 6), nn.ReLU()) for _ in NAMES)
        self.top = nn.Sequential(nn.Linear(18, 12), nn.ReLU(), nn.Linear(12, 3))

    def forward(self, shares):
        parts = zip(self.bottoms, shares, strict=True)
        return self.top(torch.cat([bottom(torch.as_tensor(x)) for bottom, x in parts], 1))


@cache
def trained():
    shares, labels = table(300, 0)
    with seeded(0), torch.enable_grad():
        net = Net()
        optimizer = torch.optim.Adam(net.parameters(), 0.03)
        for _ in range(80):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(shares), torch.tensor(labels)).backward()
            optimizer.step()
    return net.eval().requires_grad_(False)


def audited(threat, net=None, **settings):
    net = net or trained()
    (features, labels) = table(300, 0)
    given = {"client_names": NAMES, "training_features": features, "training_labels": labels}
    threat = Threat(**{"corrupt": 1, "queries": 60, **threat})
    return audit(net.bottoms, net.top, *table(40, 1), threat=threat, **given | QUICK | settings)
