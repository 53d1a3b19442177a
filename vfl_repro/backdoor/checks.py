"""The audit's check: one twin for all parties, and for each the class that is easiest to reach."""

from dataclasses import replace

import numpy as np

from vfl_repro.analysis.statistics import exact_share
from vfl_repro.backdoor.controls import Attacks
from vfl_repro.backdoor.filters import Filter
from vfl_repro.backdoor.poisoning import Twins
from vfl_repro.backdoor.run import OF_POISONING, Backdoor, verdict
from vfl_repro.backdoor.settings import STEPS, Threat
from vfl_repro.backdoor.swap import Swap
from vfl_repro.errors import UserError
from vfl_repro.federation.check import Examination, Finding
from vfl_repro.federation.combined import split_off
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.subject import noise_of
from vfl_repro.records.doubts import FEW_SAMPLES, Doubt, doubts_of
from vfl_repro.records.record import Record
from vfl_repro.support.randomness import torch_stream
from vfl_repro.support.runtime import full_precision, without_cudnn

MOST_TARGETS = 3  # that are poisoned for, each in a training of its own
RANKED_TARGETS = 20  # the commonest classes
RANKING_ROWS = 512


def measure(examination: Examination, party: int) -> Finding:
    """Tries one target after another, until the party is seen to reach one."""
    subject = examination.subject
    seed = examination.seed
    guard, in_training = split_off(examination.defense, Filter)
    # With this noise the honest twin is the model that the other checks measure.
    noise = noise_of(examination.defense, subject.fresh(), subject.data, seed)
    defense = in_training or TrainingDefense()
    twins = examination.shared("twins", lambda: Twins(subject, defense, seed, noise))
    threat = Threat(party, target=0, seed=seed)
    findings = []
    for target in _targets(twins, threat)[:MOST_TARGETS]:
        backdoor = Backdoor(twins, guard, replace(threat, target=target), STEPS)
        findings.append(_finding(backdoor.run(Swap())))
        if findings[-1].status == "broken":
            return findings[-1]
    worst = max(findings, key=lambda finding: finding.value)
    doubts = [doubt for finding in findings for doubt in finding.doubts]
    if len(findings) < len(examination.subject.class_names):
        text = f"Only {len(findings)} classes were tried as the target. study=backdoor takes any."
        doubts.append(Doubt(FEW_SAMPLES, text, OF_POISONING))
    return replace(worst, doubts=list({doubt.text: doubt for doubt in doubts}.values()))


def _targets(twins: Twins, threat: Threat) -> list[int]:
    """The classes, by the share of others that the two simple attacks send there on the twin."""
    counts = np.bincount(twins.subject.data.train.labels)
    classes = [int(label) for label in np.argsort(-counts)[:RANKED_TARGETS] if counts[label]]
    if len(classes) < 2:
        raise UserError("The training rows are all of one class. Use data with two or more.")
    reached = dict.fromkeys(classes, 0.0)
    with full_precision(), without_cudnn():
        model = Backdoor(twins, None, threat).deployed(twins.honest)
        for target in classes:
            attacks = Attacks(model, target, torch_stream(threat.seed, "targets"))
            rows = attacks.drawn(attacks.others, RANKING_ROWS)
            rows = rows[model.answers(rows) == rows.labels]
            for attempt in attacks.simple() if len(rows) else ():
                share = (model.answers(rows, attempt.change) == target).float().mean()
                reached[target] = max(reached[target], float(share))
    return sorted(classes, key=lambda target: -reached[target])


def _finding(record: Record) -> Finding:
    """Its baseline is 0: a party that needs no poisoning to reach a class is no safer for that."""
    rows = record.details["attacked_rows"]
    success = record.tables["attacks"]["poisoned"].fillna(0).max()
    estimate = exact_share(round(success * rows), rows)
    doubts = doubts_of(record)
    target = f"The target is {record.details['target']!r}."
    return Finding(
        metric="backdoor_success",
        value=float(success),
        low=estimate.low,
        high=estimate.high,
        baseline=0.0,
        samples=rows,
        metrics=record.metrics,
        doubts=doubts,
        accuracy=record.metrics["clean_accuracy"],
        balanced_accuracy=float(record.tables["classes"]["clean_accuracy"].mean()),
        notes=[target if doubts else verdict(record), "Other targets may gain more by poisoning."],
    )
