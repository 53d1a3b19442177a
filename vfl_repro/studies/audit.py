"""study=audit: which party can do what, what can be proved, and which change helps."""

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from vfl_repro.auditing.plan import PLAN_KEYS, Plan, Scope, read_threat
from vfl_repro.auditing.steps import Steps
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.records.record import Record
from vfl_repro.studies.job import Job, instantiate
from vfl_repro.support.files import destination

OTHER_KEYS = ("study", "dataset", "model", "defense", "threat", "export", "experiment")
COMMON_KEYS = ("device", "threads", "plots", "data_root", "logger")


def run(job: Job) -> Record:
    config = job.config
    known = (*PLAN_KEYS, *OTHER_KEYS, *COMMON_KEYS)
    # A misspelt +require would otherwise pass every model.
    for key in config.keys() - known:
        raise UserError(f"{key} is not a setting of study=audit.{did_you_mean(key, known)}")
    plan = Plan(**{key: config[key] for key in PLAN_KEYS})
    read_threat(config["threat"])
    swept = HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN
    export = destination("export", config["export"], job.folder, swept)
    steps = Steps(plan.minutes)
    data = job.data()
    names = [client.name for client in data.clients]
    scope = Scope(config["threat"], names, job.has_built_in_model)

    # torch and Lightning take seconds to import, so they wait until the plain checks have passed.
    from vfl_repro.auditing.federation import examine
    from vfl_repro.studies.audited_job import AuditedJob

    subject = AuditedJob(job, data)
    defense = instantiate("defense", config["defense"]) if config["defense"] else None
    job.tracker.start()  # a missing wandb login stops the job before its work
    record = examine(subject, scope, plan, defense, steps, export)
    record.data_checksum = data.checksum
    return record
