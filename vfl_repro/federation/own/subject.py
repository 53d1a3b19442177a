"""The subject of a Python call: a user's modules, and arrays or frames."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor, nn

from vfl_repro.data.splits import Groups, gather, groups_of_shares, split_rows
from vfl_repro.data.types import Client, Coding, Features, Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import Share, arrays_of
from vfl_repro.federation.own.architecture import OwnArchitecture, require_modules, thaw
from vfl_repro.federation.own.arrays import as_array
from vfl_repro.federation.own.categories import one_hot_groups
from vfl_repro.federation.own.findings import spread_out, users_code
from vfl_repro.federation.own.validator import Frozen, validate
from vfl_repro.federation.subject import Subject
from vfl_repro.records.notes import OWN_TOP, as_note
from vfl_repro.support.cache import digest
from vfl_repro.support.fingerprint import identify
from vfl_repro.support.runtime import choose_device, full_precision

EXACT_IN_FLOAT32 = 2**24
PROBE_ROWS = 128
NO_TRAINING = "It needs a training. Pass training_features and training_labels."


class Samples(NamedTuple):
    """As the user gave them: each client's features, the labels, and whom each row is about."""

    features: Any
    labels: Any
    groups: Any = None


class OwnSubject(Subject):
    """The frozen model is measured on `test`, and copies are trained on `training`.

    Either may be missing. `seed` splits the training rows, unless all of them are to be trained on
    (`keeps_all_rows`). `training_settings` are those of a `TrainedModel`.
    """

    def __init__(
        self,
        bottoms: Any,
        top: Callable[[Any], Any],
        *,
        test: Samples | None = None,
        training: Samples | None = None,
        names: Sequence[str] | None = None,
        outputs: str | None,
        device: str,
        seed: int = 0,
        keeps_all_rows: bool = False,
        training_settings: Mapping[str, Any] | None = None,
    ) -> None:
        keys = list(bottoms) if isinstance(bottoms, Mapping | nn.ModuleDict) else None
        self._bottoms = _in_order(bottoms, keys)
        self._top = top
        self._test = _listed(test, keys)
        self._training = _listed(training, keys)
        numbered = [f"client {number}" for number in range(1, len(self._bottoms) + 1)]
        self._names = list(map(str, keys or numbered if names is None else names))
        self._outputs = outputs
        self.device = choose_device(device)
        self.may_move = device == "auto"
        self._seed = seed
        self._keeps_all_rows = keeps_all_rows
        self._training_settings = {**(training_settings or {}), "seed": seed}
        for samples in filter(None, (self._test, self._training)):
            if not len(self._bottoms) == len(samples.features) == len(self._names):
                raise UserError(
                    f"There are {len(self._bottoms)} bottom models, {len(samples.features)} "
                    f"feature arrays and {len(self._names)} client names. Give one of each per "
                    "client, also for training_features."
                )

    has_weights = True
    is_built_in = False
    label_holder = None
    dropped = ()
    schema = None

    @property
    def names(self) -> list[str]:
        return self._names

    @property
    def notes(self) -> list[str]:
        return self._notes_on_decision()

    @property
    def _test_labels(self) -> np.ndarray:
        return self._checked.test.labels

    @cached_property
    def clients(self) -> tuple[Client, ...]:
        if self._test is None:
            return self.data.clients
        shares = self._checked.training or self._checked.test.features
        return tuple(map(client_of, self.names, self._test.features, shares))

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        return _class_names(self._checked)

    @property
    def checksum(self) -> str:
        return digest(self._checked.test.features, self._checked.test.labels)

    def frozen(self, split: str = "test") -> Frozen:
        return self._checked.at(self.decision)

    @cached_property
    def _checked(self) -> Frozen:
        return self._validated()

    def _validated(self) -> Frozen:
        """The model on the test rows, or on the training rows if it was given no others."""
        if self._test is None:
            return self._checked_for_training
        features, labels, _ = self._training or Samples(None, None)
        check = partial(
            validate,
            self._bottoms,
            self._top,
            self._test.features,
            self._test.labels,
            names=self.names,
            outputs=self._outputs,
            training=features,
            training_labels=labels,
        )
        return self._where_it_runs(lambda device: check(device=device))

    @cached_property
    def _checked_for_training(self) -> Frozen:
        if self._training is None or self._training.labels is None:
            raise UserError(NO_TRAINING)
        require_modules([*self._bottoms, self._top])
        check = partial(
            validate,
            self._bottoms,
            self._top,
            self._training.features,
            self._training.labels,
            names=self.names,
            outputs=self._outputs,
            to_train=True,
        )
        return self._where_it_runs(lambda device: check(device=device))

    @cached_property
    def data(self) -> VerticalData:
        """The training rows, with one array for each client."""
        checked = self._checked_for_training
        assert self._training is not None
        shares = list(map(packed, checked.test.features, self.names))
        labels = checked.test.labels
        groups = self._groups(shares, labels)
        if self._keeps_all_rows:
            nothing = Split(tuple(share[:0] for share in shares), labels[:0])
            splits = (Split(tuple(shares), labels), nothing, nothing)
            notes = checked.notes
        else:
            rows = split_rows(labels, self._seed, groups=groups.numbers)
            splits = gather(shares, labels, rows)
            notes = [note for note in checked.notes if as_note(note).kind != OWN_TOP]
        train, validation, test = splits
        return VerticalData(
            name="your data",
            train=train,
            validation=validation,
            test=test,
            clients=tuple(map(client_of, self.names, self._training.features, shares)),
            class_names=_class_names(checked),
            checksum=digest(shares, labels),
            notes=(*notes, *groups.notes),
            largest_group=groups.largest,
        )

    def _groups(self, shares: Sequence[Features], labels: np.ndarray) -> Groups:
        """The training rows that belong together: copies, and those about one person."""
        assert self._training is not None
        given = self._training.groups
        if given is None:
            given = _repeated_index(self._training)
        if given is None:
            return groups_of_shares(shares)
        order = getattr(self._training.labels, "index", None)
        have_indexes = isinstance(given, pd.Series) and isinstance(order, pd.Index)
        if have_indexes and not given.index.equals(order):
            raise UserError("groups and the labels differ in their index. Give both one order.")
        people = as_array(given)
        if people.shape != labels.shape:
            raise UserError(
                f"The groups must hold one value for each of the {len(labels):,} training rows, "
                "such as the ID of the person that it is about."
            )
        return groups_of_shares(shares, pd.factorize(people)[0])

    def fresh(self) -> OwnArchitecture:
        return self._architecture

    @cached_property
    def _architecture(self) -> OwnArchitecture:
        checked = self._checked_for_training
        bottoms = list(self._bottoms)
        for client, share in enumerate(checked.test.features):
            if isinstance(share, tuple):
                adapted = checked.bottoms[client]
                thaw(adapted, bottoms[client])
                bottoms[client] = Unpacking(adapted, share)
        network = SimpleNamespace(bottoms=bottoms, top=self._top)
        outputs: Any = self._outputs or "logits"
        return OwnArchitecture(network, outputs, **self._training_settings)

    def test_rows(self) -> Split:
        test = self._checked.test
        pairs = zip(map(packed, test.features, self.names), self.data.train.features, strict=True)
        return Split(tuple(share.astype(like.dtype) for share, like in pairs), test.labels)

    def held_out_rows(self) -> Split:
        return self.data.test

    def for_choosing(self) -> tuple[Frozen, Split]:
        frozen = self.frozen()
        shares = frozen.training
        labels = frozen.training_labels
        if shares is None or labels is None:
            raise UserError(NO_TRAINING)
        arrays = [array for share in shares for array in arrays_of(share)]
        # As `data` is split, so that no fresh training has seen the rows for choosing either.
        rows = split_rows(labels, self._seed, groups=self._groups(arrays, labels).numbers)
        kept = np.concatenate([rows.train, rows.validation])
        held_out = rows.test
        training = [_rows(share, kept) for share in shares]
        choosing = Split(tuple(_rows(share, held_out) for share in shares), labels[held_out])
        return replace(frozen, training=training, training_labels=labels[kept]), choosing

    @torch.no_grad()
    def identity(self) -> dict[str, str]:
        """By what the model computes, which also serves for TorchScript and for any function."""
        frozen = self._checked
        joined = torch.cat(frozen.embeddings, dim=1)
        clean = joined[spread_out(len(joined), PROBE_ROWS)]
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)).to(clean)
        with full_precision():
            answers = frozen.answers(torch.cat([clean, clean + noise * clean.std(0) / 10]))
        modules = [part for part in (*self._bottoms, self._top) if isinstance(part, nn.Module)]
        arrays = [joined.cpu().numpy(), answers.cpu().numpy()]
        widths = [part.shape[1] for part in frozen.embeddings]
        return {
            "model": digest(arrays, widths, list(map(identify, modules))),
            "training_features": digest(frozen.training, frozen.training_labels),
        }


def _listed(samples: Samples | None, keys: list[Any] | None) -> Samples | None:
    if samples is None or samples.features is None:
        return None
    return samples._replace(features=_in_order(samples.features, keys))


def _in_order(given: Any, keys: list[Any] | None) -> list[Any]:
    """One item for each client. With the bottoms by name, the others may be by name too."""
    if isinstance(given, Mapping | nn.ModuleDict):
        if keys is None or set(given) != set(keys):
            raise UserError(
                "To give clients by name, use the same keys for the bottoms and the features."
            )
        return [given[key] for key in keys]
    if not isinstance(given, Sequence | nn.ModuleList | np.ndarray | Tensor):
        raise UserError(
            f"Got one {type(given).__name__} where a list is needed. Give one bottom model and "
            "one array of features per client."
        )
    return list(given)


def _rows(share: Any, rows: np.ndarray) -> Any:
    return tuple(array[rows] for array in share) if isinstance(share, tuple) else share[rows]


@torch.no_grad()
def _class_names(frozen: Frozen) -> tuple[str, ...]:
    joined = torch.cat([part[:2] for part in frozen.embeddings], dim=1)
    with users_code("The top model failed during the run: {}.".format):
        count = max(2, frozen.answers(joined).shape[1])
    return tuple(frozen.class_names or map(str, range(count)))


def client_of(name: str, given: Any, share: Share) -> Client:
    """With a frame's column names, and the categories that its one-hot columns stand for."""
    if isinstance(share, tuple) or share.ndim > 2 or sparse.issparse(share):
        return Client(name)
    table = share.reshape(len(share), -1)
    inputs = given.values() if isinstance(given, Mapping) else given
    frames = list(inputs) if isinstance(given, Mapping | tuple) else [given]
    headers = [str(column) for frame in frames for column in getattr(frame, "columns", ())]
    if len(headers) != table.shape[1]:
        headers = [f"column {number}" for number in range(1, table.shape[1] + 1)]
    columns = _codings(table, headers)
    return Client(
        name,
        holds=tuple(column for column, _ in columns),
        widths=tuple(coding.width for _, coding in columns),
        categorical=tuple(column for column, coding in columns if coding.categories),
        codings=tuple(coding for _, coding in columns),
    )


def _codings(table: np.ndarray, headers: Sequence[str]) -> list[tuple[str, Coding]]:
    """A `Coding` describes features of 0 and 1, so scaled one-hot columns stay numbers here."""
    flags = {
        place: np.flatnonzero(column)
        for place, column in enumerate(table.T)
        if np.isin(column, (0, 1)).all() and not column.all()
    }
    groups = one_hot_groups(flags, len(table))
    stops = {group.places[0]: group.places[-1] + 1 for group in groups if group.complete}
    columns: list[tuple[str, Coding]] = []
    start = 0
    while start < table.shape[1]:
        if start in stops:
            columns.append(_category(headers[start : stops[start]]))
        else:
            with np.errstate(invalid="ignore"):
                whole = not np.nan_to_num(table[:, start] % 1).any()
            columns.append((headers[start], Coding(whole=whole)))
        start += columns[-1][1].width
    return columns


def _category(headers: Sequence[str]) -> tuple[str, Coding]:
    """Its name and values, from headers as pandas.get_dummies writes them."""
    stems = [header.split("_")[:-1] for header in headers]
    common = takewhile(lambda words: len(set(words)) == 1, zip(*stems, strict=False))
    prefix = "_".join(words[0] for words in common)
    values = tuple(header.removeprefix(f"{prefix}_") for header in headers)
    return prefix or f"{headers[0]} to {headers[-1]}", Coding(values)


def packed(share: Share, name: str) -> Features:
    """A client's inputs side by side in one array, since a training takes one for each client."""
    if not isinstance(share, tuple):
        return share
    arrays = [array for array in share if isinstance(array, np.ndarray)]
    if len(arrays) < len(share):
        raise UserError(f"{name} has a sparse input among several. Give it as a dense array.")
    wide = any(
        array.dtype == np.float64 or np.abs(array * 1.0).max() > EXACT_IN_FLOAT32
        for array in arrays
    )
    flat = [array.reshape(len(array), -1) for array in arrays]
    return np.concatenate(flat, axis=1, dtype=np.float64 if wide else np.float32, casting="unsafe")


class Unpacking(nn.Module):
    """Hands a bottom its several inputs, from the one array that `packed` made."""

    def __init__(self, bottom: nn.Module, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self.net = bottom
        self.shapes = [array.shape[1:] for array in inputs]
        self.types = [torch.from_numpy(np.zeros(0, array.dtype)).dtype for array in inputs]

    def forward(self, joined: Tensor) -> Tensor:
        parts = joined.split([math.prod(shape) for shape in self.shapes], dim=1)
        forms = zip(parts, self.shapes, self.types, strict=True)
        return self.net(*(part.reshape(len(part), *shape).to(kind) for part, shape, kind in forms))


def _repeated_index(samples: Samples) -> pd.Index | None:
    """An index such as customer_id. One without a name repeats after any `pd.concat`."""
    features = samples.features
    shares = features.values() if isinstance(features, Mapping) else features
    for table in (samples.labels, *shares):
        index = getattr(table, "index", None)
        if isinstance(index, pd.Index) and index.name is not None and index.has_duplicates:
            return index
    return None
