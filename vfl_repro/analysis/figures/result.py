"""A figure's stored numbers, and what they speak for."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vfl_repro.analysis.figures import claims
from vfl_repro.analysis.figures.measures import COLUMNS
from vfl_repro.errors import UserError
from vfl_repro.records.record import write_json
from vfl_repro.records.tables import read_table, write_table

FORMAT_VERSION = 2
FACTS = "figure.json"
Spec = Mapping[str, Any]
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
    """`data` has a row per measured value. `reduced` lists how the jobs differ from the paper's
    settings, `notes` has the records' notes, `missing` what could not be run, and `redrawn` the
    seeds that differ between replicates."""

    name: str
    scale: str
    data: pd.DataFrame
    reduced: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    data_checksums: dict[str, str] = field(default_factory=dict)
    protocol: str = "strict"
    redrawn: list[str] = field(default_factory=list)

    def scope(self, spec: Spec) -> claims.Scope:
        departs = self.scale == "paper" and bool(self.reduced or self.notes)
        scale = "paper, with departures" if departs else self.scale
        over = "seeds" if self.redrawn else "one run"
        if "study=leakage" in spec["base"] and not self.redrawn:
            over = "the images of one run"
        elif self.redrawn and "study=evasion" in spec["base"]:
            over = ", ".join(words for key, words in REDRAWN.items() if key in self.redrawn)
            shared = [name for key, name in SHARED.items() if key not in self.redrawn]
            over += f", for one {' and '.join(shared)}" if shared else ""
        return claims.Scope(scale, self.protocol, over, one_run=not self.redrawn)

    def heading(self, spec: Spec) -> str:
        return f"{self.name}: {spec['title']} ({self.protocol}; {self.scope(spec).scale})"

    def caption(self, spec: Spec) -> list[str]:
        scope = self.scope(spec)
        chosen = "protocol=" in spec["base"]
        meaning = f" ({PROTOCOLS[self.protocol]})" if self.protocol in PROTOCOLS and chosen else ""
        lines = [
            f"{spec['title']}. {spec.get('about', '')}".strip(),
            f"Protocol: {self.protocol}{meaning}. Scale: {scope.scale}. "
            f"Means and Student's 95% intervals are over {scope.over}.",
        ]
        lines += [ASR_OVER_BATCH] if self._plots_asr_over_batch(spec) else []
        lines += [f"Reduced: {'; '.join(self.reduced)}."] if self.reduced else []
        lines += [" ".join(self.notes)] if self.notes else []
        return lines + [f"Missing: {line}" for line in self.missing]

    def _plots_asr_over_batch(self, spec: Spec) -> bool:
        given = re.findall(r"\basr_over=(\w+)", " ".join([spec["base"], *self.reduced]))
        over_batch = given[-1] == "batch" if given else self.protocol == "authors"
        return over_batch and any("asr" in plot["measure"] for plot in spec.get("plots", []))

    def verdicts(self, spec: Spec) -> pd.DataFrame:
        return self.renamed(claims.judge(spec.get("claims", []), self.distinct, self.scope(spec)))

    @property
    def distinct(self) -> pd.DataFrame:
        """The data, with one panel for both goals where two classes made them the same runs."""
        data = self.data
        values = {name: rows["value"].to_numpy() for name, rows in data.groupby("panel")}
        for name, own in values.items():
            task = str(name).removesuffix(", targeted")
            if np.array_equal(own, values.get(f"{task}, untargeted", []), equal_nan=True):
                data = data[data["panel"] != name].replace({"panel": {f"{task}, untargeted": task}})
        return data

    def renamed(self, table: pd.DataFrame) -> pd.DataFrame:
        """`table`, with each stand-in under its own name, not that of the dataset it replaces."""
        stand_ins = re.findall(r"A stand-in, not (.+?): (?:([^:]+?) has )?", " ".join(self.notes))
        for dataset, own in stand_ins:
            for column in {"panel", "series"} & set(table):
                named = table[column].astype(str).str.replace(dataset, own or "Stand-in images")
                table = table.assign(**{column: named})
        return table


def save(folder: Path, figure: FigureData) -> None:
    write_table(folder / "data.csv", figure.data)
    facts = {name: value for name, value in vars(figure).items() if name != "data"}
    write_json(folder / FACTS, {"format_version": FORMAT_VERSION, **facts})


def load(folder: Path) -> FigureData:
    try:
        facts = json.loads((folder / FACTS).read_text(encoding="utf-8-sig"))
        if (version := facts.pop("format_version")) > FORMAT_VERSION:
            raise UserError("it is from a newer vfl-repro")
        data = read_table(folder / "data.csv", text=("measure", "panel", "series"))
        figure = FigureData(data=data, **facts)
        return _upgraded(figure) if version == 1 else figure
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the figure in {folder}: {error}. Make it again.") from error


def _upgraded(figure: FigureData) -> FigureData:
    """Version 1 had one protocol, varied one seed, and stored a budget that was never enough."""
    data = figure.data
    if not data["measure"].str.startswith("psnr").any():
        figure.redrawn = ["model.seed" if figure.name == "ets_table1" else "seed"]
    budgets = re.findall(r"(?:^|; )threat\.queries=(\d+)", "; ".join(figure.reduced)) or [2000]
    never = (data["measure"] == "queries_to_half") & (data["value"] == int(budgets[-1]))
    figure.data = data.assign(value=data["value"].mask(never, np.inf))
    return figure


def load_scales(folder: Path) -> dict[Path, FigureData]:
    """The figure in `folder`, and those in its subfolders, such as `paper/`, by relative path."""
    others = [file.parent for file in sorted(folder.glob(f"*/{FACTS}"))]
    own = [folder] if (folder / FACTS).exists() or (folder.is_dir() and not others) else []
    found = {path.relative_to(folder): load(path) for path in (*others, *own)}
    empty = pd.DataFrame(columns=COLUMNS)
    absent = FigureData(folder.name, "none", empty, missing=["no numbers are stored."])
    return found or {Path(): absent}
