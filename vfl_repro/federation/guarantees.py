"""Differential privacy: the ε that a run may report for a person, and the seed of its noise."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from scipy.special import logsumexp
from torch import Tensor, nn

from vfl_repro.federation.defense import Guarantee, TrainingDefense
from vfl_repro.records.notes import Note
from vfl_repro.support.identity import is_ours
from vfl_repro.support.randomness import secret_seed
from vfl_repro.support.runtime import seeded

# A record's metrics and notes.
Privacy: TypeAlias = tuple[dict[str, float | None], list[str]]

PUBLIC = (
    "ε takes as public: the split and its order of the rows, both of which depend on their "
    "classes; the rows in each batch; the features' scaling; and the initial weights."
)


@dataclass(frozen=True, kw_only=True)
class GaussianGuarantee(Guarantee):
    """That of clipping with Gaussian noise, which has a tighter bound for groups than most.

    Args:
        sigma: The noise's spread, as a multiple of the clip.
        releases: How often one row is sent at most.
        summed: Whether a batch's rows are summed under one noise, where each might get its own.
    """

    sigma: float
    releases: int
    summed: bool

    @classmethod
    def of(cls, terms: str, *, sigma: float, releases: int, delta: float, summed: bool) -> Self:
        epsilon = gaussian_epsilon(sigma, releases, delta)
        return cls(epsilon, terms, delta, sigma=sigma, releases=releases, summed=summed)


def privacy_of_a_person(guarantee: Guarantee, largest_group: int, fresh_weights: bool) -> Privacy:
    """What a record may say of a defence's guarantee. Every reported ε comes from here.

    For k rows that belong together, it is k·ε under `label_dp`, that of k times as many releases
    under `embedding_noise`, and that of k times the sensitivity under `sample_clipping`. A user's
    own `Guarantee` gets k·ε and δ·(1 + e^ε + … + e^((k−1)ε)).

    Args:
        guarantee: For one row.
        largest_group: The most rows that belong together. ε and δ cover them all.
        fresh_weights: Whether the training started from a model that holds nothing of the rows.
    """
    if guarantee.epsilon is None:
        return {"epsilon": None}, [guarantee.terms]
    if not fresh_weights:
        return no_epsilon(
            "weights or buffers that were not drawn afresh may have learnt from these rows"
        )
    epsilon, delta = _for_group(guarantee, guarantee.epsilon, largest_group)
    if not math.isfinite(epsilon) or delta >= 1:
        whom = f"the {largest_group:,} rows that belong together" if largest_group > 1 else "a row"
        return no_epsilon(f"the noise is too small to promise anything for {whom}")
    notes = [guarantee.terms, PUBLIC]
    if largest_group > 1:
        covered = f"Up to {largest_group:,} rows belong together. ε and δ cover them all."
        notes.append(
            Note(f"{covered} One row alone has ε={guarantee.epsilon:.3g}.", caption=covered)
        )
    return {"epsilon": epsilon, "delta": delta}, notes


def no_epsilon(reason: str) -> Privacy:
    return {"epsilon": None}, [f"There is no ε: {reason}."]


def _for_group(guarantee: Guarantee, epsilon: float, rows: int) -> tuple[float, float]:
    """ε and δ if so many rows change at once."""
    delta = guarantee.delta
    if rows == 1:
        return epsilon, delta
    if isinstance(guarantee, GaussianGuarantee):
        if guarantee.summed:
            # At worst the rows share every batch, and move its sum `rows` times as far.
            return gaussian_epsilon(guarantee.sigma / rows, guarantee.releases, delta), delta
        return gaussian_epsilon(guarantee.sigma, rows * guarantee.releases, delta), delta
    if delta:
        # Change one row at a time: each step adds δ, and multiplies those before it by e^ε.
        logarithm = math.log(delta) + float(logsumexp(epsilon * np.arange(rows)))
        delta = math.exp(min(logarithm, 0))
    return rows * epsilon, delta


def claims_guarantee(defense: TrainingDefense) -> bool:
    return defense.overrides("guarantee")


def noise_seed(defense: TrainingDefense, seed: int, *private: object) -> int:
    """The seed of a defence's noise: a secret one, from the `private` rows, if an ε rests on it."""
    return secret_seed(seed, *private) if claims_guarantee(defense) else seed


def starts_fresh(architecture: object, build: Callable[[], nn.Module]) -> bool:
    """Whether all that the model from `build` holds is drawn afresh, so that it knows no row.

    Ours list what stays in `kept`, once they are built. A user's is built from two seeds: what is
    equal in both may have been loaded, or fitted on the data.
    """
    architecture = getattr(architecture, "whole", architecture)  # of one that drops parties
    if is_ours(type(architecture).__module__):
        return not getattr(architecture, "kept", None)
    draws = []
    for seed in (0, 1):
        with seeded(seed):
            model = build()
        draws.append([*model.parameters(), *model.buffers()])
    pairs = zip(*draws, strict=False)
    return all(_is_blank(first) or not first.equal(second) for first, second in pairs)


def _is_blank(tensor: Tensor) -> bool:
    """As biases and the statistics of norms are at the start."""
    return bool((tensor == 0).all() or (tensor == 1).all())


def gaussian_epsilon(sigma: float, releases: int, delta: float) -> float:
    """The ε of sending a sample's clipped vector `releases` times, with noise of `sigma` clips.

    It is infinite if the noise is too small to account for.
    """
    from opacus.accountants import RDPAccountant  # slow to import

    accountant = RDPAccountant()
    # The server knows who is in a batch, so sampling gains nothing. One sample put for another
    # moves the vector by up to twice the clip.
    for _ in range(releases):
        accountant.step(noise_multiplier=sigma / 2, sample_rate=1.0)
    with warnings.catch_warnings(action="ignore"):  # that a tighter bound may exist
        return max(float(accountant.get_epsilon(delta)), 0.0)
