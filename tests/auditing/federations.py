"""Made-up federations whose weak points are known."""

import torch
from torch import nn

NAMES = ("bank", "shop", "phone", "post")
QUICK = {"checks": ["evasion"], "betas": [], "examples": 0, "fixes": False, "worth": False}


def linear(weights, seed=0, rows=300, units=None):
    """Each party sends its four features in its own `units`, and counts `weights` times."""
    generator, names = torch.Generator().manual_seed(seed), NAMES[: len(weights)]
    features = {name: torch.rand(rows, 4, generator=generator) * 2 - 1 for name in names}
    bottoms = {name: nn.Linear(4, 4, bias=False) for name in names}
    top, units = nn.Linear(4 * len(names), 1, bias=False), torch.tensor(units or [1.0] * len(names))
    with torch.no_grad():
        for bottom, unit in zip(bottoms.values(), units, strict=True):
            bottom.weight.copy_(unit * torch.eye(4))
        top.weight.copy_((torch.tensor(weights) / units).repeat_interleave(4))
        scores = top(torch.cat([bottoms[name](features[name]) for name in names], dim=1))
    return bottoms, top, features, (scores[:, 0] > 0).long()
