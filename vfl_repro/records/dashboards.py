"""The wandb dashboards, one per study, as code."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Dashboard:
    """Logged keys by panel title: `curves` by round, `results` as bars, and `images`."""

    curves: dict[str, list[str]]
    results: dict[str, list[str]]
    images: dict[str, list[str]] = field(default_factory=dict)


DASHBOARDS = {
    "evasion": Dashboard(
        curves={
            "Attack success rate": ["asr"],
            "Arm played": ["arm"],
            "Competitive set (E-TS)": ["competitive"],
            "Cumulative regret (when every arm is measured)": ["regret"],
            "Queries spent": ["queries"],
        },
        results={
            "Attack success rate": ["result/asr", "result/final_asr", "result/best_asr"],
            "Success with no perturbation": ["result/asr_floor"],
            "Clean accuracy": ["result/clean_accuracy", "result/undefended_accuracy"],
        },
    ),
    "simulation": Dashboard(
        curves={
            "Cumulative regret": ["regret"],
            "Arm played": ["arm"],
            "Competitive set (E-TS)": ["competitive"],
        },
        results={"Regret": ["result/regret"], "Mean of the last arms": ["result/final_mean"]},
    ),
    "leakage": Dashboard(
        curves={"Training loss": ["loss"], "PSNR while watching (dB)": ["psnr", "psnr_min"]},
        results={
            "PSNR (dB)": ["result/psnr", "result/psnr_min"],
            "Images identical in 8 bits": ["result/exact_share"],
            "Cells of a table recovered": ["result/cell_accuracy", "result/baseline_cell_accuracy"],
        },
        images={"First images": ["images/first"], "Worst images": ["images/worst"]},
    ),
    "inference": Dashboard(
        curves={
            "Labels leaked, two classes (AUC)": ["leak_auc"],
            "Labels leaked, more classes (accuracy)": ["leak_accuracy"],
            "Features leaked to a linear decoder (R²)": ["linear_r2"],
        },
        results={
            "Label leak (AUC)": ["result/leak_auc", "result/leak_auc_baseline"],
            "Label leak (accuracy)": ["result/leak_accuracy", "result/leak_accuracy_baseline"],
            "Model completion": ["result/completion_accuracy", "result/baseline_accuracy"],
            "Feature leak (R²)": ["result/leak_r2", "result/baseline_r2"],
            "Utility": ["result/clean_accuracy", "result/test_auc"],
        },
        images={"Reconstructions": ["images/reconstructions"]},
    ),
}


def workspace(study: str, entity: str, project: str) -> Any:
    """The study's dashboard, showing only that study's runs. Saving it needs an account."""
    import wandb_workspaces.reports.v2 as panels
    from wandb_workspaces import workspaces

    board = DASHBOARDS[study]
    sections: dict[str, list[Any]] = {
        "By round": [panels.LinePlot(title=t, x="round", y=[*k]) for t, k in board.curves.items()],
        "Results": [panels.BarPlot(title=t, metrics=[*k]) for t, k in board.results.items()],
        "Images": [panels.MediaBrowser(title=t, media_keys=k) for t, k in board.images.items()],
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
            filters=workspaces.And(workspaces.Config("study") == study)
        ),
    )


def save(board: Any, study: str) -> str:
    """Create the study's dashboard, or update the one saved before, and return its address."""
    # The library would draw a random name, and has no public way to choose one.
    board._internal_name = f"nw-vflrepro{study}-v"
    with suppress(ValueError):  # there is none yet
        board._internal_id = type(board).from_url(board.url)._internal_id
    return str(board.save().url)
