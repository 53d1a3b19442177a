"""study=report: compare finished runs."""

import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from vfl_repro.analysis import text_tables
from vfl_repro.analysis.comparison import Comparison
from vfl_repro.analysis.console import print_table
from vfl_repro.analysis.grouping import setting_text
from vfl_repro.analysis.methods_table import Best, methods_table
from vfl_repro.analysis.pages import Section
from vfl_repro.analysis.pages.audit import Changes
from vfl_repro.analysis.pivots import pivots
from vfl_repro.analysis.report import render
from vfl_repro.analysis.style import PAPER_STYLE, save_figure
from vfl_repro.errors import UserError
from vfl_repro.records.record import FAILED, REPORT, SUMMARY, Record, read_record
from vfl_repro.records.tables import write_table
from vfl_repro.studies.job import Job
from vfl_repro.studies.sweeps import unfinished_jobs
from vfl_repro.support.files import write_text
from vfl_repro.support.keys import flatten
from vfl_repro.support.settings import checked

MAX_CAUSE_LENGTH = 300
FOR_ONE_STUDY = ("table", "pivot", "baseline", "metric", "labels", "panels")


def run(job: Job) -> None:
    given = job.config["runs"]
    columns = _columns(job.config.get("table"))
    keys = _pivot_keys(job.config.get("pivot"))
    baseline = _baseline(job.config.get("baseline"))
    labels = _labels(job.config.get("labels"))
    panels = _names("panels", job.config.get("panels"), "'panels=[dataset]'")
    roots = [
        Path(str(root)).expanduser() for root in (given if isinstance(given, list) else [given])
    ]
    records, problems = _collect(roots)
    studies = sorted({record.study for record in records})
    asked = [key for key in FOR_ONE_STUDY if job.config.get(key)]
    if len(studies) > 1 and asked:
        raise UserError(
            f"{asked[0]} needs runs of one study, and these are of {len(studies)}: "
            f"{', '.join(studies)}. Give runs the folders of one."
        )
    sections = []
    notes = []
    for study in studies:
        comparison = Comparison(
            [record for record in records if record.study == study],
            job.config.get("metric"),
            baseline=baseline,
            panels=panels,
            labels=labels,
        )
        for metric in columns:
            comparison.checked_metric("table", metric)
        problems += comparison.warnings()
        notes += comparison.notes
        print_table(comparison.short_table())
        write_table(job.folder / f"{study}_comparison.csv", comparison.numbers())
        if study == "audit":
            sections += _before_and_after(job.folder, comparison.records, problems)
        sections.append(comparison.section())
        if baseline:
            numbers, unmatched = comparison.differences()
            write_table(job.folder / f"{study}_differences.csv", numbers)
            problems += unmatched
            sections.append(comparison.differences_section(numbers))
            print_table(sections[-1].table)
        if columns:
            sections.append(_write_table(job.folder, comparison, columns))
        if keys:
            sections += _write_pivots(job.folder, comparison, keys)
        sections += _write_plots(job.folder, comparison)
    title = f"Comparison of {len(records)} runs"
    write_text(job.folder / REPORT, render(title, sections, list(dict.fromkeys(notes)), problems))
    for problem in problems:
        print(f"Warning: {problem}")
    print(f"Report: {job.folder / REPORT}")


def _before_and_after(folder: Path, audits: list[Record], problems: list[str]) -> list[Section]:
    if len(audits) != 2:
        return []
    changes = Changes(*audits)
    problems += changes.warnings()
    write_table(folder / "audit_changes.csv", changes.numbers())
    print_table(changes.section().table)
    return [changes.section()]


def _write_table(
    folder: Path, comparison: Comparison, columns: Mapping[str, Best | None]
) -> Section:
    table = methods_table(comparison, columns)
    page = f"{text_tables.markdown(table.cells)}\n{text_tables.markdown_text(table.caption)}\n"
    write_text(folder / "table.md", page)
    write_text(folder / "table.tex", text_tables.latex(table.cells, table.caption, table.rules))
    print(f"Table: {folder / 'table.tex'}")
    return Section("Methods by metrics", table.caption, table=table.cells)


def _write_plots(folder: Path, comparison: Comparison) -> list[Section]:
    sections = []
    for plot in comparison.plots():
        name = re.sub(r"\W+", "_", plot.title.lower())
        save_figure(plot.figure, folder / name, PAPER_STYLE)
        write_text(folder / f"{name}.txt", plot.caption + "\n")
        write_table(folder / f"{name}.csv", plot.numbers)
        sections.append(Section(plot.title, plot.caption, figure=plot.figure))
    return sections


def _write_pivots(folder: Path, comparison: Comparison, keys: list[str]) -> list[Section]:
    found = pivots(comparison.layout, keys, comparison.main_metric)
    sections = []
    for number, pivot in enumerate(found, 1):
        name = "pivot" if len(found) == 1 else f"pivot_{number}"
        save_figure(pivot.figure, folder / name, PAPER_STYLE)
        write_text(folder / f"{name}.tex", text_tables.latex(pivot.table, pivot.caption))
        write_text(folder / f"{name}.txt", pivot.caption + "\n")
        sections.append(Section("Pivot", pivot.caption, figure=pivot.figure, table=pivot.table))
        print(pivot.caption)
        print_table(pivot.table)
    return sections


def _names(setting: str, given: Any, example: str) -> list[str] | None:
    """From a list of names, or from one."""
    if given is None:
        return None
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{setting}={given} is not valid. Give a list of names: {example}.")
    return list(dict.fromkeys(names))


def _columns(given: Any) -> dict[str, Best | None]:
    """From `[asr,regret]`, or from `{asr:higher,regret:lower}`, which says what is best."""
    if isinstance(given, Mapping):
        return {name: checked(f"table.{name}", way, Best | None) for name, way in given.items()}
    return dict.fromkeys(_names("table", given, "'table=[asr,regret]'") or ())


def _labels(given: Any) -> dict[str, str]:
    if given is not None and not isinstance(given, Mapping):
        raise UserError(f"labels={given} is not valid. Give each name: 'labels={{ets:Ours}}'.")
    # A preset nests what a command spells with dots.
    flat = flatten({setting_text(key): label for key, label in (given or {}).items()})
    for key, label in flat.items():
        if label is None or isinstance(label, list) or not str(label).strip():
            raise UserError(f"labels gives {key} the name {label!r}. Give a text, in quotes.")
    return {key: str(label) for key, label in flat.items()}


def _pivot_keys(given: Any) -> list[str]:
    if given is None:
        return []
    if not isinstance(given, list) or len(given) != 2 or given[0] == given[1]:
        raise UserError(f"pivot={given} is not valid. Name two settings: 'pivot=[bandit,rounds]'.")
    return [str(key) for key in given]


def _baseline(given: Any) -> dict[str, str]:
    """From `{bandit:ts}`, or from a group's label."""
    if isinstance(given, str) and re.fullmatch(r"(\s*[^\s=]+=\S+)+\s*", given):
        pairs = (item.partition("=") for item in given.split())
        given = {key: {"true": True, "false": False, "null": None}.get(v, v) for key, _, v in pairs}
    if given is not None and not (isinstance(given, Mapping) and given):
        raise UserError(
            f"baseline={given} is not valid. Give its settings: 'baseline={{bandit:ts}}'."
        )
    return {key: setting_text(value) for key, value in flatten(given or {}).items()}


def _collect(roots: list[Path]) -> tuple[list[Record], list[str]]:
    """The current records in the folders' order, and a sentence for each job that has none."""
    for root in roots:
        if not root.is_dir():
            raise UserError(f"runs={root} is not a folder. Give the folder of a run or a sweep.")
    failed = {path.parent.resolve() for root in roots for path in root.rglob(FAILED)}
    problems = [_failure(folder) for folder in sorted(failed)]
    problems += [
        f"Job {name} is missing."
        for root in roots
        for name in unfinished_jobs(root)
        if (root / name).resolve() not in failed
    ]
    records = []
    finished = (sorted(path.parent.resolve() for path in root.rglob(SUMMARY)) for root in roots)
    for folder in dict.fromkeys(chain.from_iterable(finished)):
        if folder in failed:
            continue
        try:
            records.append(read_record(folder))
        except UserError as error:
            problems.append(str(error))
    if not records:
        where = ", ".join(map(str, roots))
        advice = " ".join(problems[:3]) or "A finished run's folder holds a summary.json."
        raise UserError(f"There is no finished run under {where}. {advice}")
    return records, problems


def _failure(folder: Path) -> str:
    try:
        lines = (folder / FAILED).read_text(encoding="utf-8", errors="replace").strip().splitlines()
    except OSError:  # the job may have finished just now
        lines = []
    cause = f": {lines[-1][:MAX_CAUSE_LENGTH].rstrip('.')}" if lines else ""
    older = " The older record in its folder is left out." if (folder / SUMMARY).exists() else ""
    return f"Job {folder.name} is missing, since it failed or has not finished{cause}.{older}"
