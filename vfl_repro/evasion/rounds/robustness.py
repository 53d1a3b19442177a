"""Adds the worst case over all arms and attacks, and its certificates, to a run's record."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.errors import UserError
from vfl_repro.evasion.certificates.proofs import Proofs
from vfl_repro.evasion.certificates.provers import is_vote
from vfl_repro.evasion.certificates.tracing import NoBoundError
from vfl_repro.evasion.certifier import Certifier
from vfl_repro.evasion.rounds.attacker import Attacker, check_budget
from vfl_repro.evasion.rounds.cautions import gradients_look_masked, missing_gradients
from vfl_repro.evasion.rounds.metrics import Tally, client_numbers
from vfl_repro.evasion.worst_case import (
    BLACK_BOX,
    OWN,
    Standing,
    check_sound,
    study_schedule,
    worst_case,
)
from vfl_repro.records.notes import HINT, Note
from vfl_repro.records.record import Record

MAX_PAIRS = 2**27  # of an arm and a sample
MULTIPLES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)  # of the run's own bound, in the bracket
# With a huge bound, an attack that works breaks nearly all that withstood it.
GROWN_BETA = 100.0
GROWN_SAMPLES = 32
GROWN_ASR = 0.9
NO_ROBUST_ACCURACY = Note(
    "No robust_accuracy: it needs an untargeted attack on every sample through every arm. Set "
    "cross_check=[white_box] or [square], or for an untargeted run measure_arms=true.",
    HINT,
)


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
    right = attacker.predictions[attacker.pool] == attacker.victim.labels[attacker.pool]
    record.metrics |= dict.fromkeys(("robust_accuracy", "certified_accuracy", "asr_bound"))
    certifier = None
    if attacker.settings.certify:
        try:
            certifier = Certifier(attacker)
        except NoBoundError as error:
            record.notes.append(f"No certificate: there is no bound for {error}.")
    names = _attack_names(attacker, certified=certifier is not None)
    complete = bool(names) or (measured and not attacker.threat.targeted)
    if not complete:
        record.notes.append(NO_ROBUST_ACCURACY)
    if not complete and certifier is None:
        if attacker.witnesses is not None:
            arms = _arms_in_rounds(tally, right)
            record.tables["samples"] = _sample_table(attacker, right, arms, np.zeros_like(right))
        return

    fell = np.zeros((attacker.arms.count, len(right)), bool)
    for arm, samples in tally.fell.items():
        fell[arm, list(samples)] = True
    schedule = study_schedule(names)
    standing = worst_case(attacker, schedule, certifier=certifier, wanted=right, broken=fell)
    if certifier is not None:
        if names:
            record.tables["bracket"] = bracket(standing, certifier, names[:1])
        _add_asr_bounds(record, standing, certifier, fell)

    _add_accuracies(record, standing, complete)
    if complete:
        record.notes.extend(_doubts(standing, names, measured))
    counts = {name: int(broken.sum()) for name, broken in standing.broken_by.items()}
    record.details["broken_by"] = {name: counts.get(name, 0) for name in (OWN, *names)}
    if names or certifier or attacker.witnesses is not None:
        fallen = np.flatnonzero(standing.fallen).tolist()
        arms = {sample: int(standing.broken[:, sample].argmax()) for sample in fallen}
        record.tables["samples"] = _sample_table(attacker, right, arms, standing.certified)


def _attack_names(attacker: Attacker, certified: bool) -> list[str]:
    """The attacks that go through every arm after the rounds. A bracket needs at least one."""
    names: list[str] = list(attacker.settings.cross_check)
    if certified and not names and attacker.settings.measure_arms is not False:
        names = ["square" if missing_gradients(attacker) else "white_box"]
    return sorted(names, key=lambda name: name != "white_box")


def _add_accuracies(record: Record, standing: Standing, complete: bool) -> None:
    """Over the pool, and for each class. If `complete`, an attack has tried every pair."""
    attacker = standing.attacker
    labels = attacker.victim.labels[attacker.pool]
    shares = {"pool_accuracy": standing.wanted}
    if complete:
        shares["robust_accuracy"] = standing.wanted & ~standing.fallen
    if standing.proofs is not None:
        shares["certified_accuracy"] = standing.certified
    classes = record.tables["classes"]
    for name, holds in shares.items():
        record.metrics[name] = holds.mean()
        classes[name] = classes["class"].map(pd.Series(holds).groupby(labels).mean())
    if complete:
        record.metrics["balanced_robust_accuracy"] = classes["robust_accuracy"].mean()


def bracket(main: Standing, certifier: Certifier, attacks: Sequence[str]) -> pd.DataFrame:
    """How many samples are broken, undecided and proved as the threat grows: a row for each size.

    What it finds that also holds at the run's own size goes into `main`.
    """
    attacker = main.attacker
    threat = main.threat
    key = "beta" if threat.reach == "bounded" else "share"
    own = getattr(threat, key)
    pool = len(attacker.pool)
    sizes = [own]
    chosen = np.ones(pool, bool)
    if threat.reach != "any" and attacker.settings.bracket:
        largest = np.inf if key == "beta" else 1.0
        sizes = sorted({min(largest, own * multiple) for multiple in MULTIPLES})
        order = np.random.default_rng([attacker.settings.pool_seed, 3]).permutation(pool)
        chosen[order[attacker.settings.bracket :]] = False
    right = main.wanted & chosen

    # A break holds at every larger size, and a proof at every smaller one.
    fallen = [np.zeros(pool, bool)]
    certified = []
    for size in sizes:
        standing = main
        if size != own:
            settled = fallen[-1] | main.certified if size < own else fallen[-1]
            change: dict[str, Any] = {key: size}
            standing = worst_case(
                attacker,
                study_schedule(attacks),
                certifier=certifier,
                threat=replace(threat, **change),
                wanted=right & ~settled,
                witnessed=size < own,
            )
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


def _add_asr_bounds(
    record: Record, standing: Standing, certifier: Certifier, fell: np.ndarray
) -> None:
    """`fell` is (arms, samples): where the run's own attack reached its goal."""
    attacker = standing.attacker
    if not attacker.attackable.any():
        return
    proofs = standing.proofs
    broken = standing.broken
    if attacker.threat.targeted:
        proofs = certifier.proofs(attacker.threat)
        proofs.proved |= standing.proved & attacker.attackable
        proofs.try_cheaply(np.flatnonzero(attacker.attackable))
        broken = fell
    assert proofs is not None
    bounds = _asr_bounds(proofs, attacker.attackable, broken)
    check_sound(proofs.proved, broken, attacker)
    record.metrics["asr_bound"] = bounds.max()
    record.tables["arms"]["asr_bound"] = bounds[record.tables["arms"]["arm"]]


def _asr_bounds(proofs: Proofs, attackable: np.ndarray, broken: np.ndarray) -> np.ndarray:
    """Each arm's share that is not proved. Only those that may be the highest are tightened."""
    highest = 0.0
    for arm in np.argsort(proofs.proved[:, attackable].sum(1), kind="stable").tolist():
        if 1 - proofs.proved[arm, attackable].mean() > highest:
            proofs.tighten(arm, np.flatnonzero(attackable & ~broken[arm]))
            highest = max(highest, 1 - proofs.proved[arm, attackable].mean())
    return (~proofs.proved[:, attackable]).mean(1)


def _doubts(standing: Standing, names: list[str], measured: bool) -> list[str]:
    """Notes on why `robust_accuracy` may be off."""
    attacker = standing.attacker
    if attacker.server.randomised:
        return [
            "Against a randomised server every arm and attack is one more draw, so robust_accuracy "
            "also counts the flips of the server's own noise."
        ]
    notes = []
    if "white_box" in names or (measured and attacker.attack.white_box):
        notes += _missed_by_gradients(standing)
    # A vote is meant to withstand any bound, and other attacks have had their turn.
    if not names and not is_vote(attacker.victim.top.model):
        notes += _stalls(standing)
    return notes


def _missed_by_gradients(standing: Standing) -> list[str]:
    by_gradients = np.zeros_like(standing.wanted)
    for name, fell in standing.broken_by.items():
        if name == "white_box" or (name == OWN and standing.attacker.attack.white_box):
            by_gradients |= fell
    missed = int((standing.fallen & ~by_gradients).sum())
    if not gradients_look_masked(missed, int(standing.fallen.sum())):
        return []
    return [
        f"Masked gradients? Black-box attacks broke {missed:,} samples that the white-box attack "
        "did not, so a stronger attack may break more. Rely on certified_accuracy."
    ]


def _stalls(standing: Standing) -> list[str]:
    """A note if the undecided samples withstand the run's attack even with a huge bound."""
    attacker = standing.attacker
    threat = standing.threat
    samples = np.flatnonzero(standing.open.any(0))[:GROWN_SAMPLES]
    if threat.reach != "bounded" or threat.clamp or not len(samples):
        return []
    grown = replace(threat, beta=max(GROWN_BETA, threat.beta))
    arm = int(standing.weakest_first()[0])
    fell = attacker.variant(attacker.attack, grown, witnessed=False).outcomes(arm, samples).success
    if fell.mean() >= GROWN_ASR:
        return []
    return [
        f"Masked gradients? With threat.beta={grown.beta:g} the attack breaks only {fell.sum()} of "
        f"{len(samples)} samples that withstood it, so it may be giving up early, and "
        "robust_accuracy may be too high. Add cross_check=[white_box,square], or certify=true."
    ]


def _arms_in_rounds(tally: Tally, right: np.ndarray) -> dict[int, int]:
    """For each correct sample that fell in the rounds, an arm that broke it."""
    return {sample: arm for arm, fell in tally.fell.items() for sample in fell if right[sample]}


def _sample_table(
    attacker: Attacker, right: np.ndarray, arms: dict[int, int], proved: np.ndarray
) -> pd.DataFrame:
    """A row for each sample of the pool. `arms` has, for each broken one, an arm that broke it."""
    pool = attacker.pool
    members = {sample: attacker.arms.members(arm) for sample, arm in arms.items()}
    if attacker.witnesses is not None:  # name the clients whose inputs the evidence holds
        found = attacker.witnesses.found
        members = {sample: tuple(found[int(pool[sample])].members) for sample in arms}
    outcomes = np.where(right, "undecided", "wrong").astype(object)
    outcomes[proved] = "proved"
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
