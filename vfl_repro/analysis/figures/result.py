"""A figure's stored numbers, and what they speak for."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.analysis import names
from vfl_repro.analysis.figures import bands, claims
from vfl_repro.analysis.figures.measures import COLUMNS
from vfl_repro.errors import UserError
from vfl_repro.records.notes import PARTIAL_DATA, STAND_IN, as_note, load_notes, store_notes
from vfl_repro.records.record import write_json
from vfl_repro.records.tables import read_table, write_table
from vfl_repro.records.upgrade import upgrade_figure

FORMAT_VERSION = 3
FACTS = "figure.json"
Spec = Mapping[str, Any]  # the content of a figure's YAML file
# The seeds of an evasion run, and what each one draws.
REDRAWN = {
    "model.seed": "models",
    "pool_seed": "pools and targets",
    "attack_seed": "attack noise",
    "seed": "bandit seeds",
}
SHARED = {"model.seed": "model", "pool_seed": "pool"}
PROTOCOLS = {
    "authors": "as the authors' code runs",
    "strict": "ours, which departs from the authors' code",
}
ASR_OVER_BATCH = (
    "Samples that start at the goal count as failures, so an untargeted ASR is at most the clean "
    "accuracy on the samples drawn."
)


@dataclass
class FigureData:
    """The numbers of one figure at one scale, from which all its files are drawn.

    Args:
        name: The figure's name.
        scale: The name of the scale at which its jobs ran.
        data: A row for each measured value, in `measures.COLUMNS`.
        reduced: The overrides by which its jobs differ from the paper's settings.
        notes: The notes of its records, as its caption gives them.
        missing: A sentence on each thing that could not be run.
        data_checksums: Each dataset's checksum.
        protocol: The protocol of its jobs.
        redrawn: The seeds that differ between its replicates.
    """

    name: str
    scale: str
    data: pd.DataFrame
    reduced: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    data_checksums: dict[str, str] = field(default_factory=dict)
    protocol: str = "strict"
    redrawn: list[str] = field(default_factory=list)

    @property
    def has_published_setup(self) -> bool:
        """Whether its jobs had the paper's settings and data."""
        other_data = any(as_note(note).kind in (PARTIAL_DATA, STAND_IN) for note in self.notes)
        same_settings = self.scale == "paper" and self.protocol == "authors" and not self.reduced
        return same_settings and not other_data

    @property
    def distinct(self) -> pd.DataFrame:
        """The data, with one panel for both goals where two classes made them the same runs."""
        data = self.data
        values = {panel: rows["value"].to_numpy() for panel, rows in data.groupby("panel")}
        for panel, own in values.items():
            task = str(panel).removesuffix(", targeted")
            untargeted = f"{task}, untargeted"
            if np.array_equal(own, values.get(untargeted, []), equal_nan=True):
                data = data[data["panel"] != panel].replace({"panel": {untargeted: task}})
        return data

    def conditions(self, spec: Spec) -> claims.Conditions:
        departs = self.scale == "paper" and bool(self.reduced or self.notes)
        scale = "paper, with departures" if departs else self.scale
        return claims.Conditions(scale, self.protocol, self._over(spec))

    def heading(self, spec: Spec) -> str:
        return f"{self.name}: {spec['title']} ({self.protocol}; {self.conditions(spec).scale})"

    def caption(self, spec: Spec) -> list[str]:
        conditions = self.conditions(spec)
        protocol = self.protocol
        if protocol in PROTOCOLS and "protocol=" in spec["base"]:
            protocol += f" ({PROTOCOLS[protocol]})"
        replicates = self.data["replicate"].nunique()
        spread = "There is one run for each setting, and so no interval."
        if self.redrawn:
            spread = (
                f"Means and Student's 95% intervals are over {replicates} replicates, "
                f"with different {conditions.over}."
            )
        lines = [
            f"{spec['title']}. {spec.get('about', '')}".strip(),
            f"Protocol: {protocol}. Scale: {conditions.scale}. {spread}",
        ]
        if on_bands := bands.described(spec, self.distinct):
            lines.append(" ".join(on_bands))
        if self._plots_asr_over_batch(spec):
            lines.append(ASR_OVER_BATCH)
        if self.reduced:
            lines.append(f"Reduced: {'; '.join(self.reduced)}.")
        if self.notes:
            lines.append(" ".join(map(names.in_caption, self.notes)))
        return lines + [f"Missing: {line}" for line in self.missing]

    def verdicts(self, spec: Spec) -> pd.DataFrame:
        replicates = spec.get("replicates", claims.MIN_REPLICATES)
        conditions = self.conditions(spec)
        judged = claims.judge(spec.get("claims", []), self.distinct, conditions, replicates)
        return self.renamed(judged)

    def renamed(self, table: pd.DataFrame) -> pd.DataFrame:
        """`table`, with each method and stand-in under its own name."""
        stand_ins = names.stand_in_names(self.notes)
        table = table.copy()
        for column in {"panel", "series"} & set(table):
            table[column] = [names.replaced(str(cell), stand_ins) for cell in table[column]]
        if "series" in table:
            table["series"] = table["series"].map(names.option_name)
        return table

    def _over(self, spec: Spec) -> str:
        """What differs between the replicates, in words."""
        if not self.redrawn:
            return "one run"
        if "study=evasion" not in spec["base"]:
            return "seeds"
        redrawn = ", ".join(words for key, words in REDRAWN.items() if key in self.redrawn)
        shared = " and ".join(words for key, words in SHARED.items() if key not in self.redrawn)
        return f"{redrawn}, for one {shared}" if shared else redrawn

    def _plots_asr_over_batch(self, spec: Spec) -> bool:
        overrides = " ".join([spec["base"], *self.reduced])
        given = re.findall(r"\basr_over=(\w+)", overrides)
        over_batch = given[-1] == "batch" if given else self.protocol == "authors"
        return over_batch and any("asr" in plot["measure"] for plot in spec.get("plots", []))


def save(folder: Path, figure: FigureData) -> None:
    write_table(folder / "data.csv", figure.data)
    facts = {name: value for name, value in vars(figure).items() if name != "data"}
    facts |= store_notes(figure.notes)
    write_json(folder / FACTS, {"format_version": FORMAT_VERSION, **facts})


def load(folder: Path) -> FigureData:
    try:
        facts = json.loads((folder / FACTS).read_text(encoding="utf-8-sig"))
        if facts["format_version"] > FORMAT_VERSION:
            raise UserError("it is from a newer vfl-repro")
        data = read_table(folder / "data.csv", text=("measure", "panel", "series"))
        facts, data = upgrade_figure(facts, data)
        facts["notes"] = load_notes(facts)
        del facts["format_version"], facts["note_kinds"]
        return FigureData(data=data, **facts)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the figure in {folder}: {error}. Make it again.") from error


def load_scales(folder: Path) -> dict[Path, FigureData]:
    """The figure in `folder`, and those in its subfolders, such as `paper/`, by relative path."""
    if not folder.is_dir():
        empty = pd.DataFrame(columns=COLUMNS)
        return {Path(): FigureData(folder.name, "none", empty, missing=["no numbers are stored."])}
    folders = [file.parent for file in sorted(folder.glob(f"*/{FACTS}"))]
    if (folder / FACTS).exists() or not folders:
        folders.append(folder)
    return {path.relative_to(folder): load(path) for path in folders}
