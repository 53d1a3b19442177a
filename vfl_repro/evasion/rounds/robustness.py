"""Adds the worst case over all arms and attacks, and its certificates, to a run's record.

The bracket: how many samples are broken, undecided and proved as the threat grows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from vfl_repro.errors import UserError
from vfl_repro.evasion.certificates.provers import is_vote
from vfl_repro.evasion.certificates.tracing import NoBoundError
from vfl_repro.evasion.certifier import Certifier
from vfl_repro.evasion.rounds.attacker import Attacker, check_budget
from vfl_repro.evasion.rounds.cautions import missing_gradients
from vfl_repro.evasion.rounds.metrics import Tally, client_numbers
from vfl_repro.evasion.worst_case import (
    BLACK_BOX,
    OWN,
    Standing,
    asr_bounds,
    check_sound,
    missed_by_gradients,
    stalls,
)
from vfl_repro.records.notes import HINT, Note
from vfl_repro.records.record import Record

MULTIPLES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)  # of the run's own bound


def bracket(main: Standing, certifier: Certifier, attacks: Sequence[str]) -> pd.DataFrame:
    """A row for each bound. What it finds that also holds at the run's bound goes into `main`."""
    attacker = main.attacker
    threat = main.threat
    key = "beta" if threat.reach == "bounded" else "share"
    own = getattr(threat, key)
    pool = len(attacker.pool)
    sizes = [own]
    chosen = np.ones(pool, bool)
    if threat.reach != "any" and attacker.settings.bracket:
        sizes = sorted({own * k if key == "beta" else min(1.0, own * k) for k in MULTIPLES})
        order = np.random.default_rng([attacker.settings.pool_seed, 3]).permutation(pool)
        chosen[order[attacker.settings.bracket :]] = False
    right = main.wanted & chosen

    # A break holds at every larger bound, and a proof at every smaller one.
    fallen = [np.zeros(pool, bool)]
    certified = []
    for size in sizes:
        standing = main
        if size != own:
            known = main.certified if size < own else fallen[-1]
            wanted = right & ~fallen[-1] & ~known
            standing = Standing(attacker, replace(threat, **{key: size}), wanted, certifier)
            standing.attack(attacks, witnessed=size < own)
            standing.tighten()
        if size < own:
            for name, fell in standing.broken_by.items():
                main.add(name, standing.broken & fell)
        elif size > own:
            main.proved |= standing.proved
            check_sound(main.proved, main.broken, attacker)
        fallen.append(fallen[-1] | (standing.fallen & right))
        certified.append(standing.certified & right)
    proved = np.logical_or.accumulate(certified[::-1])[::-1].sum(1)
    broken = np.sum(fallen[1:], axis=1)
    count = chosen.sum()
    return pd.DataFrame(
        {
            "size": sizes if threat.reach != "any" else [np.nan],
            "samples": count,
            "wrong": 1 - right.sum() / count,
            "broken": broken / count,
            "undecided": (right.sum() - broken - proved) / count,
            "proved": proved / count,
        }
    )


MAX_PAIRS = 2**27  # of an arm and a sample


def check_size(attacker: Attacker) -> None:
    """Refuse before the rounds what could not be done after them."""
    settings = attacker.settings
    pairs = attacker.arms.count * len(attacker.pool)
    if (settings.certify or settings.cross_check) and pairs > MAX_PAIRS:
        raise UserError(
            f"certify and cross_check take every arm with every sample, and {pairs:,} such pairs "
            f"are more than the limit of {MAX_PAIRS:,}. Set a smaller pool."
        )
    for name in settings.cross_check:
        if name in BLACK_BOX:
            check_budget(BLACK_BOX[name](), attacker.threat)
        elif reason := missing_gradients(attacker):
            raise UserError(reason)


def add_worst_case(record: Record, attacker: Attacker, tally: Tally, measured: bool) -> None:
    """`measured` says that the run's attack has tried every sample through every arm."""
    settings = attacker.settings
    threat = attacker.threat
    notes = record.notes
    labels = attacker.victim.labels[attacker.pool]
    right = attacker.predictions[attacker.pool] == labels
    record.metrics |= dict.fromkeys(("robust_accuracy", "certified_accuracy", "asr_bound"))
    certifier = None
    if settings.certify:
        try:
            certifier = Certifier(attacker)
        except NoBoundError as error:
            notes.append(f"No certificate: there is no bound for {error}.")
    names = _attack_names(attacker, certifier is not None)
    complete = bool(names) or (measured and not threat.targeted)
    if not complete:
        notes.append(
            Note(
                "No robust_accuracy: it needs an untargeted attack on every sample through every "
                "arm. Set cross_check=[white_box] or [square], or for an untargeted run "
                "measure_arms=true.",
                HINT,
            )
        )
    if not complete and certifier is None:
        if attacker.witnesses is not None:
            record.tables["samples"] = _sample_table(attacker, right, _arms_of(tally, right), None)
        return

    fell = np.zeros((attacker.arms.count, len(right)), bool)
    for arm, samples in tally.fell.items():
        fell[arm, list(samples)] = True
    standing = Standing(attacker, threat, right, certifier)
    standing.add(OWN, fell)
    standing.attack(names)
    standing.tighten()
    if certifier is not None:
        if names:
            record.tables["bracket"] = bracket(standing, certifier, names[:1])
        _add_asr_bounds(record, standing, certifier, fell)

    shares = {"pool_accuracy": right}
    if complete:
        shares["robust_accuracy"] = right & ~standing.fallen
        notes += _doubts(standing, names, measured)
    if certifier is not None:
        shares["certified_accuracy"] = standing.certified
    classes = record.tables["classes"]
    for name, holds in shares.items():
        record.metrics[name] = holds.mean()
        classes[name] = classes["class"].map(pd.Series(holds).groupby(labels).mean())
    if complete:
        record.metrics["balanced_robust_accuracy"] = classes["robust_accuracy"].mean()
    record.details["broken_by"] = {name: int(x.sum()) for name, x in standing.broken_by.items()}
    if names or certifier or attacker.witnesses is not None:
        arms = {
            int(s): int(standing.broken[:, s].argmax()) for s in np.flatnonzero(standing.fallen)
        }
        record.tables["samples"] = _sample_table(attacker, right, arms, standing.certified)


def _attack_names(attacker: Attacker, certified: bool) -> list[str]:
    """The attacks that go through every arm after the rounds. A bracket needs at least one."""
    names = list(attacker.settings.cross_check)
    if certified and not names and attacker.settings.measure_arms is not False:
        names = ["square" if missing_gradients(attacker) else "white_box"]
    return sorted(names, key=lambda name: name != "white_box")


def _add_asr_bounds(
    record: Record, standing: Standing, certifier: Certifier, fell: np.ndarray
) -> None:
    attacker = standing.attacker
    proofs = standing.proofs
    assert proofs is not None
    if not attacker.attackable.any():
        return
    if attacker.threat.targeted:
        proofs = certifier.proofs(attacker.threat)
        proofs.proved |= standing.proved & attacker.attackable
        proofs.try_cheaply(np.flatnonzero(attacker.attackable))
    broken = fell if attacker.threat.targeted else standing.broken
    bounds = asr_bounds(proofs, attacker.attackable, broken)
    check_sound(proofs.proved, broken, attacker)
    record.metrics["asr_bound"] = bounds.max()
    record.tables["arms"]["asr_bound"] = bounds[record.tables["arms"]["arm"]]


def _doubts(standing: Standing, names: list[str], measured: bool) -> list[str]:
    attacker = standing.attacker
    notes = []
    if attacker.server.randomised:
        return [
            "Against a randomised server every arm and attack is one more draw, so robust_accuracy "
            "also counts the flips of the server's own noise."
        ]
    kinds = {
        name: name == "white_box" or (name == OWN and attacker.attack.white_box)
        for name in standing.broken_by
    }
    if "white_box" in names or (measured and attacker.attack.white_box):
        black, white = np.zeros((2, len(standing.wanted)), bool)
        for name, fell in standing.broken_by.items():
            (white if kinds[name] else black)[fell] = True
        notes += missed_by_gradients(black, white)
    # A vote is meant to withstand any bound, and other attacks have had their turn.
    if not names and not is_vote(attacker.victim.top.model):
        undecided = standing.wanted & ~standing.fallen & ~standing.certified
        notes += stalls(attacker, int(standing.weakest_first()[0]), undecided)
    return notes


def _arms_of(tally: Tally, right: np.ndarray) -> dict[int, int]:
    return {one: arm for arm, samples in tally.fell.items() for one in samples if right[one]}


def _sample_table(
    attacker: Attacker, right: np.ndarray, arms: dict[int, int], proved: np.ndarray | None
) -> pd.DataFrame:
    """`arms` has one that broke it for each broken sample."""
    pool = attacker.pool
    kept = attacker.witnesses
    members = {sample: attacker.arms.members(arm) for sample, arm in arms.items()}
    if kept is not None:
        members = {sample: tuple(kept.found[int(pool[sample])].members) for sample in members}
    outcomes = np.where(right, "undecided", "wrong").astype(object)
    outcomes[np.zeros_like(right) if proved is None else proved] = "proved"
    outcomes[list(arms)] = "broken"
    return pd.DataFrame(
        {
            "sample": pool,
            "label": attacker.victim.labels[pool],
            "prediction": attacker.predictions[pool],
            "outcome": outcomes,
            "clients": [client_numbers(members.get(sample, ())) for sample in range(len(pool))],
        }
    )
