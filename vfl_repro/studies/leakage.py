"""study=leakage: recover private training images from the gradients that the server sees."""

from typing import Any

from vfl_repro.errors import UserError, require_int
from vfl_repro.federation.layouts import Layout
from vfl_repro.leakage.defenses import GradientDefense
from vfl_repro.leakage.inversion import Inversion
from vfl_repro.leakage.memory import check_run
from vfl_repro.leakage.network import ImageArchitecture, build_federation
from vfl_repro.leakage.privacy.accounting import privacy
from vfl_repro.leakage.sample import draw_sample
from vfl_repro.leakage.scores import score_images, side_by_side, summarise
from vfl_repro.leakage.server import Setting
from vfl_repro.leakage.training import accuracy, train, training_setting
from vfl_repro.leakage.trial import Trial
from vfl_repro.leakage.workers import Workers
from vfl_repro.records.record import Record, package_versions
from vfl_repro.studies.runner.identity import REASONS, essential
from vfl_repro.studies.runner.job import Job
from vfl_repro.support import cache
from vfl_repro.support.checkpoint import Checkpoint
from vfl_repro.support.identity.added_keys import without_added_keys
from vfl_repro.support.identity.code import is_ours
from vfl_repro.support.runtime import choose_device, full_precision

MAX_ROUNDS = 10**7
SHOWN = 12


def run(job: Job) -> Record:
    config = job.config
    layout, inversion = job.build("federation", Layout), job.build("inversion", Inversion)
    architecture = job.build("model", ImageArchitecture)
    defense = job.build("defense", GradientDefense) if config["defense"] else GradientDefense()
    count, batch_size = (require_int(name, config[name], 1) for name in ("images", "batch_size"))
    layout.check(count, batch_size)
    trained_rounds, accuracy_rounds = (
        require_int(name, config[name], 0, MAX_ROUNDS)
        for name in ("trained_rounds", "accuracy_rounds")
    )
    device, seed = choose_device(config["device"]), int(config["seed"])

    data = job.images()
    sample = draw_sample(data, count, seed)
    if accuracy_rounds and sample.test is None:
        raise UserError(
            f"accuracy_rounds needs test images, and {data.name} has none. "
            "Split the folder into train/ and test/, or use accuracy_rounds=0."
        )
    shape, classes = data.images.shape[1:], len(data.class_names)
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
        without_added_keys(config)["model"],
        config["defense"] if defense.changes_gradients else None,
    )
    settings = parts if built_in else None
    checkpoint = _checkpoint(job, data.checksum, built_in)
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
    worst = scores.nsmallest(SHOWN, "psnr").index.tolist()
    shown = {"first": list(range(min(SHOWN, count))), "worst": worst}
    pictures = {
        name: side_by_side(sample.private[0][rows], recovered[rows]) for name, rows in shown.items()
    }
    scores.insert(1, "dataset_index", sample.indices)
    return Record(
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
        images=pictures,
    )


def _checkpoint(job: Job, checksum: str, built_in: bool) -> Checkpoint:
    # Another release of a library may round differently, and a resumed run must not.
    versions = package_versions()
    key = cache.digest(job.identity, job.data_identity(), versions)
    if built_in and is_ours(job.config["dataset"]["_target_"]):
        config = essential(without_added_keys(job.config))
        task = cache.digest(1, config, checksum, versions | {"vfl-repro": "0.1.0"})
        key = cache.built_in_key("checkpoints", task, key)
    return Checkpoint(cache.entry("checkpoints", key))
