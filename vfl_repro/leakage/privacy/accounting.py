"""When clipping with noise amounts to a guarantee, and its ε."""

import math
import warnings
from collections.abc import Sequence

import torch

from vfl_repro.leakage.defenses import ClippedNoise
from vfl_repro.leakage.privacy.clipping import SampleClipping
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.workers import Workers, epoch_batches

Privacy = tuple[dict[str, float | None], list[str]]


def privacy(
    workers: Workers, played: Sequence[tuple[Setting, int]], fresh_weights: bool = True
) -> Privacy:
    """The record's metrics and notes. `played` has each training's setting and number of rounds."""
    defense = workers.defense
    if isinstance(defense, ClippedNoise):
        return _none("the batch is clipped, and not each sample. Use defense=sample_clipping")
    if not isinstance(defense, SampleClipping):
        return {"epsilon": None}, []
    if type(defense) is not SampleClipping:
        return _none("a subclass of the defence may send something else")
    if not defense.sigma:
        return _none("no noise is added")
    if not _keeps_samples_apart(workers):
        return _none(
            "a sample changes other samples' gradients, as through batch norm in training mode. "
            "batch_statistics=false stops that"
        )
    if not fresh_weights:
        return _none("the model's weights may have learnt from these samples")
    releases = sum(most_releases(*one) for one in played)
    if not math.isfinite(epsilon := _epsilon(defense, releases)):
        return _none("the noise is too small")
    public = "the labels, " * workers.setting.labels_given
    terms = (
        f"ε holds with δ={defense.delta:g} for one sample, over the {releases:,} batches that hold "
        f"it at most. Each further round adds to it. It takes {public}the batches' indices and the "
        "features' scaling as public, and does not cover the embeddings at the cut layer."
    )
    return {"epsilon": epsilon, "delta": defense.delta}, [terms]


def _none(reason: str) -> Privacy:
    return {"epsilon": None}, [f"There is no ε: {reason}."]


def most_releases(setting: Setting, rounds: int) -> int:
    """An epoch's last batch is filled up from its others, so this can exceed the epochs."""
    counts = torch.zeros(setting.images, dtype=torch.long)
    for epoch, first in enumerate(range(0, rounds, setting.epoch_rounds)):
        held = epoch_batches(setting, epoch)[: rounds - first]
        counts += held.flatten().bincount(minlength=setting.images)
    return int(counts.max())


def _epsilon(defense: SampleClipping, releases: int) -> float:
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    # The server knows who is in a batch, so sampling gains nothing. One sample put for another
    # moves the sum by up to twice the clip.
    for _ in range(releases):
        accountant.step(noise_multiplier=defense.sigma / 2, sample_rate=1.0)
    with warnings.catch_warnings(action="ignore"):  # that a tighter bound may exist
        return max(float(accountant.get_epsilon(defense.delta)), 0.0)


@torch.no_grad()
def _keeps_samples_apart(workers: Workers) -> bool:
    """Whether a sample's output stays the same when the others are replaced."""
    model = workers.model
    if any(one.training and list(one.buffers(recurse=False)) for one in model.modules()):
        return False
    samples = torch.arange(min(8, workers.setting.images))
    kept = max(1, len(samples) // 2)
    other = torch.where(samples < kept, samples, 0)
    first, second = (model(workers.parts(one))[:kept] for one in (samples, other))
    return bool((first - second).abs().max() <= 1e-6 * first.abs().max())
