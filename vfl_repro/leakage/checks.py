"""The audit's check of the weights' gradients. One run of the attack scores every party."""

from functools import partial

import numpy as np

from vfl_repro.analysis.statistics import exact_share
from vfl_repro.errors import UserError
from vfl_repro.federation.check import NOTABLE, Examination, Finding, balanced_accuracy
from vfl_repro.federation.defense import TrainingDefense
from vfl_repro.federation.exchange import Exchange
from vfl_repro.federation.subject import Subject, defenders_seed
from vfl_repro.leakage.solve import Solve
from vfl_repro.leakage.study import CHECKED_BATCH, LeakageStudy
from vfl_repro.records.declaration import Context
from vfl_repro.records.doubts import BEATEN, Doubt
from vfl_repro.records.record import Record
from vfl_repro.records.tracking import Tracker

ROWS = 128  # that are private


def measure_gradients(examination: Examination, party: int) -> Finding:
    record, right = examination.shared("attack", partial(_attack, examination))
    data = examination.subject.data
    rows = min(ROWS, len(data.train))
    own = record.tables["parties"].iloc[party].to_dict()
    notes = list(record.details["findings"])
    defense = examination.defense
    if defense.protects != "gradients" and type(defense) is not TrainingDefense:
        notes.append("It is measured without the defence, which is meant for other messages.")
    if own["cell_accuracy"] is None or np.isnan(own["cell_accuracy"]):
        raise UserError(" ".join(["The attack did not apply.", *notes]))
    # The cells of a row fall together, so each row counts as one trial.
    estimate = exact_share(own["cell_accuracy"] * rows, rows)
    # Batch norm hides each column's offset, which a server may know from elsewhere.
    anchored = record.metrics.get("anchored_cell_accuracy") or 0
    doubts = []
    if anchored > estimate.value + NOTABLE:
        text = f"A server that knew the columns' offsets would recover {anchored:.0%} of the cells."
        doubts.append(Doubt(BEATEN, text, ["cell_accuracy", "exact_share"], anchored))
    return Finding(
        metric="cell_accuracy",
        **estimate._asdict(),
        baseline=own["baseline_cell_accuracy"],
        samples=rows,
        metrics=own | {"exact_share": record.metrics.get("exact_share")},
        doubts=doubts,
        accuracy=right.mean(),
        balanced_accuracy=balanced_accuracy(right, data.test.labels),
        notes=notes,
    )


def _attack(examination: Examination) -> tuple[Record, np.ndarray]:
    """The attack's record, and which test rows a model trained under the defence gets right."""
    subject = examination.subject
    data = subject.data
    model = examination.defense.scheduled(subject.fresh(), data)
    defense = examination.defense if examination.defense.protects == "gradients" else None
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
    exchange = Exchange([defense], seed=defenders_seed(examination.seed)) if defense else None
    trained = model.federation(data, subject.device, exchange)
    return record, subject.predictions(trained) == data.test.labels
