"""The audit's checks at the cut layer: the default attacks, with one training for many parties."""

from functools import partial

import numpy as np

from vfl_repro.analysis.statistics import auc_interval, exact_share
from vfl_repro.federation.batches import widths
from vfl_repro.federation.check import Examination, Finding, balanced_accuracy
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.inference.run import Inference, default_attacks
from vfl_repro.inference.trial import TapedTraining
from vfl_repro.records.doubts import doubts_of
from vfl_repro.records.record import Record
from vfl_repro.support import cache
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.runtime import full_precision, seeded

TAPED_BYTES = 2**30  # in one training; more parties than fit take another
NAMED_COLUMNS = 3


def measure_cut_layer(secret: str, examination: Examination, party: int) -> Finding:
    data = examination.subject.data
    model = examination.defense.scheduled(examination.subject.fresh(), data)
    inference = Inference(
        secret, party + 1, default_attacks(secret), examination.defense, seed=examination.seed
    )
    inference.check(data, party)
    taped = _taped_with(party, model, examination)
    training = partial(_listen, secret, model, examination, taped)
    trial = examination.shared(taped, training).of(party)
    record = inference.or_as_deployed(inference.measure(trial, model), examination.subject)
    right = trial.test_scores().argmax(1) == data.test.labels
    finding = partial(
        Finding,
        metrics=record.metrics,
        doubts=doubts_of(record),
        accuracy=right.mean(),
        balanced_accuracy=balanced_accuracy(right, data.test.labels),
    )
    if secret == "labels":
        return _of_labels(finding, record, np.bincount(data.train.labels))
    return _of_features(finding, record)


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
    value = record.metrics["leak_r2"]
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
