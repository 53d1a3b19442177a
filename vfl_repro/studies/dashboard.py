"""study=dashboard: create or update the wandb dashboards."""

from collections.abc import Sequence

from vfl_repro.errors import UserError
from vfl_repro.records import dashboards
from vfl_repro.records.declaration import built_in_studies
from vfl_repro.records.tracking import wandb_environment
from vfl_repro.studies.job import Job, study_class
from vfl_repro.support.files import write_text
from vfl_repro.support.settings import Name, checked


def run(job: Job) -> None:
    entity = checked("entity", job.config["entity"], Name | None)
    project = str(checked("project", job.config["project"], Name))
    save = checked("save", job.config["save"], bool)
    targets = checked("studies", job.config.get("studies"), Sequence[str])
    own = [study_class({"_target_": target}) for target in targets]
    if save and entity is None:
        raise UserError(
            "Saving dashboards needs a wandb account: run `wandb login` and add entity=YOUR_TEAM. "
            "save=false only writes their definitions."
        )
    with wandb_environment("online" if save else "offline"):
        import wandb

        for declaration in [*built_in_studies().values(), *own]:
            if (panels := declaration.dashboard()) is None:
                continue
            study = declaration.name
            board = dashboards.workspace(study, panels, str(entity), project)
            path = job.folder / f"{study}.json"
            # The library has no public way to serialise a workspace.
            write_text(path, board._to_model().model_dump_json(by_alias=True, exclude_none=True))
            try:
                print(f"{study}: {dashboards.save(board, study) if save else path}")
            except wandb.Error as error:
                raise UserError(
                    f"wandb did not save the dashboard: {error} Check `wandb login` and entity."
                ) from error
