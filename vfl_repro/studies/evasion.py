"""study=evasion: a bandit picks clients to corrupt, and an attack perturbs their embeddings."""

from dataclasses import fields
from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from vfl_repro.bandits import Arms, Bandit
from vfl_repro.data.types import VerticalData
from vfl_repro.errors import require_choice, require_flag
from vfl_repro.evasion.settings import Settings
from vfl_repro.evasion.threat import Threat
from vfl_repro.records.record import Record
from vfl_repro.studies.job import Job, instantiate
from vfl_repro.support.files import FILES, destination

if TYPE_CHECKING:
    from vfl_repro.evasion.defenses.hardening import Hardening
    from vfl_repro.evasion.victim import Victim
    from vfl_repro.federation.own import EvasionModel, Validated


def run(job: Job) -> Record:
    config = job.config
    threat: Threat = instantiate("threat", {"_target_": "vfl_repro.Threat", **config["threat"]})
    threat = threat.for_model(job.has_built_in_model)
    settings = Settings(**{field.name: config[field.name] for field in fields(Settings)})
    require_choice("split", config["split"], ("test", "validation"))
    require_flag("regression", config["regression"])
    swept = HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN
    paths = {key: destination(key, config[key], job.folder, swept) for key in FILES}
    bandit = job.build("bandit", Bandit)
    data = job.data()
    names = [client.name for client in data.clients]
    Arms(len(threat.corruptible(names)), threat.corrupt)
    threat.check_target(len(data.class_names))

    # torch and Lightning take seconds to import, so they wait until the plain checks have passed.
    from vfl_repro.evasion import Attack, Server
    from vfl_repro.evasion.defenses.hardening import Hardening
    from vfl_repro.evasion.deliverables import Deliverables
    from vfl_repro.evasion.rounds.campaign import Campaign
    from vfl_repro.evasion.rounds.metrics import plain_accuracy
    from vfl_repro.federation.own import EvasionModel
    from vfl_repro.models.exported import architecture
    from vfl_repro.models.reference import regression_accuracy

    defense = job.build("defense", Server | Hardening) if config["defense"] else Server()  # type: ignore[arg-type]
    hardening = defense.against(threat, names) if isinstance(defense, Hardening) else None
    server = defense if isinstance(defense, Server) else Server()
    attack = job.build("attack", Attack)
    campaign = Campaign(names, bandit, attack, server, threat, settings)
    deliverables = Deliverables(**paths)
    model = job.build("model", EvasionModel)
    plain, model_notes, own = plain_victim(job, data, model)
    victim = plain
    if hardening is not None:
        victim, note = _hardened_victim(job, data, model, hardening, plain, own)
        model_notes.append(note)
    deliverables.check(victim)
    record = campaign.run(victim, job.tracker, data.class_names, deliverables.witnesses)
    if victim is not plain or threat.reach == "any":
        record.metrics["undefended_accuracy"] = plain_accuracy(plain)
    deliverables.write(record, victim, threat, server, architecture(model, config["model"], data))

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
    from vfl_repro.federation.own import EvasionModel

    return plain_victim(job, data, job.build("model", EvasionModel))[:2]


def plain_victim(
    job: Job, data: VerticalData, model: "EvasionModel"
) -> tuple["Victim", list[str], "Validated | None"]:
    from vfl_repro.evasion.top import Top
    from vfl_repro.evasion.victim import make_victim, own_victim
    from vfl_repro.federation.own import OwnModel, validate
    from vfl_repro.support.runtime import choose_device, full_precision

    device = choose_device(job.config["device"])
    federation = model.federation(data, device)
    bottoms = list(federation.bottoms)
    split = getattr(data, job.config["split"])
    training = data.train.features
    # Ours need no probes, which would slow a warm sweep. A plug-in is checked like any user's.
    if type(model).__module__.startswith("vfl_repro.models.") and not isinstance(model, OwnModel):
        with full_precision():
            top = Top(federation.top, model.outputs)
            victim = make_victim(bottoms, top, split, training, data.clients, device)
        return victim, model.notes(), None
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
        training_labels=data.train.labels,
    )
    return own_victim(own, data.clients), [*model.notes(), *own.notes], own


def _hardened_victim(
    job: Job,
    data: VerticalData,
    model: "EvasionModel",
    defense: "Hardening",
    plain: "Victim",
    own: "Validated | None",
) -> tuple["Victim", str]:
    from vfl_repro.evasion.defenses.harden import hardened_own, hardened_victim, note_on
    from vfl_repro.federation.trained import TrainedModel

    if isinstance(model, TrainedModel):
        split = getattr(data, job.config["split"])
        device = plain.embeddings.device
        return hardened_victim(model, defense, data, split, device), note_on(defense, False)
    assert own is not None
    return hardened_own(own, plain, defense), note_on(defense, True)
