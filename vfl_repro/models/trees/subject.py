"""The subjects whose top is an ensemble of trees: with no bottoms, or behind a user's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch
from torch import nn

from vfl_repro.data.types import Client, Coding, Split
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import embed, take
from vfl_repro.federation.own.arrays import Input
from vfl_repro.federation.own.findings import Findings
from vfl_repro.federation.own.joins import with_join
from vfl_repro.federation.own.labels import from_zero, other_readings, read_labels
from vfl_repro.federation.own.subject import OwnSubject, Samples, client_of
from vfl_repro.federation.own.top import OwnTop
from vfl_repro.federation.own.validator import Deployed, Frozen
from vfl_repro.federation.subject import CPU
from vfl_repro.models.trees.columns import Column, Table, lined_up, match
from vfl_repro.models.trees.libraries import read_object, trees_in
from vfl_repro.models.trees.reading import Reading
from vfl_repro.models.trees.stored import TreeLayer, read_trees, stored_decision
from vfl_repro.models.trees.top import TreeTop, trees_of
from vfl_repro.support.cache import digest
from vfl_repro.support.runtime import full_precision, seeded

NO_NETWORK = (
    "This is measured by training networks, and the model is an ensemble of trees. Of trees, "
    "study=audit and study=evasion measure which decisions a party can flip, and the audit also "
    "what it learns of the labels."
)


def own_subject(bottoms: Any, top: Any, *, join: str = "concat", **given: Any) -> OwnSubject:
    """The subject of a Python call. The other arguments are those of an `OwnSubject`."""
    subject = _subject_for(bottoms, top, join, given)
    subject.stored_decision = stored_decision(top)
    return subject


def _subject_for(bottoms: Any, top: Any, join: str, given: dict[str, Any]) -> OwnSubject:
    if join != "concat" or top is None:
        if bottoms is None:
            raise UserError("Without bottoms, give an ensemble of trees as the top, and no join.")
        return OwnSubject(bottoms, with_join(top, join), **given)
    is_file = isinstance(top, str | PathLike)
    if isinstance(top, TreeLayer) and top.trees.holds_columns:
        bottoms = None
    if bottoms is None:
        return OwnColumns(read_trees(top), **given)
    if is_file or isinstance(top, TreeLayer):
        return OwnTreeTop(bottoms, read_trees(top), **given)
    if (model := trees_in(top)) is None:
        return OwnSubject(bottoms, top, **given)
    is_callable = callable(top) or hasattr(top, "predict_proba")
    return OwnTreeTop(bottoms, top if is_callable else read_object(model), **given)


def frozen_columns(
    top: TreeTop, test: Split, training: Split | None, notes: Sequence[str] = ()
) -> Frozen:
    """Trees on the columns that the clients hold, so that each bottom passes its own on."""
    shares = take(test.features, np.arange(len(test)), CPU)
    embeddings = [share.reshape(len(test), -1) for share in shares]
    shapes = [tuple(part.shape[1:]) for part in embeddings]
    library = OwnTop(top.replay, shapes, form="joined", dtype="float32", numpy=True)
    outputs = top.ensemble.outputs
    return Frozen(
        bottoms=[nn.Flatten() for _ in shares],
        top=top,
        outputs=outputs,
        test=test,
        embeddings=embeddings,
        training=None if training is None else list(training.features),
        training_labels=None if training is None else training.labels,
        notes=notes,
        deployed=top.library and Deployed(library, outputs),
    )


def training_columns(frozen: Frozen, rows: np.ndarray) -> list[np.ndarray]:
    """What each client gives the trees for these training rows."""
    assert frozen.training is not None
    device = frozen.embeddings[0].device
    with seeded(0), full_precision():
        pairs = zip(frozen.bottoms, frozen.training, strict=True)
        return [embed(*pair, rows, device).float().cpu().numpy() for pair in pairs]


def with_trees(frozen: Frozen, reading: Reading) -> Frozen:
    """A model whose top is these trees, with that top in its plain form."""
    rows = torch.cat(frozen.embeddings, dim=1).cpu().numpy()
    if any(column.categories for column in reading.columns) or reading.category_lists:
        raise UserError("The trees take named categories, and embeddings are numbers.")
    top = reading.top(rows, np.arange(reading.ensemble.width), holds_columns=False)
    if frozen.deployed is not None:
        scores = top(rows)
        decided = frozen.deployed.decisions(torch.cat(frozen.embeddings, dim=1))
        if (scores.max(1) - scores[np.arange(len(rows)), decided] > top.ensemble.slack).any():
            raise UserError("The top decides otherwise than its trees do.")
    notes = [*frozen.notes, *reading.notes]
    return replace(frozen, top=top, outputs=top.ensemble.outputs, notes=notes)


class Columns:
    """An ensemble on the parties' tables.

    Args:
        reading: The ensemble.
        tables: Each party's rows, by its name. They settle who holds which column.
    """

    def __init__(self, reading: Reading, tables: Mapping[str, Table]) -> None:
        self.reading = reading
        self.layout, self.order, notes = match(reading.columns, tables, reading.category_lists)
        self.notes = [*reading.notes, *notes]

    def encode(self, tables: Sequence[Table]) -> list[np.ndarray]:
        shares, notes = self.layout.encode(tables)
        self.notes += notes
        return shares

    def top(self, tables: Sequence[Table], shares: Sequence[np.ndarray]) -> TreeTop:
        """Checked against the library on these rows, as the user has them and as encoded."""
        rows = np.hstack(shares)
        top = self.reading.top(rows, self.order, holds_columns=True)
        if self.reading.answers is not None:
            self.reading.check_answers(self._frame(tables), top, rows)
        return replace(top, layout=self.layout)

    def _frame(self, tables: Sequence[Table]) -> pd.DataFrame:
        """As the user would hand these rows to the model."""
        pairs = list(zip(self.layout.columns, self.layout.cells(tables), strict=True))
        frame = {}
        for place, joined in enumerate(np.argsort(self.order)):
            column, cells = pairs[joined]
            frame[place if column.name is None else column.name] = _as_given(column, cells)
        return pd.DataFrame(frame)

    def clients(self, shares: Sequence[np.ndarray]) -> tuple[Client, ...]:
        parties = zip(self.layout.parties.items(), shares, strict=True)
        return tuple(_client(party, columns, share) for (party, columns), share in parties)


def _as_given(column: Column, cells: pd.Series) -> Any:
    if column.is_category and isinstance(cells.dtype, pd.CategoricalDtype):
        return cells.array
    values = column.values(cells)
    if column.categories:
        codes = np.where((values >= 0) & (values < len(column.categories)), values, -1)
        return pd.Categorical.from_codes(codes.astype(np.int64), column.categories)
    return values


def _client(party: str, columns: Sequence[Column], share: np.ndarray) -> Client:
    names = [column.title for column in columns]
    headers = pd.DataFrame(columns=names) if all(names) else None
    client = client_of(party, headers, share)
    starts = np.cumsum([0, *client.widths[:-1]])
    codings = list(client.codings)
    for number, start in enumerate(starts):
        if columns[start].is_category and not codings[number].categories:
            codings[number] = Coding(whole=True, codes=tuple(map(str, columns[start].categories)))
    categorical = [
        name
        for name, start, coding in zip(client.holds, starts, codings, strict=True)
        if columns[start].is_category or coding.categories
    ]
    return replace(client, codings=tuple(codings), categorical=tuple(categorical))


class OwnColumns(OwnSubject):
    """A user's trees on the parties' own columns."""

    has_trees = True

    def __init__(self, reading: Reading, **given: Any) -> None:
        features = (given.get("test") or given["training"]).features
        if isinstance(features, pd.DataFrame) or not isinstance(features, Mapping | Sequence):
            raise UserError(
                f"Got one {type(features).__name__} where each party's columns are needed. Give a "
                'frame for each: {"bank": frame[[...]], "shop": frame[[...]]}.'
            )
        by_name = isinstance(features, Mapping)
        no_bottoms = dict.fromkeys(features) if by_name else [None] * len(features)
        super().__init__(no_bottoms, reading.ensemble.scores, **given)
        if not self.names or len(set(self.names)) < len(self.names):
            raise UserError("Give the columns of one party or more, and each party its own name.")
        self.device = CPU
        self._reading = reading
        self._found = Findings()

    @cached_property
    def _given(self) -> list[tuple[list[Table], np.ndarray | None]]:
        """The test rows and any training rows, each with their labels."""
        if self._test is None:
            raise UserError(NO_NETWORK)
        parts = {"features": self._test, "training features": self._training}
        return [self._lined_up(samples, what) for what, samples in parts.items() if samples]

    def _lined_up(self, samples: Samples, what: str) -> tuple[list[Table], np.ndarray | None]:
        labels = None
        if samples.labels is not None or samples is self._test:
            labels = read_labels(samples.labels, self._reading.classes)
        shares = dict(zip(self.names, samples.features, strict=True))
        is_missing = self._reading.absent_is_missing
        tables = lined_up(shares, what, labels, self._found, absent_is_missing=is_missing)
        return tables, None if labels is None else labels.values

    @cached_property
    def _columns(self) -> Columns:
        """By the training rows if there are any, since the model learnt their order."""
        return Columns(self._reading, dict(zip(self.names, self._given[-1][0], strict=True)))

    @cached_property
    def _checked(self) -> Frozen:
        columns = self._columns
        shares = [columns.encode(tables) for tables, _ in self._given]
        top = columns.top(self._given[0][0], shares[0])
        known = [labels for _, labels in self._given if labels is not None]
        numbered, names = from_zero(Input(np.concatenate(known)), top.ensemble.classes, self._found)
        labels, training_labels = np.split(numbered.values, [len(known[0])])
        scores = top(np.hstack(shares[0]))
        notes = [*columns.notes, *self._found.notes, *other_readings(scores, "logits", labels)]
        classes = self._reading.classes
        return replace(
            frozen_columns(top, Split(tuple(shares[0]), labels), None, list(dict.fromkeys(notes))),
            training=list(shares[1]) if self._training else None,
            training_labels=training_labels if len(known) > 1 else None,
            class_names=names or ([] if classes is None else list(map(str, classes))),
        )

    @cached_property
    def clients(self) -> tuple[Client, ...]:
        shares: Any = self._checked.training or self._checked.test.features
        return self._columns.clients(shares)

    @property
    def _checked_for_training(self) -> NoReturn:
        raise UserError(NO_NETWORK)

    def identity(self) -> dict[str, str]:
        frozen = self._checked
        top: Any = frozen.top
        return {
            "model": digest(top.ensemble, frozen.test.features),
            "training_features": digest(frozen.training, frozen.training_labels),
        }


class OwnTreeTop(OwnSubject):
    """A user's bottoms below trees. Trees that cannot be read stay a function like any other.

    Args:
        bottoms: As for an `OwnSubject`.
        top: The library's object or its method, or a reading of what cannot be called.
    """

    def __init__(self, bottoms: Any, top: Any, **given: Any) -> None:
        self._reading = top if isinstance(top, Reading) else None
        if self._reading:
            top = self._reading.scores or self._reading.ensemble.scores
            given["outputs"] = self._reading.ensemble.outputs
        super().__init__(bottoms, top, **given)

    @property
    def has_trees(self) -> bool:  # type: ignore[override]
        return trees_of(self._checked.top) is not None

    @cached_property
    def _checked(self) -> Frozen:
        frozen = self._validated()
        try:
            return with_trees(frozen, self._reading or read_object(self._top))
        except UserError as error:
            note = f"The trees are attacked as a black box, and nothing is proved of them. {error}"
            return replace(frozen, notes=[*frozen.notes, note])

    def identity(self) -> dict[str, str]:
        identity = super().identity()
        trees = trees_of(self._checked.top)
        return identity | {"model": digest(identity["model"], trees and trees.ensemble)}
