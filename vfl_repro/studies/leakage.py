"""study=leakage: recover private training samples from the gradients that the server sees."""

from dataclasses import fields
from typing import Any

from vfl_repro.auditing.leakage import with_own_weights
from vfl_repro.data.types import ImageDataset
from vfl_repro.errors import UserError, require_int
from vfl_repro.federation.own import OwnModel
from vfl_repro.federation.trained import TrainedModel
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.inversion import Inversion
from vfl_repro.leakage.layouts import Horizontal, Layout
from vfl_repro.leakage.memory import check_run
from vfl_repro.leakage.network import ImageArchitecture, build_federation
from vfl_repro.leakage.privacy import privacy
from vfl_repro.leakage.results import withhold
from vfl_repro.leakage.run import Leakage
from vfl_repro.leakage.sample import draw_sample
from vfl_repro.leakage.scores import SHOWN, pictures, score_images, summarise
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.training import MAX_ROUNDS, accuracy, train, training_setting
from vfl_repro.leakage.trial import Trial
from vfl_repro.leakage.workers import Workers
from vfl_repro.records.record import Record, package_versions
from vfl_repro.studies.identity import REASONS
from vfl_repro.studies.job import Job, instantiate
from vfl_repro.support import cache
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.runtime import choose_device, full_precision, seeded


def run(job: Job) -> Record:
    layout = job.build("federation", Layout)
    inversion = job.build("inversion", Inversion)
    defense = job.build("defense", GradientDefense) if job.config["defense"] else GradientDefense()
    return (_on_tiles if job.takes_images() else _on_shares)(job, layout, inversion, defense)


def _on_shares(job: Job, layout: Layout, inversion: Inversion, defense: GradientDefense) -> Record:
    """Each bottom takes a client's share, as the dataset cuts it."""
    config = job.config
    device = choose_device(job.config["device"])
    keys = {key.name: config[key.name] for key in fields(Leakage) if key.name in config}
    keys |= {"rows": config["images"], "inversion": inversion, "defense": defense}
    study = Leakage(**keys, workers=layout.groups)
    data = job.data()
    if isinstance(layout, Horizontal) and len(data.clients) > 1:
        raise UserError(
            f"federation=horizontal needs one model of whole samples, and the data has "
            f"{len(data.clients)} clients. Add dataset.clients=1."
        )
    with seeded(0):  # for weights that cannot be drawn afresh
        model = instantiate("model", config["model"])
        if isinstance(model, OwnModel):
            model = with_own_weights(model.network, model.outputs, data)
        else:
            model = job.build("model", TrainedModel)
    checkpoint = _checkpoint(job)
    job.after_record.append(checkpoint.remove)
    return study.run(model, data, device, checkpoint, job.tracker.log)


def _on_tiles(job: Job, layout: Layout, inversion: Inversion, defense: GradientDefense) -> Record:
    """The model is built for the tiles that the layout cuts from whole images."""
    config = job.config
    architecture = job.build("model", ImageArchitecture)
    if not isinstance(job.build("dataset", object), ImageDataset):
        raise UserError(
            f"dataset={job.choices.get('dataset')} does not work with study=leakage and "
            f"model={job.choices.get('model')}, which takes images. Use model=small, paper or own."
        )
    count, batch_size = (require_int(name, config[name], 1) for name in ("images", "batch_size"))
    layout.check(count, batch_size)
    trained_rounds, accuracy_rounds = (
        require_int(name, config[name], 0, MAX_ROUNDS)
        for name in ("trained_rounds", "accuracy_rounds")
    )
    device = choose_device(config["device"])
    seed = int(config["seed"])

    data = job.images()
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
    setting = Setting(layout, count, batch_size, shape, classes, config["labels_given"], seed)
    rounds = config["rounds"]
    rounds = inversion.default_rounds(setting.public()) if rounds is None else rounds
    rounds = require_int("rounds", rounds, 1, MAX_ROUNDS)
    check_run(architecture, inversion, setting, rounds, device)

    model = build_federation(architecture, setting).to(device)
    workers = Workers(
        model, setting, *sample.private, defense, config["learning_rate"], config["optimizer"]
    )
    built_in = job.identity.keys() <= REASONS.keys()
    parts = (
        config["model"],
        config["defense"] if defense.changes_gradients else None,
    )
    settings = parts if built_in else None
    checkpoint = _checkpoint(job)
    job.after_record.append(checkpoint.remove)
    trial = Trial(workers, inversion, rounds, checkpoint, job.tracker.log)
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


def _checkpoint(job: Job) -> Checkpoint:
    # Another release of a library may round differently, and a resumed run must not.
    key = cache.digest(job.identity, job.data_identity(), package_versions())
    return Checkpoint(cache.entry("checkpoints", key))
