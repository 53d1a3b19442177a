"""study=dashboard: create or update the wandb dashboards."""

from vfl_repro.errors import UserError, require_flag
from vfl_repro.records import dashboards
from vfl_repro.records.tracking import wandb_environment
from vfl_repro.studies.job import Job
from vfl_repro.support.files import write_text


def run(job: Job) -> None:
    entity = job.config["entity"]
    project = str(job.config["project"])
    save = require_flag("save", job.config["save"])
    if save and entity is None:
        raise UserError(
            "Saving dashboards needs a wandb account: run `wandb login` and add entity=YOUR_TEAM. "
            "save=false only writes their definitions."
        )
    with wandb_environment("online" if save else "offline"):
        import wandb

        for study in dashboards.DASHBOARDS:
            board = dashboards.workspace(study, str(entity), project)
            path = job.folder / f"{study}.json"
            # The library has no public way to serialise a workspace.
            write_text(path, board._to_model().model_dump_json(by_alias=True, exclude_none=True))
            try:
                print(f"{study}: {dashboards.save(board, study) if save else path}")
            except wandb.Error as error:
                raise UserError(
                    f"wandb did not save the dashboard: {error} Check `wandb login` and entity."
                ) from error
