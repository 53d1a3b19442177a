"""The audit's checks: at the cut layer, with one training for many parties, and of membership."""

from dataclasses import replace
from functools import partial

import numpy as np

from vfl_repro.analysis.statistics import auc_interval, exact_share
from vfl_repro.federation.batches import widths
from vfl_repro.federation.check import NOTABLE, Examination, Finding, balanced_accuracy
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.inference.membership.attack import FALSE_POSITIVES
from vfl_repro.inference.membership.leak import NOTABLE_RATE, RATES, Membership
from vfl_repro.inference.recorded.belonging import belonging_of
from vfl_repro.inference.recorded.training import RecordedTraining
from vfl_repro.inference.run import Inference, attacks_on_training
from vfl_repro.inference.study import REFERENCE_PAIRS
from vfl_repro.inference.trial import TapedTraining, Trial
from vfl_repro.records.doubts import doubts_of
from vfl_repro.records.record import Record
from vfl_repro.support import cache
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.runtime import full_precision, seeded

TAPED_BYTES = 2**30  # in one training; more parties than fit take another
NAMED_COLUMNS = 3
NOT_RECORDED = "Measured on a retraining here, not on a recording of your own training."

Measured = tuple[Trial, Record, list[str]]  # with sentences on which training it is


def measure_cut_layer(secret: str, examination: Examination, party: int) -> Finding:
    inference = Inference(
        secret, party + 1, attacks_on_training(secret), examination.defense, seed=examination.seed
    )
    measure = _retrained if examination.recording is None else _recorded
    trial, record, notes = measure(inference, examination, party)
    finding = partial(Finding, metrics=record.metrics, doubts=doubts_of(record))
    if (scores := trial.test_scores()) is not None:
        right = examination.subject.decision.of_array(scores) == trial.data.test.labels
        balanced = balanced_accuracy(right, trial.data.test.labels)
        finding = partial(finding, accuracy=right.mean(), balanced_accuracy=balanced)
    if secret == "labels":
        found = _of_labels(finding, record, np.bincount(trial.data.train.labels))
    else:
        found = _of_features(finding, record)
    return replace(found, notes=[*found.notes, *notes])


def _retrained(inference: Inference, examination: Examination, party: int) -> Measured:
    data = examination.subject.data
    model = examination.defense.scheduled(examination.subject.fresh(), data)
    inference.check(data, party)
    taped = _taped_with(party, model, examination)
    training = partial(_listen, inference.secret, model, examination, taped)
    trial = examination.shared(taped, training).of(party)
    record = inference.or_as_deployed(inference.measure(trial, model), examination.subject)
    return trial, record, [NOT_RECORDED]


def _recorded(inference: Inference, examination: Examination, party: int) -> Measured:
    assert examination.recording is not None
    find = partial(belonging_of, examination.recording, examination.subject)
    belonging = examination.shared("belonging", find)
    of_labels = inference.secret == "labels"
    trial = RecordedTraining(belonging, party, of_labels, examination.seed, curves=False)
    return trial, inference.measure_recorded(trial), trial.notes()


def _taped_with(party: int, model: TrainedModel, examination: Examination) -> tuple[int, ...]:
    """The parties whose tapes are recorded in the same training as this one's."""
    data = examination.subject.data
    with seeded(0):
        widest = max(widths(model.build(data), data.train))
    tape_bytes = 4 * model.epochs_for(data) * len(data.train) * (widest + 1)
    together = max(1, TAPED_BYTES // tape_bytes)
    first = examination.parties.index(party) // together * together
    return tuple(examination.parties[first : first + together])


def _listen(
    secret: str, model: TrainedModel, examination: Examination, parties: tuple[int, ...]
) -> TapedTraining:
    checkpoint = None
    if examination.key:
        checkpoint = Checkpoint(cache.entry("checkpoints", cache.digest(examination.key, parties)))
    with full_precision():
        trial = TapedTraining(
            model,
            examination.subject.data,
            examination.defense,
            party=parties[0],
            gradients=secret == "labels",
            seed=examination.seed,
            device=examination.subject.device,
            checkpoint=checkpoint,
            others=parties[1:],
            curves=False,
        )
    if checkpoint:
        checkpoint.remove()
    return trial


def _of_labels(finding: partial[Finding], record: Record, counts: np.ndarray) -> Finding:
    metrics = record.metrics
    rows = int(counts.sum())
    if "leak_auc" in metrics:
        metric = "leak_auc"
        estimate = auc_interval(metrics["attack_auc"], *counts)
    else:
        metric = "leak_accuracy"
        estimate = exact_share(metrics["attack_accuracy"] * rows, rows)
    notes = []
    if metrics["epsilon"] is not None:
        notes.append(
            f"Each label has differential privacy with ε = {metrics['epsilon']:g}. That covers all "
            "the rows that belong together, and grows with their number."
        )
    return finding(
        metric=metric,
        **estimate._asdict(),
        baseline=metrics[f"{metric}_baseline"],
        samples=rows,
        notes=notes,
    )


def _of_features(finding: partial[Finding], record: Record) -> Finding:
    value = float(record.tables["attacks"]["r2"].max())  # leak_r2 may be withheld
    low, _, high = sorted([value, *record.details["r2_interval"]])
    columns = record.tables["columns"].dropna(subset="r2")
    notes = []
    if len(columns) > 1:
        worst = columns.nlargest(NAMED_COLUMNS, "r2")
        named = (f"{row.column} ({row.r2:.0%})" for row in worst.itertuples())
        notes.append(f"The most exposed columns are {', '.join(named)}.")
    if record.details.get("as_deployed"):
        notes.append("This is of your own weights, which leak more than a fresh training.")
    return finding(
        metric="leak_r2",
        value=value,
        low=low,
        high=high,
        # A decoder that does worse than the mean is no baseline.
        baseline=max(0.0, record.metrics["baseline_r2"]),
        samples=record.details["scored_rows"],
        notes=notes,
    )


def measure_membership(examination: Examination) -> Finding:
    membership = Membership(examination.subject, examination.defense, examination.seed)
    members, outsiders = membership.rows
    finding = partial(
        Finding,
        metric="leak_tpr",
        samples=len(members),
        notable=NOTABLE_RATE,
        of_given_weights=membership.of_given_weights,
    )
    if doubt := membership.doubt_on_rows():  # then no training could bound the rate
        return finding(value=1.0, low=0.0, high=1.0, baseline=FALSE_POSITIVES, doubts=[doubt])
    record = membership.run(pairs=1)
    # One pair shows whether there is a signal, but may find only a third of the members.
    auc = auc_interval(record.tables["attacks"]["auc"].max(), len(members), len(outsiders))
    if auc.low > 0.5 + NOTABLE:
        record = membership.run(REFERENCE_PAIRS)
    attacks = record.tables["attacks"]
    return finding(
        value=attacks["tpr"].max(),
        low=record.metrics["leak_tpr_low"],
        high=attacks["tpr_high"].max(),
        baseline=record.details["control_tpr"],
        metrics={"baseline_tpr": record.metrics["baseline_tpr"]},
        # The audit's leak_auc is that of the labels.
        doubts=[replace(doubt, metrics=RATES) for doubt in doubts_of(record)],
        accuracy=record.metrics["clean_accuracy"],
        balanced_accuracy=record.metrics["balanced_accuracy"],
        notes=["This is of your own weights."] if membership.of_given_weights else [],
    )
