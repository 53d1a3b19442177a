"""model=trees: boosted trees that are trained on the dataset, or a user's from their file."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch

from vfl_repro.data import limits
from vfl_repro.data.kept import KeptParties
from vfl_repro.data.names import listing
from vfl_repro.data.splits import gather
from vfl_repro.data.types import Cells, Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import take
from vfl_repro.federation.own.labels import other_readings
from vfl_repro.federation.own.validator import Frozen
from vfl_repro.federation.subject import CPU, Subject
from vfl_repro.models.settings import TreeModelSettings
from vfl_repro.models.trees.columns import Table
from vfl_repro.models.trees.ensemble import Ensemble
from vfl_repro.models.trees.libraries import read_object
from vfl_repro.models.trees.stored import exported_trees, read_trees, stored_decision
from vfl_repro.models.trees.subject import NO_NETWORK, Columns, frozen_columns, with_trees
from vfl_repro.models.trees.top import TreeTop
from vfl_repro.support import cache
from vfl_repro.support.identity import code_identity
from vfl_repro.support.tensor_files import file_in, read_about

COLUMN_SHARE = 0.8  # that each split chooses from, by `seed`
OWN_MODEL = (
    "Your own model. The samples are the dataset's test split; if the model was trained on any of "
    "them, its accuracy is overstated."
)


def joined(split: Split) -> np.ndarray:
    """All clients' features side by side."""
    width = sum(int(np.prod(share.shape[1:])) for share in split.features)
    limits.require_values(len(split) * width, "For trees the data must be dense, and it")
    shares = take(split.features, np.arange(len(split)), CPU)
    return torch.cat([share.flatten(1) for share in shares], dim=1).numpy()


class TreeModel(TreeModelSettings):
    """Boosted trees, each of whose splits belongs to the client that holds its column.

    Args:
        weights: The file of a trained model of XGBoost or LightGBM, or the folder of an export.
            None trains scikit-learn's HistGradientBoostingClassifier.
        trees: How many to train, for each class where there are more than two.
        depth: The most splits from a root to a leaf.
        learning_rate: The factor on each tree's leaves.
        seed: Draws the columns that each split chooses from.
    """

    def trained(self, data: VerticalData) -> Ensemble:
        rows = joined(data.train)
        if absent := sorted(set(range(len(data.class_names))) - set(data.train.labels.tolist())):
            names = listing([data.class_names[label] for label in absent])
            raise UserError(f"No training row is of the class {names}. Use more rows.")

        def fit() -> cache.Arrays:
            from sklearn.ensemble import HistGradientBoostingClassifier

            model = HistGradientBoostingClassifier(
                max_iter=self.trees,
                max_depth=self.depth,
                max_leaf_nodes=None,
                learning_rate=self.learning_rate,
                max_features=COLUMN_SHARE,
                min_samples_leaf=int(np.clip(len(rows) // 50, 1, 20)),
                l2_regularization=1.0,
                early_stopping=False,
                random_state=self.seed,
            )
            reading = read_object(model.fit(rows, data.train.labels))
            return reading.top(rows, np.arange(rows.shape[1]), holds_columns=True).ensemble.arrays()

        settings = [self.trees, self.depth, self.learning_rate, self.seed]
        code = [code_identity([__name__]), version("scikit-learn")]
        key = cache.digest("trees", settings, rows, data.train.labels, code)
        arrays: dict[str, Any] = cache.cached_arrays("weights", key, fit)
        return Ensemble(**arrays, width=rows.shape[1])


class TreeSubject(Subject):
    """The subject of a command with `model=trees`."""

    has_trees = True
    has_weights = True  # nothing trains it again
    is_built_in = False  # so no clip is assumed

    def __init__(self, model: Any, data: VerticalData) -> None:
        super().__init__(model, data, CPU)
        self._notes: list[str] = []
        self._given: TreeTop | None = None
        if model.weights is not None:
            self._notes = [OWN_MODEL]
            self._given = self._read(str(model.weights))
            self.stored_decision = stored_decision(str(model.weights))

    @property
    def is_trained_here(self) -> bool:
        return self._given is None

    def without(self, parties: KeptParties) -> "TreeSubject":
        """With trees that are trained on the other parties' columns."""
        left = TreeSubject(self.model, parties.data(self.data))
        left.decision = self.decision
        left._notes = [parties.note]
        return left

    def _read(self, weights: str) -> TreeTop:
        """A model of a table's cells also changes the data, to those cells in its own codes."""
        layer = exported_trees(weights)
        if layer is not None and not layer.trees.holds_columns:
            raise UserError(f"{weights} has bottoms below its trees. Use model=own.")
        if layer is not None and layer.trees.layout is None:
            top = layer.trees
            if top.ensemble.width != joined(self.data.test).shape[1]:
                raise UserError(f"{weights} was trained on other features than this dataset has.")
        elif self.data.cells is None:
            raise UserError(
                f"model.weights={weights} is a model of a table, and this dataset is none. Give "
                "the file with dataset=table, or the files with dataset=parties."
            )
        else:
            top = self._on_cells(weights, self.data.cells)
        about = read_about(file_in(weights, "export"), "export") or {}
        names = tuple(about.get("trained_classes") or self.class_names)
        if top.ensemble.classes != len(self.class_names) or names != tuple(self.class_names):
            raise UserError(
                f"model.weights={weights} has {top.ensemble.classes} classes, which are not this "
                f"dataset's: {listing(self.class_names, 30)}. Give it samples of just its classes."
            )
        test = self.data.test
        self._notes += other_readings(top(joined(test)), "logits", test.labels)
        return top

    def _on_cells(self, weights: str, cells: Cells) -> TreeTop:
        tables = {
            party: _table(held, cells.categories[party]) for party, held in cells.values.items()
        }
        columns = Columns(read_trees(weights), tables)
        shares = columns.encode(list(tables.values()))
        top = columns.top(list(tables.values()), shares)
        train, validation, test = gather(shares, cells.labels, cells.rows)
        self._data = replace(
            self.data,
            train=train,
            validation=validation,
            test=test,
            clients=columns.clients(train.features),
        )
        self._notes += columns.notes
        return top

    @cached_property
    def _top(self) -> TreeTop:
        model: Any = self.model
        # A dataset fills in the missing cells before the trees that it trains see them.
        return self._given or TreeTop(
            model.trained(self.data), holds_columns=True, takes_missing=False
        )

    def _freeze(self, rows: Split, device: torch.device) -> Frozen:
        return frozen_columns(self._top, rows, self.data.train, self._notes)

    def fresh(self) -> NoReturn:
        raise UserError(NO_NETWORK)


def _table(values: Mapping[str, np.ndarray], categories: Mapping[str, Any]) -> Table:
    cells = dict(values)
    for name, known in categories.items():
        places = np.nan_to_num(values[name], nan=-1).astype(np.int64)
        cells[name] = np.array([*known, None], object)[places]
    return Table(pd.DataFrame(cells), has_names=True)


class TreeTopSubject(Subject):
    """The subject of a command with `model=own`, whose export has trees behind its bottoms."""

    has_trees = True

    def _freeze(self, rows: Split, device: torch.device) -> Frozen:
        model: Any = self.model
        return with_trees(super()._freeze(rows, device), model.network.top.reading())

    def fresh(self) -> NoReturn:
        raise UserError(NO_NETWORK)


def subject_of(model: Any, data: VerticalData, device: torch.device) -> Subject:
    """For a `TreeModel`, or for an `OwnModel` that is an export of trees."""
    if isinstance(model, TreeModel):
        return TreeSubject(model, data)
    if model.network.top.trees.holds_columns:
        return TreeSubject(TreeModel(model.weights), data)
    return TreeTopSubject(model, data, device)
