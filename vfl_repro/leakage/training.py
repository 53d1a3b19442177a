"""Ordinary training under a defence: for attacking a trained model, and for the defence's cost."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vfl_repro.federation.modules import Federation
from vfl_repro.federation.training import fit
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.layouts import Layout
from vfl_repro.leakage.network import device_of
from vfl_repro.leakage.sample import Labelled
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.workers import Workers
from vfl_repro.support import cache
from vfl_repro.support.checkpoint import as_arrays, as_tensors
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.randomness import stream_seed

BATCH_SIZE = 40
LEARNING_RATE = 1e-3
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def training_setting(setting: Setting, images: int) -> Setting:
    """The batch size is fixed, so that attacks on different batches meet the same trained model."""
    groups = setting.layout.groups
    shared_equally = images - images % groups
    batch_size = math.ceil(BATCH_SIZE / groups) * groups
    return replace(
        setting,
        images=shared_equally,
        batch_size=min(shared_equally, batch_size),
        seed=stream_seed(setting.seed, "training"),
    )


def train(
    model: Federation, setting: Setting, samples: Labelled, *, rounds: int, defense: GradientDefense
) -> None:
    """Adam for `rounds` batches, in place. The result is cached."""
    images, labels = samples
    setting = training_setting(setting, len(images))

    def build() -> cache.Arrays:
        workers = Workers(
            model,
            setting,
            images[: setting.images],
            labels[: setting.images],
            defense=defense,
            learning_rate=LEARNING_RATE,
            optimizer="adam",
        )

        def step(number: int) -> None:
            observation, _ = workers.respond(number)
            workers.update(observation)

        fit(step, range(rounds))
        return as_arrays(model.state_dict())

    task = cache.digest(images.numpy(), labels.numpy(), rounds, setting.seed)
    key = identify(task, train, model, setting.layout, defense)
    weights = cache.cached_arrays("leakage_models", key, build)
    model.load_state_dict(as_tensors(weights))


@torch.no_grad()
def accuracy(model: Federation, layout: Layout, samples: Labelled) -> float:
    images, labels = samples
    guesses = []
    for batch in images.split(BATCH_SIZE):
        parts = layout.split(batch.to(device_of(model)) / layout.peak)
        guesses.append(model(parts).argmax(1).cpu())
    return float((torch.cat(guesses) == labels).double().mean())


def batch_norms(model: Federation) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, BATCH_NORMS)]
