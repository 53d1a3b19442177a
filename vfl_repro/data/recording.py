"""The file of what crossed the cut in a real training. docs/recording.md describes the format.

It holds the rows' features and labels beside their messages. So an attack is scored on the file
alone, and no order, split or ID of another file has to line up with it.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from vfl_repro.data.limits import MAX_CLASSES
from vfl_repro.data.names import listing
from vfl_repro.errors import UserError
from vfl_repro.support.files import atomic_path
from vfl_repro.support.tensor_files import FORMAT_VERSIONS, KEY, read_about

KIND = "messages"
MAX_BYTES = 2 * 2**30
FORMAT = "See docs/recording.md."
# The types that NumPy has, as safetensors names them.
NUMBERS = ("F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "BOOL")


@dataclass(frozen=True)
class PartyLog:
    """One party's part of a recording.

    Args:
        features: What its bottom takes, (rows, ...).
        outputs: What its bottom last made of each row, before any noise: (rows, width).
        embeddings: As it sent them, (messages, width).
        gradients: As it received them, (messages, width). None if it is sent none.
    """

    features: np.ndarray
    outputs: np.ndarray
    embeddings: np.ndarray
    gradients: np.ndarray | None


@dataclass(frozen=True)
class Recording:
    """A message is one row in one round.

    Args:
        rows: For each message, its row's place in the parties' `features`.
        rounds: For each message, the number of its batch.
        labels: For each message, the label that came with its batch.
        parties: By name, in the order of their bottoms.
        complete: Whether it holds the training to its end.
        from_autograd: Whether each gradient was read off the very tensor that was sent.
        name: The file's, for messages.
    """

    rows: np.ndarray
    rounds: np.ndarray
    labels: np.ndarray
    parties: dict[str, PartyLog]
    complete: bool
    from_autograd: bool = False
    name: str = ""

    def row_labels(self) -> np.ndarray:
        """Each row's label."""
        labels = np.zeros(self.rows.max() + 1, np.int64)
        labels[self.rows] = self.labels
        return labels


def write_recording(path: Path, recording: Recording) -> None:
    arrays = {"rows": recording.rows, "rounds": recording.rounds, "labels": recording.labels}
    for party, log in recording.parties.items():
        parts = vars(log).items()
        arrays |= {f"{part}/{party}": values for part, values in parts if values is not None}
    about = {
        "kind": KIND,
        "format_version": FORMAT_VERSIONS[KIND],
        "parties": list(recording.parties),
        "without_gradients": [
            party for party, log in recording.parties.items() if log.gradients is None
        ],
        "complete": recording.complete,
        "from_autograd": recording.from_autograd,
    }
    contiguous = {name: np.ascontiguousarray(values) for name, values in arrays.items()}
    with atomic_path(path) as scratch:
        save_file(contiguous, scratch, metadata={KEY: json.dumps(about)})


def read_recording(given: str | Path) -> Recording:
    """Checked, with the messages in the order of their rounds, and only the rows that have any."""
    path = Path(given).expanduser()
    if not path.is_file():
        raise UserError(f"messages={given} is not a file. Give the one that a Recorder wrote.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(
            f"messages={given} is past the size limit of {MAX_BYTES / 2**30:g} GiB. Record a "
            "training on a sample of the rows."
        )
    about = read_about(path, KIND)
    if about is None:
        raise UserError(f"messages={given} is damaged, or is no recording of a training. {FORMAT}")
    with safe_open(path, framework="numpy") as file:
        return _Reader(file, about, path.name).recording()


class _Reader:
    def __init__(self, file: Any, about: dict[str, Any], name: str) -> None:
        self.file = file
        self.about = about
        self.name = name

    def recording(self) -> Recording:
        parties = self._names("parties")
        if not parties:
            raise self._error('Its metadata must list the "parties".')
        if not isinstance(self.about.get("complete"), bool):
            raise self._error('Its metadata must say whether it is "complete": true or false.')
        rows = self._whole_numbers("rows")
        rounds = self._whole_numbers("rounds", len(rows))
        labels = self._whole_numbers("labels", len(rows))
        row_count = len(self._array(f"features/{parties[0]}"))
        if rows.min() < 0 or rows.max() >= row_count:
            raise self._error(
                f"rows runs from {rows.min():,} to {rows.max():,}, but the features have "
                f"{row_count:,} rows. Give places in the features, from 0, and not IDs."
            )
        order = np.argsort(rounds, kind="stable")
        used, places = np.unique(rows[order], return_inverse=True)
        recording = Recording(
            rows=places,
            rounds=np.unique(rounds[order], return_inverse=True)[1],
            labels=labels[order],
            parties={party: self._log(party, order, used, row_count) for party in parties},
            complete=self.about["complete"],
            from_autograd=self.about.get("from_autograd") is True,
            name=self.name,
        )
        self._check_labels(recording, used)
        return recording

    def _log(self, party: str, order: np.ndarray, used: np.ndarray, row_count: int) -> PartyLog:
        features = self._values(f"features/{party}", row_count)[used]
        outputs = self._values(f"outputs/{party}", row_count)[used]
        embeddings = self._values(f"embeddings/{party}", len(order))[order]
        embeddings = embeddings.reshape(len(order), -1)
        gradients = None
        is_listed = party in self._names("without_gradients")
        if not is_listed or self._has(f"gradients/{party}"):
            gradients = self._values(f"gradients/{party}", len(order))[order]
            gradients = gradients.reshape(len(order), -1)
            if gradients.shape != embeddings.shape:
                raise self._error(
                    f"The gradients of {party!r} have {gradients.shape[1]:,} values a row, and "
                    f"its embeddings {embeddings.shape[1]:,}. Give the embeddings' gradients."
                )
        if not np.isfinite(outputs).all():
            raise self._error(f"outputs/{party} holds NaN or infinity, as if training diverged.")
        return PartyLog(features, outputs.reshape(len(used), -1), embeddings, gradients)

    def _check_labels(self, recording: Recording, used: np.ndarray) -> None:
        classes = len(np.unique(recording.labels))
        if not 2 <= classes <= MAX_CLASSES:
            raise self._error(
                f"Its labels must be of 2 to {MAX_CLASSES:,} classes, not {classes:,}."
            )
        differing = recording.row_labels()[recording.rows] != recording.labels
        if differing.any():
            row = used[recording.rows[differing.argmax()]]
            raise self._error(
                f"Row {row:,} comes with different labels, so rows does not say which rows a batch "
                "held. Write the batch's own rows, in its order, with their true labels."
            )

    def _names(self, key: str) -> list[str]:
        names = self.about.get(key, [])
        are_texts = isinstance(names, list) and all(isinstance(name, str) for name in names)
        if not are_texts or len(set(names)) < len(names):
            raise self._error(f'In its metadata, "{key}" must be a list of different names.')
        return names

    def _has(self, key: str) -> bool:
        keys = self.file.keys()
        return key in keys

    def _array(self, key: str, length: int | None = None) -> np.ndarray:
        if not self._has(key):
            raise self._error(f"It has no array {key!r}, but only {listing(self.file.keys())}.")
        kind = self.file.get_slice(key).get_dtype()
        if kind not in NUMBERS:
            raise self._error(f"{key} has the type {kind}. Write it as float32.")
        values = self.file.get_tensor(key)
        if not values.ndim or not values.size:
            raise self._error(f"{key} is empty, or a single number.")
        if length is not None and len(values) != length:
            raise self._error(f"{key} has {len(values):,} entries, and must have {length:,}.")
        return values

    def _values(self, key: str, length: int) -> np.ndarray:
        with np.errstate(over="ignore"):  # what float32 cannot hold counts as infinite
            values = self._array(key, length).astype(np.float32, copy=False)
        return values[:, None] if values.ndim == 1 else values

    def _whole_numbers(self, key: str, length: int | None = None) -> np.ndarray:
        values = self._array(key, length)
        with np.errstate(invalid="ignore"):
            whole = values.astype(np.int64)
        if values.size != len(values) or (whole != values).any():
            raise self._error(f"{key} must hold one whole number for each message.")
        return whole.reshape(-1)

    def _error(self, problem: str) -> UserError:
        return UserError(f"Cannot use the recording {self.name}. {problem} {FORMAT}")
