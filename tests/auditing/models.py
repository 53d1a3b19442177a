"""A small model of three clients, and the pieces from which the tests build its variants."""

import torch
from torch import nn

from vfl_repro import Threat, audit
from vfl_repro.evasion import SignHunter
from vfl_repro.federation.own.validator import validate
from vfl_repro.support.runtime import seeded

SAMPLES, WIDTHS = 40, (4, 2, 3)


class Around(nn.Module):
    """`function(layer, ...)` as a module."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, *inputs, **named):
        return self.function(self.layer, *inputs, **named)


def plain_model(seed=0, outputs=3):
    """`audit`'s first arguments. The features are whole numbers, which every type holds exactly."""
    with seeded(seed), torch.no_grad():
        features = [torch.randint(5, (SAMPLES, 4)).float() for _ in WIDTHS]
        bottoms = [nn.Linear(4, width) for width in WIDTHS]
        top = nn.Sequential(nn.Linear(sum(WIDTHS), 8), nn.Tanh(), nn.Linear(8, outputs))
        model = {"bottoms": bottoms, "top": top, "features": features}
        top[2].weight *= 5
        top[2].bias -= top(joined(model)).mean(0)
        logits = top(joined(model))
    return model | {"labels": logits.argmax(1) if outputs > 1 else (logits[:, 0] > 0).long()}


@torch.no_grad()
def joined(model):
    return torch.cat([b(x) for b, x in zip(model["bottoms"], model["features"], strict=True)], 1)


def with_client(model, number, bottom=None, features=None):
    """The model with the bottom or the features of one client, counted from 1, replaced."""
    changed = {"bottoms": list(model["bottoms"]), "features": list(model["features"])}
    for key, value in (("bottoms", bottom), ("features", features)):
        if value is not None:
            changed[key][number - 1] = value
    return model | changed


def validated(model, **options):
    names = [f"client {number + 1}" for number in range(len(model["bottoms"]))]
    return validate(**model, **{"names": names, "device": torch.device("cpu"), **options})


def quick_audit(model, **changes):
    threat = Threat(beta=0.1, queries=12)
    return audit(**model | {"threat": threat, "attack": SignHunter(), "rounds": 3} | changes)
