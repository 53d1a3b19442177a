"""Records what crosses the cut in a user's own PyTorch loop."""

import contextlib
import logging
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from vfl_repro.data import recording
from vfl_repro.data.names import listing
from vfl_repro.errors import UserError
from vfl_repro.inference.recorded.log import Batch, Log
from vfl_repro.inference.recorded.taps import (
    BottomCall,
    TopCall,
    as_numpy,
    as_rows,
    on_gradient,
    tensors_in,
)
from vfl_repro.support.tensor_files import prepare

ByParty = Sequence[Any] | Mapping[str, Any]

FIRST_SAVE = 64  # rounds. Each later save comes after twice as many, so all cost as much as two
MOST_WAITING = 1024  # batches without a gradient yet. Older ones were evaluations
FULL = 0.97  # of the size limit, which leaves room for the file's header
NOT_WHAT_TOP_TOOK = (
    "The top did not take the embeddings that were recorded. Pass them as they are sent, after "
    "any clipping or noise. If the server changes them before its top, give the Recorder top=None."
)

log = logging.getLogger(__name__)


class Recorder:
    """Writes the messages of your own training to a file, for `messages=FILE`.

    It only reads, so the training stays the same bit for bit. Use it in a `with` block, or call
    `close` after the last round. A training that crashes, is killed, or passes the limit of 2 GiB
    leaves a file that is marked as partial. The file holds the rows' features and labels.

    Args:
        path: The file. An earlier recording there is removed at once.
        bottoms: Each party's module, in order or by name. A row's features are read from them.
        top: The server's module, to check that it takes what is recorded. None skips that check.
    """

    def __init__(self, path: str | Path, bottoms: ByParty, top: nn.Module | None) -> None:
        self.path = Path(path).expanduser()
        by_name = _named_modules(bottoms, top)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            _require_one_process()
        prepare(self.path, recording.KIND)
        # After a kill, an earlier recording would be taken for this one.
        self.path.unlink(missing_ok=True)
        self._parties = {module: name for name, module in by_name.items()}
        self._bottoms = by_name
        self._top = top
        self._log = Log(list(by_name))
        self._calls: dict[str, BottomCall] = {}
        self._top_call: TopCall | None = None
        self._waiting: deque[Batch] = deque(maxlen=MOST_WAITING)
        self._fault: str | None = None  # found in a backward pass, and raised outside it
        self._next_save = FIRST_SAVE
        self._is_full = False
        self._has_gaps = False
        self._is_closed = False
        # Hooks on the modules themselves would end up in their copies and pickles.
        self._hooks = [
            register_module_forward_pre_hook(self._before_call),
            register_module_forward_hook(self._after_call),
        ]

    def record(
        self,
        rows: Any,
        labels: Any,
        sent: ByParty,
        *,
        gradients_at: Mapping[str, Tensor | None] | None = None,
        features: Mapping[str, Any] | None = None,
    ) -> None:
        """Record one batch, before its backward pass. One that has none is left out.

        Args:
            rows: A number or ID for each of the batch's rows, the same in every epoch.
            labels: Their true classes, as numbers or one-hot rows.
            sent: Each party's embeddings, after its clipping or noise and before any `detach`.
                Their gradients are read after all hooks. A penalty that a party computes at home
                must not use this tensor, or it counts as received: send a `clone`.
            gradients_at: By name, the tensor at which a party's gradient arrives, if that is not
                the one sent. None says that the party is sent no gradients.
            features: By name, a party's plain features, if its bottom takes augmented ones.
        """
        if self._is_closed:
            raise UserError("This Recorder is closed. Keep the whole training inside its block.")
        if self._is_full or not torch.is_grad_enabled():
            return
        try:
            self._settle()
            self._listen(rows, labels, self._by_name(sent), gradients_at or {}, features or {})
        except UserError:
            self._abandon()
            raise
        if self._is_full:
            self._stop_at_limit()
        elif self._log.rounds >= self._next_save:
            self._next_save = 2 * self._log.rounds
            self._save_so_far()

    def close(self, complete: bool = True) -> None:
        """Write the file. `complete` says whether the training ran to its end."""
        if self._is_closed:
            return
        try:
            if not self._is_full:
                self._settle()
            if not self._log.rounds:
                raise UserError(
                    "Nothing was recorded. Call `record` in each round, before the backward pass, "
                    "with the embeddings that the top takes."
                )
        except UserError:
            self._abandon()
            raise
        self._note_missed_rounds()
        self._unhook()
        self._is_closed = True
        try:
            self._save(complete and not (self._is_full or self._has_gaps))
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot write {self.path}: {error}. Use another folder.") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            with contextlib.suppress(UserError):  # the training's own error matters more
                self.close(complete=False)

    def _before_call(self, module: nn.Module, arguments: Any) -> None:
        if module in self._parties:
            self._note_missed_rounds()
            self._calls[self._parties[module]] = BottomCall(arguments)
        elif module is self._top and torch.is_grad_enabled():
            self._top_call = TopCall(arguments)
            # The latest first, and one call takes one batch.
            unseen = (batch for batch in reversed(self._waiting) if not batch.reached_top)
            if batch := next(filter(self._top_took, unseen), None):
                batch.reached_top = True

    def _note_missed_rounds(self) -> None:
        if not self._has_gaps and any(call.was_missed for call in self._calls.values()):
            log.warning("A round was trained without `record`, so %s is partial.", self.path)
            self._has_gaps = True

    def _after_call(self, module: nn.Module, _: Any, result: Any) -> None:
        if module in self._parties:
            self._calls[self._parties[module]].finish(result)

    def _top_took(self, batch: Batch) -> bool:
        sent = list(batch.embeddings.values())
        return self._top_call is not None and self._top_call.took(sent, batch.precision)

    def _by_name(self, sent: ByParty) -> dict[str, Tensor]:
        parties = self._log.parties
        if isinstance(sent, list | tuple) and len(sent) == len(parties):
            sent = dict(zip(parties, sent, strict=True))
        given = {str(name): sent[name] for name in sent} if isinstance(sent, Mapping) else {}
        if given.keys() != set(parties) or not all(map(torch.is_tensor, given.values())):
            raise UserError(f"`sent` must hold one tensor for each party: {listing(parties)}.")
        return {party: given[party] for party in parties}

    def _listen(
        self,
        rows: Any,
        labels: Any,
        sent: dict[str, Tensor],
        gradients_at: Mapping[str, Tensor | None],
        features: Mapping[str, Any],
    ) -> None:
        if unknown := [str(name) for name in (*gradients_at, *features) if name not in sent]:
            raise UserError(f"There is no party {unknown[0]!r}. Use one of: {listing(list(sent))}.")
        ids = _ids(rows)
        calls = {party: self._call_of(party) for party in sent}
        if not ids:  # as Poisson sampling may draw
            return
        floats = [tensor.dtype for tensor in sent.values() if tensor.is_floating_point()]
        batch = Batch(
            ids=ids,
            labels=_classes(labels),
            features={
                party: _features(party, features.get(party, calls[party].inputs)) for party in sent
            },
            outputs={party: as_rows(call.outputs[0]) for party, call in calls.items()},
            embeddings={party: as_rows(tensor) for party, tensor in sent.items()},
            awaited=set(),
            reached_top=self._top is None,
            precision=max((torch.finfo(kind).eps for kind in floats), default=0.0),
        )
        _require_same_rows(batch)
        batch.reached_top = batch.reached_top or self._top_took(batch)
        for party, tensor in sent.items():
            if party in gradients_at:
                receiver = _stated_receiver(party, gradients_at[party], tensor)
            else:
                receiver = self._receiver(party, calls[party], tensor)
            if receiver is not None:
                batch.awaited.add(party)
                on_gradient(receiver, partial(self._keep_gradient, batch, party))
        # Without gradients to go by, only the mode tells an evaluation.
        if batch.awaited or self._top is None or self._top.training:
            self._waiting.append(batch)

    def _call_of(self, party: str) -> BottomCall:
        call = self._calls.get(party)
        if call is None or not call.outputs:
            raise UserError(
                f"The bottom of {party!r} has returned no tensor yet. Call the module that the "
                "Recorder was given, not its `forward`, and then `record`."
            )
        call.is_recorded = True
        return call

    def _receiver(self, party: str, call: BottomCall, sent: Tensor) -> Tensor | None:
        """`sent`, once it is known to be on the party's side. None for a frozen bottom."""
        learns = any(weight.requires_grad for weight in self._bottoms[party].parameters())
        if not learns and not sent.requires_grad:
            return None
        steps = call.steps_to(sent)
        if steps is None:
            raise UserError(
                f"No gradient leads from what was recorded for {party!r} to its bottom's last "
                "output: it is the server's detached copy, or another party's. Pass the tensor "
                f"before `detach`, or say where its gradient arrives: gradients_at={{{party!r}: "
                "tensor}, with None if it gets none."
            )
        fault = (
            f"A hook or a custom function changes the gradient of {party!r} between the tensor "
            "that was sent and its bottom. Say where the gradient arrives, after your noise: "
            f"gradients_at={{{party!r}: tensor}}."
        )
        call.watch(steps, partial(setattr, self, "_fault", fault))
        return sent

    def _keep_gradient(self, batch: Batch, party: str, gradient: Tensor) -> None:
        if not batch.reached_top:
            self._fault = NOT_WHAT_TOP_TOOK
        # Several backward passes through one batch add up, as they do in the weights.
        batch.gradients[party] = batch.gradients.get(party, 0) + as_rows(gradient)

    def _settle(self) -> None:
        """Move the batches that were trained on to the log."""
        if self._fault:
            raise UserError(self._fault)
        for batch in [batch for batch in self._waiting if batch.was_trained_on]:
            if self._log.size + batch.size > FULL * recording.MAX_BYTES:
                self._is_full = True
                return
            self._log.add(batch)
            self._waiting.remove(batch)

    def _stop_at_limit(self) -> None:
        log.warning(
            "The recording %s has reached its limit of %g GiB. The training goes on without it.",
            self.path,
            recording.MAX_BYTES / 2**30,
        )
        self._unhook()
        self._save_so_far()

    def _save_so_far(self) -> None:
        """For a training that is killed. A full disk must not stop one: `close` tries again."""
        if self._log.rounds:
            with contextlib.suppress(OSError, SafetensorError):
                self._save(complete=False)

    def _save(self, complete: bool) -> None:
        recording.write_recording(self.path, self._log.recording(complete))

    def _unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._calls.clear()
        self._waiting.clear()

    def _abandon(self) -> None:
        """What was recorded wrongly must not be measured."""
        self._unhook()
        self._is_closed = True
        self.path.unlink(missing_ok=True)


def _named_modules(bottoms: ByParty, top: nn.Module | None) -> dict[str, nn.Module]:
    by_name = {}
    if isinstance(bottoms, Mapping | nn.ModuleDict):
        by_name = {str(name): module for name, module in bottoms.items()}
    elif isinstance(bottoms, Sequence | nn.ModuleList):
        by_name = {f"client {number}": module for number, module in enumerate(bottoms, 1)}
    modules = [*by_name.values(), *([] if top is None else [top])]
    if not by_name or not all(isinstance(module, nn.Module) for module in modules):
        raise UserError("Give the Recorder a torch module for each party, and the top or None.")
    if len(set(modules)) < len(modules):
        raise UserError("Two parties share one module. Wrap each in an nn.Sequential of its own.")
    return by_name


def _require_one_process() -> None:
    if torch.distributed.get_world_size() > 1:
        raise UserError(
            "A Recorder would hear only this process's share of the batches. Record a training in "
            "one process, or write the file from all of them as docs/recording.md shows."
        )


def _stated_receiver(party: str, tensor: Tensor | None, sent: Tensor) -> Tensor | None:
    if tensor is None:
        return None
    if not (torch.is_tensor(tensor) and tensor.requires_grad and tensor.numel() == sent.numel()):
        raise UserError(
            f"gradients_at[{party!r}] must be a tensor that requires a gradient, of the same size "
            "as the one that was sent."
        )
    return tensor


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return as_numpy(values) if values.is_floating_point() else values.cpu().numpy()
    return np.asarray(values)


def _ids(rows: Any) -> list[Hashable]:
    ids = _as_array(rows)
    if ids.ndim != 1:
        raise UserError("`rows` must hold one number or ID for each row of the batch.")
    return ids.tolist()


def _classes(labels: Any) -> np.ndarray:
    values = np.atleast_1d(_as_array(labels))
    values = values.reshape(len(values), -1)
    is_numeric = values.dtype.kind in "biuf"
    if is_numeric and values.shape[1] == 1 and not (values % 1).any():
        return values[:, 0].astype(np.int64)
    if is_numeric and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        return values.argmax(1)
    raise UserError("`labels` must be class numbers or one-hot rows, before any smoothing.")


def _features(party: str, given: Any) -> np.ndarray:
    """One input keeps its shape. Several are put side by side."""
    arrays = list(map(as_numpy, tensors_in(given))) or [np.array(given, np.float32)]
    if not arrays[0].size or len({array.shape[:1] for array in arrays}) > 1:
        raise UserError(
            f"Cannot tell the features of {party!r} from its bottom's arguments. Pass them as "
            f"features={{{party!r}: batch}}."
        )
    if len(arrays) == 1:
        return np.atleast_1d(arrays[0])
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


def _require_same_rows(batch: Batch) -> None:
    parts = [batch.features, batch.outputs, batch.embeddings]
    lengths = {len(array) for part in parts for array in part.values()} | {len(batch.labels)}
    if lengths != {len(batch.ids)}:
        raise UserError(
            f"`rows` names {len(batch.ids):,} rows, but the labels, features and embeddings have "
            f"{' or '.join(map(str, sorted(lengths)))}. Pass those of one batch."
        )
