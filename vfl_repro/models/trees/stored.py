"""Trees in an export, and the one way from whatever a user gives to its reading."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from vfl_repro.data.names import listing
from vfl_repro.errors import UserError
from vfl_repro.federation.decision import HIGHEST, Decision, stored_in
from vfl_repro.federation.own.findings import Findings
from vfl_repro.models.trees.columns import Column, Layout, Table, lined_up, match
from vfl_repro.models.trees.ensemble import ARRAYS, Ensemble
from vfl_repro.models.trees.libraries import read_file, read_object
from vfl_repro.models.trees.reading import Reading
from vfl_repro.models.trees.top import TreeTop
from vfl_repro.records.upgrade import upgrade_export
from vfl_repro.support.tensor_files import file_in, load_tensors, read_about

PREFIX = "trees."  # of the names of their arrays in an export


class TreeLayer(nn.Module):
    """The top of an exported model of trees. It takes and returns tensors, with no gradients."""

    def __init__(self, trees: TreeTop) -> None:
        super().__init__()
        self.trees = trees

    def forward(self, joined: Tensor) -> Tensor:
        return torch.from_numpy(self.trees(joined.detach().cpu().numpy())).to(joined.device)

    def classes_of(self, tables: Any) -> np.ndarray:
        """For each party's frame, by name or in a list, or for one with all their columns."""
        layout = self.trees.layout
        assert layout is not None
        if isinstance(tables, Mapping):
            if absent := [party for party in layout.parties if party not in tables]:
                raise UserError(
                    f"There is no table for {listing(absent)}. Give one for each party."
                )
            tables = [tables[party] for party in layout.parties]
        elif not isinstance(tables, list | tuple):
            tables = [tables] * len(layout.parties)
        if not all(isinstance(table, pd.DataFrame) for table in tables):
            raise UserError("These trees read cells as they are. Give pandas frames, not files.")
        found = Findings()
        given = dict(zip(layout.parties, tables, strict=True))
        shares, notes = layout.encode(lined_up(given, "features", None, found))
        for note in [*found.notes, *notes]:
            warnings.warn(note, stacklevel=4)
        return self.trees.classes(self.trees(np.hstack(shares)))

    def tensors(self) -> dict[str, Tensor]:
        arrays = self.trees.ensemble.arrays()
        return {PREFIX + name: torch.tensor(array) for name, array in arrays.items()}

    def describe(self) -> dict[str, Any]:
        trees = self.trees
        return {
            "width": trees.ensemble.width,
            "outputs": trees.ensemble.outputs,
            "has_probabilities": trees.ensemble.has_probabilities,
            "holds_columns": trees.holds_columns,
            "takes_missing": trees.takes_missing,
            "layout": trees.layout and trees.layout.to_data(),
        }

    @classmethod
    def rebuilt(cls, recipe: Mapping[str, Any], tensors: dict[str, Tensor]) -> Self:
        """From what `describe` gave. It takes its own out of the `tensors`."""
        arrays: dict[str, Any] = {name: tensors.pop(PREFIX + name).numpy() for name in ARRAYS}
        ensemble = Ensemble(
            **arrays,
            width=recipe["width"],
            outputs=recipe["outputs"],
            has_probabilities=recipe.get("has_probabilities", True),
        )
        ensemble.require_whole()
        top = TreeTop(
            ensemble,
            holds_columns=recipe["holds_columns"],
            takes_missing=recipe["takes_missing"],
            layout=recipe["layout"] and Layout.from_data(recipe["layout"]),
        )
        return cls(top)

    def reading(self) -> Reading:
        trees = self.trees
        columns = [Column()] * trees.ensemble.width
        if trees.layout:
            columns = [
                replace(column, name=column.title, source=None, flags=None)
                for column in trees.layout.columns
            ]
        return Reading(ensemble=trees.ensemble, columns=columns, takes_missing=trees.takes_missing)


def exported_trees(path: str | Path) -> TreeLayer | None:
    """The top of an export, if it is trees and nothing else."""
    about = read_about(file_in(path, "export"), "export")
    if about is None or "trees" not in about["top"]:
        return None
    tensors, stored = load_tensors(path, "export")
    return TreeLayer.rebuilt(upgrade_export(stored)["top"]["trees"], tensors)


def stored_decision(given: Any) -> Decision:
    """That of an export, given as its path or its top. Any other model has none."""
    if not _is_path(given):
        return stored_in(given)
    about = read_about(file_in(given, "export"), "export")
    return HIGHEST if about is None else Decision(**upgrade_export(about)["decision"])


def read_trees(given: Any) -> Reading:
    """From a library's object or file, or from an export or its top."""
    if not _is_path(given):
        return given.reading() if isinstance(given, TreeLayer) else read_object(given)
    path = Path(given).expanduser()
    layer = exported_trees(path)
    if layer is None:
        return read_file(path)
    if layer.trees.holds_columns and not layer.trees.layout:
        raise UserError(
            f"{path} takes a dataset's scaled features, and not a table's cells. Audit it with "
            "model=trees model.weights=DIR, or give load_model(DIR).top with such features."
        )
    return layer.reading()


def top_for(given: Any, titles: Sequence[str | None] | None, rows: np.ndarray) -> TreeTop:
    """A user's trees as the top of these joined `rows`, such as those of a run's evidence.

    `titles` are those of their layout's columns. With None the rows are in the model's own order.
    """
    reading = read_trees(exported_trees(given) or given if _is_path(given) else given)
    if rows.shape[1] != reading.ensemble.width:
        raise UserError(
            f"The trees have {reading.ensemble.width:,} columns, and the rows {rows.shape[1]:,}."
        )
    order = np.arange(rows.shape[1])
    if titles and all(titles):
        table = Table(pd.DataFrame(rows, columns=list(titles)), has_names=True)
        order = match(reading.columns, {"the rows": table}).order
    return reading.top(rows, order, holds_columns=titles is not None)


def _is_path(given: Any) -> bool:
    return isinstance(given, str | PathLike)
