"""Adds the worst case over all arms and attacks, and its certificates, to a run's record."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.errors import UserError
from vfl_repro.evasion import directions
from vfl_repro.evasion.certificates.proofs import Proofs
from vfl_repro.evasion.certificates.tracing import NoBoundError
from vfl_repro.evasion.certifier import Certifier
from vfl_repro.evasion.controls import CERTIFIED, ROBUST, doubts_on_threat
from vfl_repro.evasion.exact.answers import Answers
from vfl_repro.evasion.rounds.attacker import Attacker, check_budget
from vfl_repro.evasion.rounds.cautions import missing_gradients
from vfl_repro.evasion.rounds.metrics import Tally, client_numbers
from vfl_repro.evasion.worst_case import (
    BLACK_BOX,
    OWN,
    Prove,
    Standing,
    Try,
    check_sound,
    study_schedule,
    worst_case,
)
from vfl_repro.records.doubts import doubts_of, doubts_on_classes, withhold
from vfl_repro.records.notes import HINT, Note
from vfl_repro.records.record import Record
from vfl_repro.support.progress import progress

MAX_PAIRS = 2**27  # of an arm and a sample
FEW_ARMS = 10  # with more, the worst case would slow a run that did not ask for it
FEW_PAIRS = 2**18  # for trees, which are solved unasked up to so many
MULTIPLES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)  # of the run's own bound, in the bracket
NOISE_COUNTS = (
    "Against a randomised server every arm and attack is one more draw, so robust_accuracy also "
    "counts the flips of the server's own noise."
)
THESE_WEIGHTS = (
    "A certificate is about these weights: it does not bound a party that cheats in training."
)
NO_ROBUST_ACCURACY = Note(
    "No robust_accuracy: it needs the strongest attacks on every sample through every arm. Set "
    "cross_check=[square], or for an untargeted run measure_arms=true.",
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


def add_worst_case(
    record: Record, attacker: Attacker, tally: Tally, *, measured: bool, class_names: Sequence[str]
) -> None:
    """`measured` says that the run's attack has tried every sample through every arm."""
    settings = attacker.settings
    labels = attacker.victim.labels[attacker.pool]
    right = attacker.predictions[attacker.pool] == labels
    record.metrics |= dict.fromkeys(("robust_accuracy", "certified_accuracy", "asr_bound"))
    _add_recall(record, attacker, class_names)
    certifier = _certifier(record, attacker)
    names = settings.cross_check
    asked = bool(names) or (certifier is not None and settings.measure_arms is not False)
    affordable = bool(settings.measure_arms) or attacker.arms.count <= FEW_ARMS
    complete = asked or (measured and affordable and not attacker.threat.targeted)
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
    doubts = doubts_on_threat(attacker)
    if doubts:
        certifier = None
    answers = _solve_every_arm(attacker, certifier)
    randomised = attacker.server.randomised
    schedule = study_schedule(names, randomised) if complete else [Prove(branch=True)]
    standing = worst_case(attacker, schedule, certifier=certifier, wanted=right, broken=fell)
    if certifier and asked and (standing.proofs or (answers and settings.certify)):
        record.tables["bracket"] = bracket(standing, certifier)
    if not (right & ~standing.fallen).any():  # what is broken stays so, whatever the ranges
        doubts = [replace(doubt, metrics=CERTIFIED) for doubt in doubts if settings.certify]
    doubts += [*standing.doubts, *(standing.doubts_on_trees() if complete else ())]
    withheld = {name for doubt in doubts for name in doubt.metrics}

    shares = {"pool_accuracy": right}
    if complete and "robust_accuracy" not in withheld:
        shares["robust_accuracy"] = right & ~standing.fallen
        every_class = class_names or range(attacker.victim.classes)
        doubts += doubts_on_classes(labels, every_class, ["balanced_robust_accuracy"])
    if certifier and "certified_accuracy" not in withheld:
        if answers:
            _add_exact_asrs(record, answers, fell)
        else:
            _add_asr_bounds(record, standing, certifier, attacker=attacker, fell=fell)
        shares["certified_accuracy"] = standing.certified
        record.notes += [THESE_WEIGHTS, *certifier.notes]
    else:
        record.tables.pop("bracket", None)
    _add_accuracies(record, shares, labels)
    _add_directions(record, shares, attacker)
    withhold(record, doubts)
    if randomised:
        record.notes.append(NOISE_COUNTS)
    counts = {name: int(broken.sum()) for name, broken in standing.broken_by.items()}
    record.details["broken_by"] = dict.fromkeys((OWN, *names), 0) | counts
    if asked or certifier or attacker.witnesses is not None:
        fallen = np.flatnonzero(standing.fallen).tolist()
        arms = {sample: int(standing.broken[:, sample].argmax()) for sample in fallen}
        proved = shares.get("certified_accuracy", np.zeros_like(right))
        record.tables["samples"] = _sample_table(attacker, right, arms, proved)


def _certifier(record: Record, attacker: Attacker) -> Certifier | None:
    settings = attacker.settings
    unasked = (
        attacker.victim.trees is not None
        and settings.measure_arms is not False
        and attacker.arms.count * len(attacker.pool) <= FEW_PAIRS
    )
    try:
        return Certifier(attacker) if settings.certify or unasked else None
    except NoBoundError as error:
        record.notes.append(f"No certificate: there is no bound for {error}.")
        return None


def _solve_every_arm(attacker: Attacker, certifier: Certifier | None) -> Answers | None:
    """For trees, under the run's own goal."""
    if certifier is None or attacker.victim.trees is None:
        return None
    answers = certifier.answers(attacker.threat)
    with progress("Exact answers for every arm", attacker.arms.count) as advance:
        for arm in range(attacker.arms.count):
            answers.solve(arm, np.flatnonzero(attacker.attackable), attacker.witnesses)
            advance()
    return answers


def _add_exact_asrs(record: Record, answers: Answers, fell: np.ndarray) -> None:
    """Each arm's ASR under the best attack that there is. It is a bound where some are open."""
    attacker = answers.attacker
    if answers.doubt or not attacker.attackable.any():
        return
    check_sound(answers.proved, fell, attacker)
    arms = range(attacker.arms.count)
    broken = (answers.broken | fell)[:, attacker.attackable]
    proved = answers.proved[:, attacker.attackable]
    bounds = (~proved).mean(1)
    table = pd.DataFrame(
        {
            "arm": arms,
            "clients": [client_numbers(attacker.arms.members(arm)) for arm in arms],
            "samples": attacker.attackable.sum(),
            "broken": broken.mean(1),
            "undecided": (~broken & ~proved).mean(1),
            "proved": proved.mean(1),
        }
    )
    table = table.sort_values(["proved", "undecided"], ignore_index=True)
    record.tables["exact"] = table
    record.tables["arms"]["asr_bound"] = bounds[record.tables["arms"]["arm"]]
    record.metrics["asr_bound"] = bounds.max()
    worst = table.iloc[0]
    if not worst["undecided"]:
        members = attacker.arms.members(int(worst["arm"]))
        record.metrics["exact_asr"] = worst["broken"]
        record.metrics["exact_clients"] = [member + 1 for member in members]


def _add_accuracies(record: Record, shares: dict[str, np.ndarray], labels: np.ndarray) -> None:
    """Over the pool, and for each class. `shares` has the samples that each metric counts."""
    classes = record.tables["classes"]
    for name, holds in shares.items():
        record.metrics[name] = holds.mean()
        classes[name] = classes["class"].map(pd.Series(holds).groupby(labels).mean())
    if "robust_accuracy" in shares:
        record.metrics["balanced_robust_accuracy"] = classes["robust_accuracy"].mean()


def _add_recall(record: Record, attacker: Attacker, class_names: Sequence[str]) -> None:
    """On the pool, if there is a positive class."""
    positive = attacker.victim.decision.positive
    if positive is None:
        return
    labels = attacker.victim.labels[attacker.pool]
    predictions = attacker.predictions[attacker.pool]
    record.metrics |= dict.fromkeys(metric.name for metric in directions.DIRECTIONS)
    record.metrics |= directions.as_metrics(
        directions.without_attack(predictions, labels, positive)
    )
    withhold(record, directions.doubts_on_positives(predictions, labels, positive, class_names))


def _add_directions(record: Record, shares: dict[str, np.ndarray], attacker: Attacker) -> None:
    """What the attacks and the proofs say of the positives and the negatives."""
    positive = attacker.victim.decision.positive
    if positive is None:
        return
    is_positive = attacker.victim.labels[attacker.pool] == positive
    right = shares["pool_accuracy"]
    counted = {}
    if (stands := shares.get("robust_accuracy")) is not None:
        counted["hidden_rate"] = ~stands[right & is_positive]
        counted["robust_recall"] = stands[is_positive]
        if attacker.victim.classes == 2:
            counted["alarmed_rate"] = ~stands[right & ~is_positive]
    if "certified_accuracy" in shares:
        counted["certified_recall"] = shares["certified_accuracy"][is_positive]
    estimates = {name: directions.share_of(holds) for name, holds in counted.items()}
    withheld = {name for doubt in doubts_of(record) for name in doubt.metrics}
    metrics = directions.as_metrics(estimates)
    record.metrics |= {name: value for name, value in metrics.items() if name not in withheld}


def bracket(main: Standing, certifier: Certifier) -> pd.DataFrame:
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
                [Try(["white_box" if main.has_gradients else "square"]), Prove(branch=True)],
                certifier=certifier,
                threat=replace(threat, **change),
                wanted=right & ~settled,
                witnessed=size < own,
            )
            # A proof at another size was contradicted, so those that spared attacks here may be.
            if standing.doubts and not main.doubts:
                main.doubts.append(replace(standing.doubts[0], metrics=ROBUST + CERTIFIED))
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
    record: Record,
    standing: Standing,
    certifier: Certifier,
    *,
    attacker: Attacker,
    fell: np.ndarray,
) -> None:
    """`fell` is (arms, samples): where the run's own attack reached its goal."""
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
