"""Why a run's ASR might say less than it seems to, for our models and a user's alike."""

import math

import numpy as np
import torch

from vfl_repro.analysis.statistics import wilson
from vfl_repro.errors import UserError
from vfl_repro.evasion import fixed
from vfl_repro.evasion.directions import without_attack
from vfl_repro.evasion.oracle import margin
from vfl_repro.evasion.reach import UNCLIPPED
from vfl_repro.evasion.rounds.attacker import Attacker
from vfl_repro.evasion.rounds.metrics import client_numbers
from vfl_repro.records.notes import PROTOCOL, Note

PROBED_ARMS = 128
PROBED_SAMPLES = 128
NAMED_ARMS = 5
STUCK_SHARE = 0.25  # of the samples, before an arm is worth a note
FLAT_SHARE = 0.1  # of the samples, for which a client's values may have no slope


def before_rounds(attacker: Attacker) -> list[str]:
    """Notes for the record. Raises where the ASR would be 0 whatever the model does."""
    checks = (_sampling, _reach, _authors_threat, _white_box, _movement, skill)
    return [note for check in checks for note in check(attacker)]


def after_rounds(attacker: Attacker, floor: np.ndarray) -> list[str]:
    """Notes for the record. `floor` is how often each sample falls with no perturbation."""
    if not attacker.attackable.any():
        return ["Every sample was at the goal before the attack, so there is no ASR."]
    if floor.any() and not attacker.server.randomised:
        return [
            "The defence answers the same query differently, but does not set `randomised`. Any "
            "lucky reply then counts as a success, so set it."
        ]
    return []


def skill(attacker: Attacker, comfort: str = "a low ASR") -> list[str]:
    """A note if the model is no better than a constant answer, which makes `comfort` empty."""
    if attacker.victim.decision.threshold is not None:
        return _skill_at_threshold(attacker, comfort)
    labels = attacker.victim.labels
    right = int((attacker.predictions == labels).sum())
    largest = np.bincount(labels).max()
    # With one class, or no mistake, there is nothing to compare.
    if len(labels) in (right, largest) or wilson(right, len(labels)).low > largest / len(labels):
        return []
    return [
        f"The model is {'no' if right <= largest else 'not clearly'} better than always answering "
        f"the largest class, so {comfort} is no sign of safety. Check its training and its "
        "features, and read the table of classes."
    ]


def missing_gradients(attacker: Attacker) -> str | None:
    """Why the white-box attack cannot run, if it cannot."""
    if not attacker.victim.top.differentiable or _top_slopes(attacker) is None:
        return (
            "The white-box attack needs gradients, and the top model passes none back. Take "
            "no_grad, detach and NumPy out of its forward, or use another attack."
        )
    if clients := bottoms_without_gradients(attacker):
        return (
            f"The white-box attack needs gradients, and client {clients[0] + 1}'s bottom passes "
            "none back to some of its features, such as codes. Use another attack, such as square."
        )
    return None


def bottoms_without_gradients(attacker: Attacker) -> list[int]:
    """The clients whose edits no gradient can guide."""
    editing = attacker.arms.untrusted if attacker.threat.reach == "features" else ()
    return [client for client in editing if not _bottom_has_gradients(attacker, client)]


def has_slopes(attacker: Attacker) -> bool:
    """Whether the top's gradients point somewhere, for each client that may be corrupted."""
    slopes = _top_slopes(attacker) if attacker.victim.top.differentiable else None
    if slopes is None:
        return False
    by_client = slopes.nan_to_num(0, 0, 0).split(list(attacker.victim.widths), dim=1)
    flat = [~by_client[client].any(1) for client in attacker.arms.untrusted]
    return all(samples.float().mean() < FLAT_SHARE for samples in flat)


def _sampling(attacker: Attacker) -> list[str]:
    notes: list[str] = []
    pool = len(attacker.pool)
    settings = attacker.settings
    if pool < len(attacker.victim.labels):
        sample = f"Sample: rounds draw from a pool of {pool:,} samples."
        limit = "Intervals over seeds leave out the choice of pool and the attack's noise."
        notes.append(Note(f"{sample} {limit}", caption=sample))
    if pool <= settings.batch_size and not settings.resample:
        notes.append(
            f"Every round has the same {pool} samples, so rewards vary less than usual. "
            "Set resample=true to keep their noise."
        )
    return notes


def _reach(attacker: Attacker) -> list[str]:
    threat = attacker.threat
    notes = []
    if threat.reach == "any" and attacker.victim.answers_splits:
        notes.append(
            "Threat: the clients answer each of their splits as they like. The rounds only send "
            "rows, which can do less. threat.beta plays no part."
        )
    elif attacker.space.clips and not threat.clip:
        notes.append(
            "Threat: any embedding. The model's own clip limits each value. threat.beta plays no "
            "part."
        )
    elif attacker.space.clips:
        notes.append(
            "Threat: any embedding that the server accepts. The server clips each value to its "
            "range on training data, honest clients' too, and these results hold only with that "
            "clip. threat.beta plays no part."
        )
    elif threat.reach == "any":
        notes.append(
            f"Threat: any embedding, with no clip. The rounds search {UNCLIPPED:,} times each "
            "value's range on training data. threat.beta plays no part."
        )
    elif threat.reach == "features":
        notes.append(
            f"Threat: the clients change their categories, and move their other features by up to "
            f"threat.share={threat.share:g} of each one's range. threat.beta plays no part."
        )
    return [*notes, *fixed.notes_on(threat.fixed)]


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
    text = f"As in the E-TS authors' code: {'; '.join(named)}."
    notes: list[str] = [Note(text, PROTOCOL)] if named else []
    if attacker.range == "pool":
        notes.append("The pool's range stands in for each batch's, so that outcomes can be stored.")
    return notes


def _some_embeddings(attacker: Attacker) -> torch.Tensor:
    stride = math.ceil(len(attacker.pool) / PROBED_SAMPLES)
    return attacker.victim.embeddings[attacker.pool[::stride]]


def _top_slopes(attacker: Attacker) -> torch.Tensor | None:
    """The gradient of the winner's lead at some embeddings, or None if autograd finds none."""
    rows = _some_embeddings(attacker).requires_grad_()
    with torch.enable_grad():
        scores = attacker.victim.top(rows.clone())
        lead = margin(scores, scores.argmax(1), targeted=False).sum()
    return torch.autograd.grad(lead, rows, allow_unused=True)[0] if lead.requires_grad else None


def _bottom_has_gradients(attacker: Attacker, client: int) -> bool:
    source = attacker.space.source
    inputs = source.inputs(client, attacker.pool[:2])
    if source.looks_up(client) or not all(values.is_floating_point() for values in inputs):
        return False
    with torch.enable_grad():
        traced = [values.requires_grad_().clone() for values in inputs]
        return source.bottoms[client](*traced).grad_fn is not None


def _skill_at_threshold(attacker: Attacker, comfort: str) -> list[str]:
    """A threshold gives up accuracy on purpose, so recall is compared with the false alarms."""
    positive = attacker.victim.decision.positive
    assert positive is not None
    shares = without_attack(attacker.predictions, attacker.victim.labels, positive)
    if shares["recall"].low > shares["false_alarm_rate"].high:
        return []
    return [
        "At this threshold the model does not clearly flag more of the positives than of the "
        f"others, so {comfort} is no sign of safety. Check positive, threshold and its training."
    ]


def _white_box(attacker: Attacker) -> list[str]:
    if not attacker.attack.white_box:
        return []
    if reason := missing_gradients(attacker):
        raise UserError(reason)
    notes = ["White-box reference: it reads gradients, outside the threat model."]
    if not has_slopes(attacker):
        notes.append("The top's gradients are often 0 or NaN, so the ASR is understated.")
    return notes


def _movement(attacker: Attacker) -> list[str]:
    threat = attacker.threat
    victim = attacker.victim
    arms = attacker.arms
    key = {"bounded": "beta", "features": "share"}.get(threat.reach)
    if key and getattr(threat, key) == 0:
        return [f"threat.{key}=0 allows no movement, so the ASR says nothing about exposure."]
    if not threat.shares_a_range:
        return _constant_clients(attacker)
    clean = _some_embeddings(attacker)
    # One range is shared within an arm, so a lone client is the likeliest to have none.
    count = arms.count if threat.corrupt == 1 else min(arms.count, PROBED_ARMS)
    stuck = np.zeros(count)
    for arm in range(count):
        box = threat.allowance(clean[:, victim.columns(arms.members(arm))])
        stuck[arm] = float(box.stuck.float().mean())
    cause = (
        "The bound ε is β times the range of the corrupted values, and a single value, or several "
        "that are equal, have a range of 0."
    )
    # Equal values come from a dead model, which still runs. Single values never can move.
    widest = max(victim.widths[client] for client in arms.untrusted)
    if threat.corrupt == widest == 1 and (stuck == 1).all():
        raise UserError(
            f"This threat allows no movement, so the ASR would be 0 for any model. {cause} "
            "Raise threat.corrupt, or use threat.range=value or threat.reach=any."
        )
    named = [client_numbers(arms.members(int(arm))) for arm in np.flatnonzero(stuck >= STUCK_SHARE)]
    if not named:
        return []
    listed = ", ".join(name.replace(" ", "+") for name in named[:NAMED_ARMS])
    if len(named) > NAMED_ARMS:
        listed += " and others"
    clients = "clients" if len(named) > 1 or threat.corrupt > 1 else "client"
    return [
        f"Through {clients} {listed} the threat allows no movement for many or all samples, so a "
        f"low ASR there is no sign of safety. {cause}"
    ]


def _constant_clients(attacker: Attacker) -> list[str]:
    space = attacker.space
    if space.threat.reach == "features" or (space.threat.reach == "any" and not space.clips):
        return []
    spans = (space.ranges[1] - space.ranges[0]).split(list(attacker.victim.widths))
    constant = [client for client in attacker.arms.untrusted if not spans[client].any()]
    named = ", ".join(str(client + 1) for client in constant)
    cause = "Their ranges allow no movement, so a low ASR there is no sign of safety."
    return [f"These clients always send the same embedding: {named}. {cause}"] if named else []
