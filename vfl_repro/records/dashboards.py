"""The wandb dashboards, one per study, as code."""

from contextlib import suppress
from typing import Any

from vfl_repro.records.declaration import Dashboard


def workspace(study: str, board: Dashboard, entity: str, project: str) -> Any:
    """The study's dashboard, with a mean and a band over the seeds of each of its settings.

    Saving it needs an account.
    """
    import wandb_workspaces.reports.v2 as panels
    from wandb_workspaces import workspaces

    over_seeds: Any = {"groupby_aggfunc": "mean", "groupby_rangefunc": "stderr"}
    sections: dict[str, list[Any]] = {
        "By round": [
            panels.LinePlot(title=title, x="round", y=[*keys], **over_seeds)
            for title, keys in board.curves.items()
        ],
        "Results": [
            panels.BarPlot(title=title, metrics=[*keys], **over_seeds)
            for title, keys in board.results.items()
        ],
        "Images": [
            panels.MediaBrowser(title=title, media_keys=[*keys])
            for title, keys in board.images.items()
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=f"vfl-repro {study}",
        sections=[
            workspaces.Section(name=name, panels=[*content], is_open=True)
            for name, content in sections.items()
            if content
        ],
        runset_settings=workspaces.RunsetSettings(
            filters=workspaces.And(workspaces.Config("study") == study),
            # Not by wandb's group, in which logger.group may join unlike settings.
            groupby=[workspaces.Config("setting")],
        ),
    )


def save(board: Any, study: str) -> str:
    """Create the study's dashboard, or update the one saved before, and return its address."""
    # The library would draw a random name, and has no public way to choose one.
    board._internal_name = f"nw-vflrepro{study}-v"
    with suppress(ValueError):  # there is none yet
        board._internal_id = type(board).from_url(board.url)._internal_id
    return str(board.save().url)
