"""Checks on a worst case that run no attack: on the threat, the top's signal, and the user's top.

Masks of pairs are (arms, samples of the attacker's pool).
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vfl_repro.evasion.directions import BY_ATTACKS, BY_PROOFS
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.rounds.cautions import PROBED_ARMS, PROBED_SAMPLES, STUCK_SHARE
from vfl_repro.models.filtered import holds_filter
from vfl_repro.records.doubts import NO_ROOM, NO_SIGNAL, UNKNOWN_RANGES, Doubt
from vfl_repro.support.progress import check_time
from vfl_repro.support.runtime import full_precision

ROBUST = (
    "robust_accuracy",
    "robust_accuracy_low",
    "robust_accuracy_high",
    "balanced_robust_accuracy",
    *(metric.name for metric in BY_ATTACKS),
)
CERTIFIED = (
    "certified_accuracy",
    "certified_accuracy_low",
    "certified_accuracy_high",
    "balanced_certified_accuracy",
    "asr_bound",
    *(metric.name for metric in BY_PROOFS),
)
MOST_COMPARED = 1024  # samples, of which a `COMMON_SHARE` with one confidence make it common
COMMON_SHARE = 0.05
CORNERS = 4  # that a probe draws. It also sends their opposites, and the clean values


def doubts_on_threat(attacker: Attacker) -> list[Doubt]:
    """Where the threat gives the clients less room than it is meant to."""
    threat = attacker.threat
    source = attacker.victim.source
    rests_on_ranges = not threat.shares_a_range
    if threat.reach == "any":
        rests_on_ranges = bool(threat.clip) and attacker.space.clips
    doubts = []
    if rests_on_ranges and source is not None and source.training is None:
        text = (
            "The ranges are those of the test samples, which are narrower than in training, so a "
            "party may have more room. Pass training_features."
        )
        doubts.append(Doubt(UNKNOWN_RANGES, text, ROBUST + CERTIFIED))
    if holds_filter(attacker.victim.top.model):
        text = "The top holds a filter, to which these attacks are not adapted."
        doubts.append(Doubt(NO_SIGNAL, text, ROBUST))
    if _lacks_room(attacker):
        text = (
            "The threat allows some clients no movement, since its size is 0 or their values have "
            "no range. Use a larger one, or threat.reach=any."
        )
        doubts.append(Doubt(NO_ROOM, text, ROBUST + CERTIFIED))
    return doubts


@torch.no_grad()
def _lacks_room(attacker: Attacker) -> bool:
    threat = attacker.threat
    if threat.reach != "bounded":
        return threat.reach == "features" and threat.share == 0
    rows = attacker.pool[:PROBED_SAMPLES]
    company = None if attacker.range == "sample" else attacker.victim.embeddings[attacker.pool]
    count = attacker.arms.count
    for arm in range(count if threat.corrupt == 1 else min(count, PROBED_ARMS)):
        box = attacker.space.allowance(arm, rows, company, gradients=False)
        if box.stuck.float().mean() >= STUCK_SHARE:
            return True
    return False


@torch.no_grad()
def flips_when_deployed(attacker: Attacker, pairs: np.ndarray) -> np.ndarray:
    """Which of the pairs the user's own top decides otherwise, at some corner of their box."""
    flips = np.zeros_like(pairs)
    if attacker.deployed is None:
        return flips
    with full_precision():
        for arm, samples, sent in _probes(attacker, pairs):
            classes = attacker.deployed.decisions(sent.flatten(0, 1)).reshape(len(samples), -1)
            expected = attacker.predictions[attacker.pool[samples]]
            flips[arm, samples] = (classes != expected[:, None]).any(1)
    return flips


@torch.no_grad()
def without_signal(attacker: Attacker, pairs: np.ndarray) -> np.ndarray:
    """For which of the pairs the top's scores say nothing of how near a flip is.

    They are the same all over the box, at a confidence that many other samples get too. Where the
    confidence is a sample's own, as under boosted trees, staying at it does show that none is near.
    """
    victim = attacker.victim
    flat = np.zeros_like(pairs)
    with full_precision():
        confidences = victim.top(victim.embeddings[:MOST_COMPARED].clone()).amax(1)
        levels, counts = confidences.unique(return_counts=True)
        common = levels[counts >= COMMON_SHARE * len(confidences)]
        for arm, samples, sent in _probes(attacker, pairs):
            scores = victim.top(sent.flatten(0, 1)).unflatten(0, sent.shape[:2])
            same = (scores == scores[:, :1]).flatten(1).all(1)
            flat[arm, samples] = (same & torch.isin(scores[:, 0].amax(1), common)).cpu().numpy()
    return flat


def _probes(attacker: Attacker, pairs: np.ndarray) -> Iterator[tuple[int, np.ndarray, Tensor]]:
    """An arm, some samples, and the (samples, probes, width) embeddings that it may send."""
    victim = attacker.victim
    generator = torch.Generator().manual_seed(attacker.settings.attack_seed)
    company = None if attacker.range == "sample" else victim.embeddings[attacker.pool]
    size = max(1, attacker.chunk // (2 * CORNERS + 1))
    for arm in np.flatnonzero(pairs.any(1)).tolist():
        chosen = np.flatnonzero(pairs[arm])
        columns = victim.columns(attacker.arms.members(arm))
        for samples in np.split(chosen, range(size, len(chosen), size)):
            check_time()
            rows = attacker.pool[samples]
            box = attacker.space.allowance(arm, rows, company, gradients=False)
            width = len(columns if box.place is None else box.place[0])
            signs = 2.0 * torch.randint(2, (len(rows), CORNERS, width), generator=generator) - 1
            points = torch.cat([torch.zeros(len(rows), 1, width), signs, -signs], dim=1)
            everyone = torch.arange(len(rows), device=columns.device)
            sent = box.sent(victim.embeddings[rows], columns, everyone, points.to(columns.device))
            yield arm, samples, sent
