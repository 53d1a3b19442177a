"""study=evasion: a bandit picks clients to corrupt, and an attack perturbs their embeddings."""

from dataclasses import fields
from typing import TYPE_CHECKING

from vfl_repro.bandits import Arms, Bandit
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import require_choice, require_flag
from vfl_repro.evasion.rounds.settings import Settings
from vfl_repro.evasion.threat import Threat
from vfl_repro.records.record import Record
from vfl_repro.studies.runner.job import Job, instantiate

if TYPE_CHECKING:
    from vfl_repro.evasion.victim import Victim


def run(job: Job) -> Record:
    config = job.config
    threat: Threat = instantiate("threat", {"_target_": "vfl_repro.Threat", **config["threat"]})
    settings = Settings(**{field.name: config[field.name] for field in fields(Settings)})
    require_choice("split", config["split"], ("test", "validation"))
    require_flag("regression", config["regression"])
    bandit = job.build("bandit", Bandit)
    data = job.data()
    Arms(len(data.clients), threat.corrupt)
    threat.check_target(len(data.class_names))

    # torch and Lightning take seconds to import, so they wait until the plain checks have passed.
    from vfl_repro.evasion import Attack, Server
    from vfl_repro.evasion.rounds.campaign import Campaign
    from vfl_repro.models.reference import regression_accuracy

    server = job.build("defense", Server) if config["defense"] else Server()
    attack = job.build("attack", Attack)
    campaign = Campaign(len(data.clients), bandit, attack, server, threat, settings)
    victim, model_notes = load_victim(job, data)
    record = campaign.run(victim, job.tracker.lightning_logger, data.class_names)

    record.data_checksum = data.checksum
    record.notes = [*data.notes, *model_notes, *record.notes]
    if config["split"] != "test":
        record.notes.append("For tuning: the samples come from the validation split.")
    if config["model"].get("select_on") == "test":
        record.notes.append(
            "As in the E-TS authors' code: the epoch kept is the best on the test set."
        )
    if config["regression"]:
        record.metrics["regression_accuracy"] = regression_accuracy(data)
    return record


def load_victim(job: Job, data: VerticalData) -> tuple["Victim", list[str]]:
    """The configured model, trained if need be, and the notes on it."""
    from vfl_repro.evasion.top import Top
    from vfl_repro.evasion.victim import make_victim, own_victim
    from vfl_repro.federation.own import EvasionModel, OwnModel, validate
    from vfl_repro.support.runtime import choose_device, full_precision

    device = choose_device(job.config["device"])
    model = job.build("model", EvasionModel)
    federation = model.federation(data, device)
    bottoms, split = list(federation.bottoms), getattr(data, job.config["split"])
    training = data.train.features
    # Ours need no probes, which would slow a warm sweep. A plug-in is checked like any user's.
    if type(model).__module__.startswith("vfl_repro.models."):
        with full_precision():
            top = Top(federation.top, model.outputs)
            return make_victim(bottoms, top, split, training, data.clients, device), model.notes()
    own = validate(
        bottoms,
        federation.top,
        split.features,
        split.labels,
        names=[client.name for client in data.clients],
        device=device,
        outputs=model.outputs,
        training=training,
        whole=model.network if isinstance(model, OwnModel) else None,
    )
    return own_victim(own, data.clients), [*model.notes(), *own.notes]
