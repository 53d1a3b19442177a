"""study=leakage: recover private training samples from the gradients that the server sees."""

from dataclasses import fields
from typing import Any

from vfl_repro.errors import UserError, require_int
from vfl_repro.federation.subject import ImageSubject, Subject
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.inversion import Inversion
from vfl_repro.leakage.layouts import Horizontal, Layout, Vertical
from vfl_repro.leakage.memory import check_run
from vfl_repro.leakage.network import build_federation
from vfl_repro.leakage.privacy import privacy
from vfl_repro.leakage.results import withhold
from vfl_repro.leakage.run import Leakage
from vfl_repro.leakage.sample import draw_sample
from vfl_repro.leakage.scores import SHOWN, pictures, score_images, summarise
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.training import MAX_ROUNDS, accuracy, train, training_setting
from vfl_repro.leakage.trial import Trial
from vfl_repro.leakage.workers import Workers
from vfl_repro.records.declaration import Context
from vfl_repro.records.record import Record
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.runtime import full_precision


def run(study: Any, subject: Subject | ImageSubject, context: Context) -> Record:
    layout = context.part("federation", study.federation or Vertical(), Layout)
    inversion = context.part("inversion", study.inversion, Inversion)
    defense = context.part("defense", study.defense or GradientDefense(), GradientDefense)
    if isinstance(subject, ImageSubject):
        return _on_tiles(study, subject, context, layout, inversion, defense)
    if isinstance(layout, Horizontal) and len(subject.clients) > 1:
        raise UserError(
            f"federation=horizontal needs one model of whole samples, and the data has "
            f"{len(subject.clients)} clients. Add dataset.clients=1."
        )
    keys = {
        key.name: getattr(study, key.name) for key in fields(Leakage) if hasattr(study, key.name)
    }
    keys |= {"rows": study.images, "inversion": inversion, "defense": defense}
    leakage = Leakage(**keys, workers=layout.groups)
    return leakage.run(
        subject.starting_point(),
        subject.data,
        subject.device,
        _checkpoint(context),
        context.tracker.log,
    )


def _on_tiles(
    study: Any,
    subject: ImageSubject,
    context: Context,
    layout: Layout,
    inversion: Inversion,
    defense: GradientDefense,
) -> Record:
    """The model is built for the tiles that the layout cuts from whole images."""
    architecture = subject.architecture
    count = study.images
    batch_size = study.batch_size
    layout.check(count, batch_size)
    trained_rounds = study.trained_rounds
    accuracy_rounds = study.accuracy_rounds
    device = subject.device
    seed = study.seed
    data = subject.images
    sample = draw_sample(data, count, seed)
    if accuracy_rounds and sample.test is None:
        raise UserError(
            f"accuracy_rounds needs test images, and {data.name} has none. "
            "Split the folder into train/ and test/, or use accuracy_rounds=0."
        )
    shape = data.images.shape[1:]
    classes = len(data.class_names)
    if classes < 2:
        raise UserError("With one class every gradient is zero. Use images of two or more classes.")
    setting = Setting(layout, count, batch_size, shape, classes, study.labels_given, seed)
    rounds = study.rounds
    rounds = inversion.default_rounds(setting.public()) if rounds is None else rounds
    rounds = require_int("rounds", rounds, 1, MAX_ROUNDS)
    check_run(architecture, inversion, setting, rounds, device)

    model = build_federation(architecture, setting).to(device)
    workers = Workers(
        model, setting, *sample.private, defense, study.learning_rate, study.optimizer
    )
    settings = None
    trial = Trial(
        workers,
        inversion,
        rounds,
        _checkpoint(context),
        context.tracker.log,
    )
    with full_precision():
        if trained_rounds:
            train(model, setting, *sample.train, trained_rounds, defense, settings)
        recovery = trial.run()
        scores, recovered = score_images(recovery, *sample.private)
        metrics: dict[str, Any] = summarise(scores) | recovery.metrics
        metrics |= {"rounds_observed": len(trial.losses), "attack_seconds": trial.seconds["attack"]}
        if sample.test is not None:
            metrics["test_accuracy"] = accuracy(model, layout, *sample.test)
            if accuracy_rounds:
                fresh = build_federation(architecture, setting).to(device)
                train(fresh, setting, *sample.train, accuracy_rounds, defense, settings)
                metrics["defended_accuracy"] = accuracy(fresh, layout, *sample.test)

    pretraining = training_setting(setting, len(sample.train[0])), trained_rounds
    guarantee, terms = privacy(workers, [pretraining, (setting, len(trial.losses))])
    shown = pictures(sample.private[0], recovered, scores)
    scores.insert(1, "dataset_index", sample.indices)
    record = Record(
        "leakage",
        metrics | guarantee,
        trial.round_table(),
        notes=[
            *recovery.findings,
            *terms,
            *data.notes,
            *inversion.notes,
            *getattr(architecture, "notes", ()),
        ],
        data_checksum=data.checksum,
        device=str(device),
        details={"findings": list(recovery.findings), "ordered": recovery.ordered, "shown": SHOWN},
        tables={"timeline": trial.timeline(), "images": scores},
        images=shown,
    )
    if "usable_layers" in metrics:  # solve took its general route
        record.notes[:0] = withhold(record, defense)
    return record


def _checkpoint(context: Context) -> Checkpoint | None:
    return Checkpoint(context.checkpoint_path) if context.checkpoint_path else None
