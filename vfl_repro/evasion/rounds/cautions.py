"""Why a run's ASR might say less than it seems to, for our models and a user's alike."""

import numpy as np
import torch

from vfl_repro.analysis.statistics import wilson
from vfl_repro.errors import UserError
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.rounds.tally import client_numbers

PROBED_ARMS, PROBED_SAMPLES, NAMED_ARMS = 128, 128, 5
STUCK_SHARE = 0.25  # of the samples, before an arm is worth a note


def before_rounds(attacker: Attacker) -> list[str]:
    """Notes for the record. Raises where the ASR would be 0 whatever the model does."""
    checks = (_sampling, _authors_threat, _white_box, _movement, _skill)
    return [note for check in checks for note in check(attacker)]


def after_rounds(attacker: Attacker, floor: np.ndarray) -> list[str]:
    if not attacker.attackable.any():
        return ["Every sample was at the goal before the attack, so there is no ASR."]
    if floor.any() and not attacker.server.randomised:
        return [
            "The defence answers the same query differently, but does not set `randomised`. Any "
            "lucky reply then counts as a success, so set it."
        ]
    return []


def _sampling(attacker: Attacker) -> list[str]:
    notes, pool, settings = [], len(attacker.pool), attacker.settings
    if pool < len(attacker.victim.labels):
        notes.append(
            f"Sample: rounds draw from a pool of {pool:,} samples. Intervals over "
            "seeds leave out the choice of pool and the attack's noise."
        )
    if pool <= settings.batch_size and not settings.resample:
        notes.append(
            f"Every round has the same {pool} samples, so rewards vary less than usual. "
            "Set resample=true to keep their noise."
        )
    return notes


def _authors_threat(attacker: Attacker) -> list[str]:
    threat = attacker.threat
    departures = {
        f"ε follows from the range of the whole {attacker.range}": attacker.range != "sample",
        "probes may leave the bound": threat.bound_on == "offsets",
        "all embeddings are clamped to the range, honest clients' too": threat.clamp,
        "a probe that reaches the goal is no success": threat.success == "steps",
        "samples that start at the goal count as failures": attacker.settings.asr_over == "batch",
    }
    named = [text for text, holds in departures.items() if holds]
    notes = [f"As in the E-TS authors' code: {'; '.join(named)}."] if named else []
    if attacker.range == "pool":
        notes.append("The pool's range stands in for each batch's, so that outcomes can be stored.")
    return notes


def _some_embeddings(attacker: Attacker) -> torch.Tensor:
    return attacker.victim.embeddings[attacker.pool[:: -(-len(attacker.pool) // PROBED_SAMPLES)]]


def _white_box(attacker: Attacker) -> list[str]:
    if not attacker.attack.white_box:
        return []
    rows = _some_embeddings(attacker).requires_grad_()
    with torch.enable_grad():
        scores = attacker.victim.top(rows.clone())
        lead = (scores[:, 0] - scores[:, 1]).sum()
    slopes = torch.autograd.grad(lead, rows, allow_unused=True)[0] if lead.requires_grad else None
    if slopes is None:
        raise UserError(
            "The white-box attack needs gradients, and the top model passes none back. Take "
            "no_grad, detach and NumPy out of its forward, or use another attack."
        )
    notes = ["White-box reference: it reads gradients, outside the threat model."]
    if not slopes.nan_to_num().any():
        notes.append("The top's gradients are all 0 or NaN, so this attack understates the ASR.")
    return notes


def _movement(attacker: Attacker) -> list[str]:
    threat, victim, arms = attacker.threat, attacker.victim, attacker.arms
    if threat.beta == 0:
        return ["threat.beta=0 allows no movement, so the ASR says nothing about exposure."]
    clean = _some_embeddings(attacker)
    # One range is shared within an arm, so a lone client is the likeliest to have none.
    count = arms.count if threat.corrupt == 1 else min(arms.count, PROBED_ARMS)
    stuck = np.zeros(count)
    for arm in range(count):
        bound = threat.allowance(clean[:, victim.columns(arms.members(arm))]).epsilon
        stuck[arm] = float((bound == 0).float().mean())
    cause = (
        "The bound ε is β times the range of the corrupted values, and a single value, or several "
        "that are equal, have a range of 0."
    )
    # Equal values come from a dead model, which still runs. Single values never can move.
    if threat.corrupt == max(victim.widths) == 1 and (stuck == 1).all():
        raise UserError(
            f"This threat allows no movement, so the ASR would be 0 for any model. {cause} "
            "Raise threat.corrupt, or audit bottoms that send more than one value."
        )
    named = [client_numbers(arms.members(int(arm))) for arm in np.flatnonzero(stuck >= STUCK_SHARE)]
    if not named:
        return []
    listed = ", ".join(name.replace(" ", "+") for name in named[:NAMED_ARMS])
    listed += " and others" if len(named) > NAMED_ARMS else ""
    return [
        f"Through client{'s' * (len(named) > 1 or threat.corrupt > 1)} {listed} the threat allows "
        f"no movement for many or all samples, so a low ASR there is no sign of safety. {cause}"
    ]


def _skill(attacker: Attacker) -> list[str]:
    labels = attacker.victim.labels
    right, largest = int((attacker.predictions == labels).sum()), np.bincount(labels).max()
    # With one class, or no mistake, there is nothing to compare.
    if len(labels) in (right, largest) or wilson(right, len(labels)).low > largest / len(labels):
        return []
    return [
        f"The model is {'no' if right <= largest else 'not clearly'} better than always answering "
        "the largest class, so a low ASR is no sign of safety. Check its training and its "
        "features, and read the table of classes."
    ]
