"""A small random victim whose top records every row that it is sent."""

import numpy as np
import torch
from torch import nn

from vfl_repro.data.types import Client
from vfl_repro.evasion import Server, Threat
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.settings import RoundSettings
from vfl_repro.evasion.top import Top
from vfl_repro.evasion.victim import Victim
from vfl_repro.support.runtime import seeded

WIDTHS = (5, 3, 8, 4)


class Recorder(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.calls = []

    def forward(self, rows):
        self.calls.append(rows.detach().clone())
        return self.net(rows)


def toy_victim(seed=0, samples=24, classes=4, recorded=False):
    with seeded(seed):
        net = nn.Sequential(nn.Linear(sum(WIDTHS), 16), nn.Tanh(), nn.Linear(16, classes))
        net.requires_grad_(False)[2].weight.mul_(8)
        embeddings = torch.randn(samples, sum(WIDTHS))
        training = torch.randn(200, sum(WIDTHS))
    labels = net(embeddings).argmax(1).numpy()
    clients = tuple(Client(f"client {number}") for number in range(len(WIDTHS)))
    top = Top(Recorder(net) if recorded else net)
    return Victim(top, embeddings, labels, WIDTHS, clients, classes, lambda: training)


def attacker(victim, attack, server=None, threat=None, **settings):
    settings = RoundSettings(**{"store": False, **settings})
    return Attacker(victim, server or Server(), attack, threat or toy_threat(), settings)


def toy_threat(**changes):
    return Threat(**{"beta": 0.1, "queries": 100, **changes})


def attack_all(runner, arm=1):
    return runner.outcomes(arm, np.flatnonzero(runner.attackable))


def same(first, second):
    return (first.success == second.success).all() and (first.queries == second.queries).all()
