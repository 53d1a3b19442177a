"""Adapting one client's bottom and features, by finding out how the bottom can be called."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vfl_repro.data.types import Features
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import Share, embed, take
from vfl_repro.federation.own.arrays import Input, rounding_matters, stored, types_to_try
from vfl_repro.federation.own.copies import (
    HALVES,
    Copy,
    copies,
    is_quantised,
    is_recurrent,
    layer_names,
    require_callable,
)
from vfl_repro.federation.own.findings import (
    Findings,
    check_batches,
    first_that_works,
    repeats_itself,
    spread_out,
    takes_one_row,
    users_code,
)
from vfl_repro.federation.own.outputs import Key, pick, spoken, tensors_in
from vfl_repro.support.runtime import seeded, without_cudnn

PROBE_ROWS = 13
MAX_TYPE_CHOICES = 256
EMBEDDING_NAMES = ("embedding", "embeddings", "logits")


class OwnBottom(nn.Module):
    """Takes a tensor for each input, and returns (samples, width)."""

    def __init__(self, copy: Copy, names: Sequence[str | None], packed: bool, who: str) -> None:
        super().__init__()
        self.net = copy.model
        self.names = list(names)
        self.packed = packed
        self.who = who
        self.half_type = copy.dtype if copy.dtype in HALVES else None
        self.key: Key = None
        self.shape: tuple[int, ...] = ()  # of one sample's embedding, as the user's bottom gives it
        self.pads = False
        self.recurrent = is_recurrent(copy.model)

    def call(self, inputs: Sequence[Tensor]) -> Any:
        with without_cudnn() if self.recurrent else nullcontext():
            return self._call(inputs)

    def _call(self, inputs: Sequence[Tensor]) -> Any:
        if self.half_type:
            inputs = [x.to(self.half_type) if x.is_floating_point() else x for x in inputs]
        if self.names[0] is None:
            return self.net(tuple(inputs)) if self.packed else self.net(*inputs)
        named = dict(zip(map(str, self.names), inputs, strict=True))
        return self.net(named) if self.packed else self.net(**named)

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.pads and len(inputs[0]) == 1:
            return self(*(torch.cat([x, x]) for x in inputs))[:1]
        with users_code(partial(_failure, self.who, inputs)):
            output = pick(self.call(inputs), self.key).reshape(len(inputs[0]), -1)
        # A copy, since a module may write each answer into the same buffer.
        kept = torch.float64 if output.dtype.itemsize == 8 else torch.float32
        return output.to(inputs[0].device, kept, copy=True)


class OwnClient:
    """A bottom that is known to run, with its features in the types that it takes."""

    def __init__(
        self,
        model: Any,
        inputs: list[Input],
        who: str,
        device: torch.device,
        found: Findings,
        to_train: bool = False,
    ) -> None:
        self.to_train = to_train
        self.inputs = inputs
        self.who = who
        self.device = device
        self.found = found
        self.what = f"{who}'s bottom model"
        require_callable(model, self.what)
        self.probe = spread_out(min(map(len, inputs)), PROBE_ROWS)
        few = self.probe[:3]
        with users_code(partial(_failure, who, [given.values[few] for given in inputs])):
            self.bottom, self.types = first_that_works(
                self._ways_to_call(model), lambda way: self._find_output(*way, few)
            )
        self.random = False
        self.share = self._cast(inputs)
        self.width = int(np.prod(self.bottom.shape))

    def _ways_to_call(self, model: Any) -> Iterator[tuple[OwnBottom, tuple[np.dtype, ...]]]:
        looked_up = any("Embedding" in name for name in layer_names(model))
        names = [given.name for given in self.inputs]
        for copy in copies(model, self.what, self.device, self.to_train):
            _guard_tables(copy.model, self.who)
            options = [types_to_try(x, looked_up, copy.dtype == torch.float64) for x in self.inputs]
            for types in islice(product(*options), MAX_TYPE_CHOICES):
                for packed in (False,) if names == [None] else (False, True):
                    yield OwnBottom(copy, names, packed, self.who), types

    def _find_output(self, bottom: OwnBottom, types: Sequence[np.dtype], rows: np.ndarray) -> None:
        arrays = [
            _as(other.values[rows], kind) for other, kind in zip(self.inputs, types, strict=True)
        ]
        output = bottom.call(take(arrays, np.arange(len(rows)), self.device))
        tensors = tensors_in(output, len(rows), EMBEDDING_NAMES)
        bottom.key, embedding = next(iter(tensors.items()))
        if len(tensors) > 1 and not isinstance(bottom.key, int):
            raise UserError(
                f"{self.what} returns {', '.join(map(spoken, tensors))}, and it is not clear which "
                "is the embedding. Wrap it in a module that returns that one."
            )
        if not embedding.numel():
            raise UserError(f"{self.what} returns no values. Leave this client out.")
        if embedding.dtype in HALVES and not bottom.half_type:  # as a function or autocast gives
            self.found.unsteady.append("a bottom in half precision")
        flat = embedding.reshape(len(rows), -1)
        bottom.shape = tuple((embedding if len(embedding) == len(rows) else flat).shape[1:])
        if len(tensors) > 1:
            self.found.notes.append(f"{self.what} returns several tensors. The first was taken.")

    def _cast(self, inputs: Sequence[Input]) -> Share:
        arrays = tuple(
            _as(given.values, kind) for given, kind in zip(inputs, self.types, strict=True)
        )
        return arrays if len(arrays) > 1 else arrays[0]

    def embeddings(self) -> Tensor:
        """Of every test sample, once the bottom has been probed."""
        self._note_casts()
        if is_quantised(self.bottom.net):
            self.found.unsteady.append("a quantised bottom")
        with self.found.collecting():
            self._probe()
        with seeded(0):
            values = self._embed(np.arange(min(map(len, self.inputs))))
        missing = sum(_count_not_finite(given.values) for given in self.inputs)
        if broken := int((~values.float().isfinite()).any(1).sum()):
            fix = f"Its features have {missing:,} such values: fill them in as you do in training."
            raise UserError(
                f"{self.what} returned NaN or infinite values for {broken:,} samples. "
                + (fix if missing else "Check its weights, and the scale of its features.")
            )
        if missing:
            self.found.notes.append(
                f"{self.who}'s features have NaN or infinite values, which its bottom accepts."
            )
        return values

    def _embed(self, rows: np.ndarray) -> Tensor:
        return embed(self.bottom, self.share, rows, self.device)

    def _probe(self) -> None:
        def answer(rows: np.ndarray) -> Tensor:
            return self._embed(self.probe[rows])

        def with_one_seed(rows: np.ndarray) -> Tensor:
            with seeded(0):
                return answer(rows)

        if repeats_itself(answer, PROBE_ROWS):
            check_batches(answer, PROBE_ROWS, self.what, self.found)
            self.bottom.pads = not takes_one_row(answer, PROBE_ROWS)
        elif repeats_itself(with_one_seed, PROBE_ROWS):
            self.random = self.bottom.pads = True
            self.found.unsteady.append("a random bottom")
            self.found.notes.append(
                f"{self.what} is random even in evaluation mode. The results hold for one draw of "
                "its embeddings."
            )
        else:
            raise UserError(
                f"{self.what} answers the same input differently, even with one torch seed: it "
                "keeps state between calls, or has a random generator of its own. Make it "
                "deterministic in evaluation mode."
            )

    def _note_casts(self) -> None:
        for given, kind in zip(self.inputs, self.types, strict=True):
            if kind == np.float32 and rounding_matters(given.values):
                self.found.notes.append(
                    f"{self.what} takes only float32, which changes some of its features: whole "
                    "numbers above 2^24, or small differences between large ones. If you deploy it "
                    "with more precision, pass it in float64."
                )

    def training_share(self, inputs: list[Input]) -> Share:
        """Training features, typed like the test features."""
        return self._cast(inputs)


def as_in_training(
    test: list[Input], training: list[Input], who: str, found: Findings
) -> tuple[list[Input], list[Input]]:
    """A client's test and training inputs, in one order of inputs and, for frames, of columns.

    The model learnt the columns in the order of the training frame, so that order holds.
    """
    names = [given.name for given in test]
    by_name = {given.name: given for given in training}
    if None not in by_name and by_name.keys() == set(names):
        training = [by_name[name] for name in names]
    if [given.name for given in training] != names:
        raise UserError(
            f"{who}'s training features have other inputs than its test features. Give both in the "
            "same form."
        )
    pairs = zip(test, training, strict=True)
    return [_in_column_order(given, like, who, found) for given, like in pairs], training


def _in_column_order(given: Input, like: Input, who: str, found: Findings) -> Input:
    columns = given.columns
    wanted = like.columns
    if columns is None or wanted is None or columns.equals(wanted):
        return given
    missing = wanted.difference(columns, sort=False).tolist()
    extra = columns.difference(wanted, sort=False).tolist()
    if missing or extra or not (columns.is_unique and wanted.is_unique):
        raise UserError(
            f"{who}'s test frame does not have the columns of its training frame, each once. It "
            f"lacks {missing[:5]} and adds {extra[:5]}. Give both the same columns, or pass arrays "
            "(.to_numpy()) if they already match by position."
        )
    found.notes.append(f"{who}'s test columns were put in the order of its training columns.")
    return replace(given, values=given.values[:, columns.get_indexer(wanted)], columns=wanted)


def _as(values: Features, kind: np.dtype) -> Features:
    with np.errstate(over="ignore"):
        return values.astype(kind, copy=False)


def _count_not_finite(values: Features) -> int:
    return int((~np.isfinite(stored(values))).sum())


def _failure(who: str, inputs: Sequence[Any], cause: str) -> str:
    shapes = " and ".join(f"({', '.join(['samples', *map(str, x.shape[1:])])})" for x in inputs)
    return (
        f"{who}'s bottom model failed on features of shape {shapes}: {cause}. Give each client the "
        "features that its model was trained on, and several inputs as a tuple or a dict."
    )


def _guard_tables(model: Any, who: str) -> None:
    """Torch's own error names no code, and on a GPU it ends the process's use of the device."""

    def check(table: Any, arguments: tuple[Any, ...]) -> None:
        codes = arguments[0] if arguments else None
        if isinstance(codes, Tensor) and codes.dtype in (torch.int32, torch.int64):
            beyond = codes[(codes < 0) | (codes >= table.num_embeddings)]
            if len(beyond):
                raise UserError(
                    f"{who}'s features have the code {int(beyond[0])}, but its bottom's table has "
                    f"codes 0 to {table.num_embeddings - 1}. Encode the categories as in training, "
                    "and give unknown or missing ones a code of the table."
                )

    for layer in model.modules() if isinstance(model, nn.Module) else ():
        if type(layer) in (nn.Embedding, nn.EmbeddingBag):
            layer.register_forward_pre_hook(check)
