"""study=inference: what a client learns of the labels, or the server of a client's features."""

from typing import TYPE_CHECKING

from vfl_repro.errors import require_choice
from vfl_repro.records.record import Record, package_versions
from vfl_repro.studies.job import Job, instantiate
from vfl_repro.support import cache

if TYPE_CHECKING:
    from vfl_repro.federation.trained import TrainedModel


def run(job: Job) -> Record:
    config = job.config
    secret = require_choice("secret", config["secret"], ("labels", "features"))
    data = job.data()

    # torch and Lightning take seconds to import, so they wait until the plain checks have passed.
    from vfl_repro.inference.run import Inference, as_defense
    from vfl_repro.support.checkpoint import Checkpoint
    from vfl_repro.support.runtime import choose_device

    chosen = instantiate("defense", config["defense"]) if config["defense"] else None
    defense = as_defense(chosen, secret, job.choices.get("defense"))
    group = f"{secret[:-1]}_attack"
    attacks = instantiate(group, config.get(group))
    sizes = config["known_rows"], config["scored_rows"]
    study = Inference(secret, config["party"], attacks, defense, *sizes, config["seed"])
    # Another release of a library may round differently, and a resumed run must not.
    key = cache.digest(job.identity, job.data_identity(), package_versions())
    checkpoint = Checkpoint(cache.entry("checkpoints", key))
    job.after_record.append(checkpoint.remove)
    job.tracker.start()  # a missing wandb login stops the job before its training
    record = study.run(trainable_model(job), data, choose_device(config["device"]), checkpoint)
    for row in record.rounds.to_dict("records"):
        job.tracker.log(row)
    return record


def trainable_model(job: Job) -> "TrainedModel":
    """Of a user's trained model only the architecture counts: a listener must hear its training."""
    from vfl_repro.federation.trained import TrainedModel
    from vfl_repro.inference.architectures import OwnArchitecture
    from vfl_repro.support.runtime import seeded

    model = job.config["model"]
    with seeded(0):  # for weights that cannot be drawn afresh
        if model.get("_target_") != "vfl_repro.models.OwnModel":
            return job.build("model", TrainedModel)
        return OwnArchitecture(instantiate("model", model).network, model["outputs"])
