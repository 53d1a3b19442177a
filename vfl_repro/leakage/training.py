"""Ordinary training under a defence: for attacking a trained model, and for the defence's cost."""

from dataclasses import replace

import torch
from torch import Tensor

from vfl_repro.federation.modules import Federation
from vfl_repro.federation.training import fit
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.layouts import Layout
from vfl_repro.leakage.network import device_of
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.workers import Workers
from vfl_repro.support import cache
from vfl_repro.support.checkpoint import as_arrays, as_tensors
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.identity import code_identity, modules_of
from vfl_repro.support.randomness import stream_seed

MAX_ROUNDS = 10**7
BATCH_SIZE = 40
LEARNING_RATE = 1e-3


def training_setting(setting: Setting, images: int) -> Setting:
    """The batch size is fixed, so that attacks on different batches meet the same trained model."""
    groups = setting.layout.groups
    count = images - images % groups
    size = min(count, -(-BATCH_SIZE // groups) * groups)
    return replace(
        setting, images=count, batch_size=size, seed=stream_seed(setting.seed, "training")
    )


def train(
    model: Federation,
    setting: Setting,
    images: Tensor,
    labels: Tensor,
    rounds: int,
    defense: GradientDefense,
    settings: object = None,
) -> None:
    """Adam for `rounds` batches, in place. `settings` is the config, if all parts are built in."""
    own = training_setting(setting, len(images))
    groups = setting.layout.groups

    def build() -> cache.Arrays:
        used = images[: own.images], labels[: own.images]
        workers = Workers(model, own, *used, defense, LEARNING_RATE, "adam")
        fit(lambda number: workers.update(workers.respond(number)[0]), range(rounds))
        return as_arrays(model.state_dict())

    data = (images.numpy(), labels.numpy())
    weights = as_arrays(model.state_dict())
    task = cache.digest(1, settings, weights, data, rounds, groups, own.seed)
    if settings is None:
        key = identify(task, train, model, setting.layout, defense)
    else:
        code = code_identity([__name__, *modules_of("vfl_repro.models")])
        key = cache.digest(task, code)
    trained = cache.cached_arrays("leakage_models", key, build)
    model.load_state_dict(as_tensors(trained))


@torch.no_grad()
def accuracy(model: Federation, layout: Layout, images: Tensor, labels: Tensor) -> float:
    device = device_of(model)
    batches = (layout.split(some.to(device) / layout.peak) for some in images.split(40))
    guesses = [model(parts).argmax(1) for parts in batches]
    return float((torch.cat(guesses).cpu() == labels).double().mean())
