"""Ordinary training under a defence: for attacking a trained model, and for the defence's cost."""

from dataclasses import replace

import torch
from torch import Tensor

from vfl_repro.federation.layouts import Layout
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.training import fit
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.network import device_of
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.workers import Workers
from vfl_repro.support import cache
from vfl_repro.support.checkpoint import as_arrays, as_tensors
from vfl_repro.support.randomness import stream_seed

VERSION = 1
BATCH_SIZE = 40
LEARNING_RATE = 1e-3


def train(
    model: Federation,
    setting: Setting,
    images: Tensor,
    labels: Tensor,
    rounds: int,
    defense: GradientDefense,
    identity: object,
) -> None:
    """Adam for `rounds` batches, in place. `identity` names the model and the defence in the cache.

    The batch size is fixed, so that attacks on different batches meet the same trained model.
    """
    groups = setting.layout.groups
    count = len(images) - len(images) % groups
    size = min(count, -(-BATCH_SIZE // groups) * groups)
    own = replace(
        setting, images=count, batch_size=size, seed=stream_seed(setting.seed, "training")
    )

    def build() -> cache.Arrays:
        workers = Workers(model, own, images, labels, defense, LEARNING_RATE, "adam")
        fit(lambda number: workers.update(workers.respond(number)[0]), range(rounds))
        return as_arrays(model.state_dict())

    data = images.numpy(), labels.numpy()
    key = cache.digest(
        VERSION, identity, as_arrays(model.state_dict()), data, rounds, groups, own.seed
    )
    trained = cache.cached_arrays("leakage_models", key, build)
    model.load_state_dict(as_tensors(trained))


@torch.no_grad()
def accuracy(model: Federation, layout: Layout, images: Tensor, labels: Tensor) -> float:
    device = device_of(model)
    guesses = [model(layout.split(some.to(device) / 255)).argmax(1) for some in images.split(40)]
    return float((torch.cat(guesses).cpu() == labels).double().mean())
