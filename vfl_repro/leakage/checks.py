"""The audit's check of the weights' gradients. One run of the attack scores every party."""

from functools import partial

import numpy as np

from vfl_repro.analysis.statistics import exact_share
from vfl_repro.federation.check import NOTABLE, Examination, Finding, balanced_accuracy
from vfl_repro.federation.combined import split_off
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.subject import Subject, noise_of
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.solve import Solve
from vfl_repro.leakage.study import CHECKED_BATCH, LeakageStudy
from vfl_repro.records.declaration import Context
from vfl_repro.records.doubts import BEATEN, DOUBT, NO_SIGNAL, Doubt
from vfl_repro.records.notes import as_note
from vfl_repro.records.record import Record
from vfl_repro.records.tracking import Tracker

ROWS = 128  # that are private


def measure_gradients(examination: Examination, party: int) -> Finding:
    record, right = examination.shared("attack", partial(_attack, examination))
    data = examination.subject.data
    rows = min(ROWS, len(data.train))
    scores = record.tables["parties"].iloc[party]
    found = float(scores.get("attack_cell_accuracy", scores["cell_accuracy"]))
    baseline = float(scores["baseline_cell_accuracy"])
    # The record's own doubts are about all the parties together.
    notes = [note for note in record.details["findings"] if as_note(note).kind != DOUBT]
    doubts = _doubts(record, found)
    applied, others = split_off(examination.defense, GradientDefense)
    if others and type(others) is not TrainingDefense:
        left_out = others.title if applied else "the defence"
        notes.append(f"It is measured without {left_out}, which is meant for other messages.")
        if applied and not doubts and found < 1 - NOTABLE:
            text = f"Under {left_out} the gradients are others, and may give more away."
            doubts.append(Doubt(NO_SIGNAL, text, ["cell_accuracy", "exact_share"]))
    # The cells of a row fall together, so each row counts as one trial.
    estimate = exact_share(found * rows, rows)
    return Finding(
        metric="cell_accuracy",
        **estimate._asdict(),
        baseline=baseline,
        samples=rows,
        metrics={"baseline_cell_accuracy": baseline, "exact_share": record.metrics["exact_share"]},
        doubts=doubts,
        accuracy=right.mean(),
        balanced_accuracy=balanced_accuracy(right, data.test.labels),
        notes=notes,
    )


def _doubts(record: Record, found: float) -> list[Doubt]:
    """Why a server may recover more than the share of a party's cells that was `found`."""
    metrics = record.metrics
    if metrics["exact_share"] == 1:
        return []
    touched = ["cell_accuracy", "exact_share"]
    if found > 1 - NOTABLE:
        touched.remove("cell_accuracy")  # it cannot be notably higher
    anchored = metrics.get("anchored_cell_accuracy") or 0
    if anchored > found + NOTABLE:
        text = f"A server that knew the columns' offsets would recover {anchored:.0%} of the cells."
        return [Doubt(BEATEN, text, touched, anchored)]
    if not record.details["conclusive"]:
        text = (
            f"The attack recovers {found:.0%} of the cells, but cannot confirm its rows. A better "
            "attack, or a server that watches for longer, may recover more."
        )
        return [Doubt(NO_SIGNAL, text, touched)]
    if metrics["hidden_offsets"]:
        text = "A server that knew the offsets that batch norm hides would come nearer still."
        # If there is an anchored share of cells, it has just shown that theirs stands.
        return [Doubt(BEATEN, text, ["exact_share"] if anchored else touched)]
    return []


def _attack(examination: Examination) -> tuple[Record, np.ndarray]:
    """The attack's record, and which test rows a model trained under the defence gets right."""
    subject = examination.subject
    data = subject.data
    model = examination.defense.scheduled(subject.fresh(), data)
    defense, _ = split_off(examination.defense, GradientDefense)
    rows = min(ROWS, len(data.train))
    study = LeakageStudy(
        inversion=Solve(),
        defense=defense,
        images=rows,
        batch_size=min(CHECKED_BATCH, rows),
        peer=False,
        seed=examination.seed,
    )
    record = study.run(Subject(model, data, subject.device), Context(Tracker()))
    if defense is None:
        trained = model.federation(data, subject.device)
    else:
        noise = noise_of(examination.defense, model, data, examination.seed)
        trained = subject.trained([examination.defense], noise=noise)
    return record, subject.predictions(trained) == data.test.labels
