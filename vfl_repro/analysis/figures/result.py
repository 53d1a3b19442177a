"""A figure's stored numbers, and the files that are drawn from them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from vfl_repro.analysis import text_tables
from vfl_repro.analysis.figures import claims, plots
from vfl_repro.analysis.figures.measures import COLUMNS
from vfl_repro.analysis.formatting import show, show_interval
from vfl_repro.analysis.pages import Section
from vfl_repro.analysis.statistics import Interval
from vfl_repro.analysis.style import styled
from vfl_repro.errors import UserError
from vfl_repro.records.record import write_json
from vfl_repro.records.tables import read_table, write_table
from vfl_repro.support.files import atomic_path, write_text

FORMAT_VERSION = 1
FACTS = "figure.json"


@dataclass
class FigureData:
    """`data` has a row per measured value. `reduced` lists how the jobs differ from the paper's
    settings, `notes` has the records' notes, and `missing` what could not be run."""

    name: str
    scale: str
    data: pd.DataFrame
    reduced: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    data_checksums: dict[str, str] = field(default_factory=dict)

    @property
    def scope(self) -> str:
        """What a verdict speaks for."""
        if self.scale == "paper" and (self.reduced or self.notes):
            return "paper, with departures"
        return self.scale

    def heading(self, spec: Mapping[str, Any]) -> str:
        return f"{self.name}: {spec['title']} (scale: {self.scope})"

    def caption(self, spec: Mapping[str, Any]) -> list[str]:
        lines = [f"Scale: {self.scope}. {spec.get('about', '')}".strip()]
        lines += [f"Reduced: {'; '.join(self.reduced)}."] if self.reduced else []
        lines += [" ".join(self.notes)] if self.notes else []
        return lines + [f"Missing: {line}" for line in self.missing]

    def verdicts(self, spec: Mapping[str, Any]) -> pd.DataFrame:
        return claims.judge(spec.get("claims", []), self.data, self.scope, self.scale != "tiny")


def load(folder: Path) -> FigureData:
    try:
        facts = json.loads((folder / FACTS).read_text(encoding="utf-8-sig"))
        if facts.pop("format_version") > FORMAT_VERSION:
            raise UserError("it is from a newer vfl-repro")
        return FigureData(data=read_table(folder / "data.csv"), **facts)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the figure in {folder}: {error}. Make it again.") from error


def load_scales(folder: Path) -> dict[Path, FigureData]:
    """The figure in `folder`, and those in its subfolders, such as `paper/`, by relative path."""
    others = [file.parent for file in sorted(folder.glob(f"*/{FACTS}"))]
    own = [folder] if (folder / FACTS).exists() or (folder.is_dir() and not others) else []
    found = {path.relative_to(folder): load(path) for path in (*others, *own)}
    empty = pd.DataFrame(columns=COLUMNS)
    absent = FigureData(folder.name, "none", empty, missing=["no numbers are stored."])
    return found or {Path(): absent}


def write(folder: Path, spec: Mapping[str, Any], figure: FigureData) -> list[Section]:
    """Write every file of one figure, and return its part of the report."""
    write_table(folder / "data.csv", figure.data)
    facts = {name: value for name, value in vars(figure).items() if name != "data"}
    write_json(folder / FACTS, {"format_version": FORMAT_VERSION, **facts})
    verdicts, caption = figure.verdicts(spec), figure.caption(spec)
    write_table(folder / "claims.csv", verdicts.round(5))
    numbers = plots.plotted_numbers(spec, figure.data)
    write_table(folder / "plotted.csv", numbers)
    title, table = figure.heading(spec), readable_verdicts(verdicts)
    lines = "".join(f"- {text_tables.markdown_text(line)}\n" for line in caption)
    write_text(folder / "claims.md", f"# {title}\n\n{lines}\n{text_tables.markdown(table)}")
    if numbers.empty:
        return [Section(title, " ".join(caption), table=table)]
    with styled():
        picture = plots.draw(spec, numbers, caption)
        # Without a date, the same numbers give the same file.
        for suffix, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
            with atomic_path(folder / f"{figure.name}.{suffix}") as scratch:
                picture.savefig(scratch, dpi=120, metadata=metadata)
    if spec.get("table"):
        wide, text = _wide(spec, numbers), " ".join([f"{spec['title']}.", *caption])
        page = f"{text_tables.markdown(wide)}\n{text_tables.markdown_text(text)}\n"
        write_text(folder / f"{figure.name}.md", page)
        write_text(folder / f"{figure.name}.tex", text_tables.latex(wide, text))
    return [Section(title, figure=picture, table=table if len(table) else None)]


def readable_verdicts(verdicts: pd.DataFrame) -> pd.DataFrame:
    effects = [show_interval(Interval(r.effect, r.low, r.high)) for r in verdicts.itertuples()]
    table = verdicts.assign(effect=effects)
    shown = ["claim", "panel", "verdict", "scale", "effect", "n", "rule", "published"]
    return table[shown].fillna("").rename(columns=str.capitalize)


def claims_summary(figures: Sequence[tuple[Mapping[str, Any], FigureData]]) -> str:
    """A Markdown line for each claim, at the largest scale at which its figure is stored."""
    largest = {f.name: f.verdicts(s) for s, f in reversed(figures)}
    rows = []
    for name in reversed(largest):
        for claim, panels in largest[name].groupby("claim", sort=False):
            counts = panels["verdict"].value_counts()
            verdicts = [v if len(panels) == 1 else f"{v} ({n})" for v, n in counts.items()]
            rows.append((name, claim, ", ".join(verdicts), panels["scale"].iloc[0]))
    return text_tables.markdown(pd.DataFrame(rows, columns=["Figure", "Claim", "Verdict", "Scale"]))


def _wide(spec: Mapping[str, Any], numbers: pd.DataFrame) -> pd.DataFrame:
    """A row for each series and a column for each panel."""
    rows: dict[str, dict[str, str]] = {}
    for row in numbers.itertuples():
        cell = show_interval(Interval(row.mean, row.low, row.high))
        cell += f" (published: {show(row.published)})" if pd.notna(row.published) else ""
        rows.setdefault(row.series, {spec["table"]: row.series})[row.panel] = cell
    return pd.DataFrame(rows.values())
