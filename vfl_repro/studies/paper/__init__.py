"""study=paper: regenerate the papers' figures and tables, and judge their claims."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from omegaconf import OmegaConf

from vfl_repro.analysis.console import print_table
from vfl_repro.analysis.figures import files, result
from vfl_repro.analysis.figures.measures import COLUMNS, caveats, measure_rows
from vfl_repro.analysis.figures.result import FigureData
from vfl_repro.analysis.grouping import seeds_of
from vfl_repro.analysis.names import STORED_NAMES
from vfl_repro.analysis.report import render
from vfl_repro.errors import UserError
from vfl_repro.records.notes import Note
from vfl_repro.records.record import Record
from vfl_repro.studies.configs import CONF, resolve
from vfl_repro.studies.job import Job
from vfl_repro.studies.paper import figure_plan
from vfl_repro.studies.paper.figure_jobs import FigureJobs, quoted
from vfl_repro.support.files import write_text
from vfl_repro.support.settings import Name, checked


def run(job: Job) -> None:
    config = job.config
    for key in ("jobs", "launcher", "overrides"):
        checked(key, config[key], Name)
    checked("redraw", config["redraw"], Name | None)
    specs = figure_specs(config["figure"])
    user = _job_overrides(job)
    launcher = figure_plan.spelt(figure_plan.parse(str(config["launcher"])))
    jobs = FigureJobs(Path(str(config["jobs"])).expanduser(), launcher)
    if checked("dry_run", config["dry_run"], bool):
        from vfl_repro.studies.paper.estimate import print_estimate

        plans = {spec["name"]: figure_plan.plan(spec, config["scale"], user) for spec in specs}
        print_estimate(plans, jobs)
        return

    stored = None if config["redraw"] is None else Path(str(config["redraw"])).expanduser()
    if stored and not any((stored / spec["name"]).is_dir() for spec in specs):
        raise UserError(f"redraw={stored} has no folder for this figure. Try outputs/reference.")
    figures = []
    sections = []
    for spec in specs:
        if stored is None:
            found = {Path(): _measure(spec, config["scale"], user, jobs)}
        else:
            found = result.load_scales(stored / spec["name"])
        for subfolder, figure in found.items():
            folder = job.folder / spec["name"] / subfolder
            sections += files.write(folder, spec, figure)
            figures.append((spec, figure))
            verdicts = files.readable_verdicts(figure.verdicts(spec))
            print(f"{spec['name']}: {folder}", flush=True)
            if len(verdicts):
                print_table(verdicts.drop(columns=["Rule", "Published"]))

    missing = [f"{figure.name}: {line}" for _, figure in figures for line in figure.missing]
    write_text(job.folder / "claims.md", files.claims_summary(figures))
    write_text(job.folder / "report.html", render("Figures and claims", sections, warnings=missing))
    for line in missing:
        print(f"Missing from {line}")
    print(f"Report: {job.folder / 'report.html'}")
    if jobs.failures:
        raise UserError(f"{jobs.failures} jobs failed, as named above. Rerun to redo only those.")


def figure_specs(chosen: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The chosen figure, or those that a collection such as `all` lists."""
    if "figures" not in chosen:
        return [chosen]
    paths = (CONF / "figure" / f"{name}.yaml" for name in chosen["figures"])
    return [resolve(OmegaConf.load(path)) for path in paths]  # type: ignore[arg-type]


def _job_overrides(job: Job) -> figure_plan.Overrides:
    """What every job of a figure takes over from this command."""
    config = job.config
    shared = {"logger": job.choices.get("logger", "none"), "plots": "false"}
    for key, value in config["logger"].items():
        if value and not key.startswith("_"):
            shared[f"logger.{key}"] = quoted(value)
    if config["data_root"] is not None:
        shared["data_root"] = quoted(Path(str(config["data_root"])).expanduser().resolve())
    if config["device"] != "auto":
        shared["device"] = quoted(config["device"])
    if config["threads"] is not None:
        shared["threads"] = str(config["threads"])
    return shared | figure_plan.parse(str(config["overrides"]))


def _measure(
    spec: Mapping[str, Any], scale: Mapping[str, Any], user: figure_plan.Overrides, jobs: FigureJobs
) -> FigureData:
    records, missing = jobs.run(spec["name"], figure_plan.plan(spec, scale, user))
    frames = []
    checksums = {}
    notes: dict[Note, list[str]] = {}
    redrawn, replicates = _replicates([record for _, record in records])
    for (job, record), replicate in zip(records, replicates, strict=True):
        frames += measure_rows(record, job.sweep["measures"], job.place(STORED_NAMES), replicate)
        option = record.choices.get("dataset", "")
        dataset = STORED_NAMES.get(option, option)
        for note in caveats(record, job.sweep["measures"]):
            notes.setdefault(note, []).append(dataset)
        if record.data_checksum:
            checksums[dataset] = record.data_checksum
    frames = [frame for frame in frames if len(frame)]
    data = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=COLUMNS)
    protocols = dict.fromkeys(record.choices.get("protocol", "strict") for _, record in records)
    return FigureData(
        name=spec["name"],
        scale=scale["name"],
        data=data,
        reduced=figure_plan.reductions(spec, scale, user),
        notes=_attributed(notes, len(checksums)),
        missing=missing,
        data_checksums=checksums,
        protocol=" to ".join(protocols) or "none",
        redrawn=redrawn,
    )


def _replicates(records: Sequence[Record]) -> tuple[list[str], list[int]]:
    """The seeds that vary, and a number for each record that those with its seeds share."""
    seeds = pd.DataFrame([seeds_of(record) for record in records]).fillna(0)
    varying = [key for key in seeds if seeds[key].nunique() > 1]
    if not varying:
        return [], [0] * len(records)
    return varying, seeds.groupby(varying).ngroup().tolist()


def _attributed(notes: Mapping[Note, Collection[str]], datasets: int) -> list[str]:
    """The notes on all datasets, then the others, each group headed by the datasets it is about."""
    groups: dict[str, list[Note]] = {"": []}
    for note, mentions in notes.items():
        names = dict.fromkeys(mentions)
        heading = "" if len(names) >= datasets else f"{', '.join(names)}: "
        groups.setdefault(heading, []).append(note)
    attributed: list[str] = []
    for heading, group in groups.items():
        if group:
            first, *rest = group
            attributed += [Note(heading + first, first.kind, **first.values), *rest]
    return attributed
