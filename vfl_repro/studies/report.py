"""study=report: compare finished runs."""

import re
from pathlib import Path

from vfl_repro.analysis.comparison import Comparison
from vfl_repro.analysis.console import print_table
from vfl_repro.analysis.report import render
from vfl_repro.analysis.style import png_bytes, styled
from vfl_repro.errors import UserError
from vfl_repro.records.record import SUMMARY, Record, read_record
from vfl_repro.records.tables import write_table
from vfl_repro.studies.runner.job import Job
from vfl_repro.studies.runner.sweeps import unfinished_jobs
from vfl_repro.support.files import atomic_path, write_text


def run(job: Job) -> None:
    given = job.config["runs"]
    roots = [
        Path(str(root)).expanduser() for root in (given if isinstance(given, list) else [given])
    ]
    records, problems = _collect(roots)
    studies = sorted({record.study for record in records})
    comparisons = [Comparison([r for r in records if r.study == study]) for study in studies]
    problems += [problem for comparison in comparisons for problem in comparison.seed_gaps()]
    sections = [section for comparison in comparisons for section in comparison.sections()]
    notes = list(dict.fromkeys(note for comparison in comparisons for note in comparison.notes))
    page = job.folder / "report.html"
    write_text(page, render(f"Comparison of {len(records)} runs", sections, notes, problems))
    for section in sections:
        if section.figure is not None:
            name = re.sub(r"\W+", "_", section.title.lower())
            with styled(), atomic_path(job.folder / f"{name}.png") as scratch:
                scratch.write_bytes(png_bytes(section.figure))
    for study, comparison in zip(studies, comparisons, strict=True):
        write_table(job.folder / f"{study}_comparison.csv", comparison.numbers())
        print_table(comparison.short_table())
    for problem in problems:
        print(f"Warning: {problem}")
    print(f"Report: {page}")


def _collect(roots: list[Path]) -> tuple[list[Record], list[str]]:
    """Every whole record under the folders, and a sentence for each job that has none."""
    for root in roots:
        if not root.is_dir():
            raise UserError(f"runs={root} is not a folder. Give the folder of a run or a sweep.")
    records = []
    problems = [f"Job {name} is missing." for root in roots for name in unfinished_jobs(root)]
    for folder in sorted({path.parent.resolve() for root in roots for path in root.rglob(SUMMARY)}):
        try:
            records.append(read_record(folder))
        except UserError as error:
            problems.append(str(error))
    if not records:
        where = ", ".join(map(str, roots))
        advice = " ".join(problems[:3]) or "A finished run's folder holds a summary.json."
        raise UserError(f"There is no finished run under {where}. {advice}")
    return records, problems
