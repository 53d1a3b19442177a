"""Trainings as users write them, in PyTorch and in NumPy."""

import contextlib
import re
from pathlib import Path

import numpy as np
import torch
from torch import nn

from vfl_repro import Recorder

GUIDE = Path(__file__).parents[3] / "docs/recording.md"


class Loop:
    """A federation of two. Its labels follow from the bank's columns, and not from the shop's."""

    def __init__(self, rows=300, seed=0, device="cpu"):
        torch.manual_seed(0)
        self.x = {"bank": torch.randn(rows, 3), "shop": torch.randn(rows, 4)}
        self.y = (self.x["bank"][:, 0] > 0.4).long()
        torch.manual_seed(seed)
        self.device = device
        self.bottoms = nn.ModuleDict({"bank": nn.Linear(3, 5), "shop": nn.Linear(4, 6)}).to(device)
        self.top = nn.Sequential(nn.ReLU(), nn.Linear(11, 2)).to(device)
        self.weights = [*self.bottoms.parameters(), *self.top.parameters()]
        self.optimizer = torch.optim.SGD(self.weights, 0.1)

    @property
    def model_and_data(self):
        return self.bottoms, self.top, self.x, self.y

    def recorder(self, path):
        return Recorder(path, self.bottoms, self.top)

    def batches(self, epochs=2, size=64):
        return [rows for _ in range(epochs) for rows in torch.randperm(len(self.y)).split(size)]

    def embed(self, rows):
        return {name: self.bottoms[name](x[rows].to(self.device)) for name, x in self.x.items()}

    def loss(self, sent, rows):
        logits = self.top(torch.cat(list(sent.values()), 1))
        return nn.functional.cross_entropy(logits, self.y[rows].to(self.device))

    def step(self, rows, recorder=None, protect=None):
        sent = self.embed(rows)
        if protect:
            sent["shop"] = protect(sent["shop"])
        if recorder:
            recorder.record(rows, self.y[rows], sent)
        self.optimizer.zero_grad()
        self.loss(sent, rows).backward()
        self.optimizer.step()

    def train(self, path=None, protect=None, batches=None):
        with self.recorder(path) if path else contextlib.nullcontext() as recorder:
            for rows in batches or self.batches():
                self.step(rows, recorder, protect)
        return self


def noisy(embeddings):
    """Clipped and noised on the way up, and noised on the way down."""
    sent = embeddings.clamp(-1, 1) + torch.randn_like(embeddings)
    sent.register_hook(lambda gradient: gradient + 8 * gradient.std() * torch.randn_like(gradient))
    return sent


def numpy_training(rows=300):
    """Logistic regression on two parties' summed logits: `write`'s arguments after the path."""
    generator = np.random.default_rng(0)
    features = {party: generator.normal(size=(rows, 3)) for party in ("bank", "shop")}
    labels = (features["bank"][:, 0] > 0.4).astype(int)
    weights = {party: generator.normal(size=(3, 1)) for party in features}
    outputs = {party: np.zeros((rows, 1)) for party in features}
    batches = []
    for _ in range(2):
        for chosen in np.array_split(generator.permutation(rows), 5):
            sent = {party: features[party][chosen] @ weights[party] for party in features}
            gradient = 1 / (1 + np.exp(-sum(sent.values()))) - labels[chosen, None]
            batches.append({"rows": chosen, "labels": labels[chosen]})
            for party in features:
                batches[-1] |= {f"embeddings/{party}": sent[party], f"gradients/{party}": gradient}
                outputs[party][chosen] = sent[party]
                weights[party] -= 0.1 * features[party][chosen].T @ gradient / len(chosen)
    return batches, features, outputs


def documented_writer():
    (code,) = re.findall(r'title="writer.py"\n(.*?)```', GUIDE.read_text(encoding="utf-8"), re.S)
    names = {}
    exec(code, names)
    return names["write"]
