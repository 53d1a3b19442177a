"""Whether a recording is of this data and of this model.

Rows are recognised by their content, so order, split and IDs play no part. The attacks are scored
on the recording's own features and labels: nothing is looked up by a row's position.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from vfl_repro.data.names import listing
from vfl_repro.data.recording import PartyLog, Recording
from vfl_repro.data.types import Features, Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import embed, in_order, take
from vfl_repro.federation.modules import Federation
from vfl_repro.federation.own.subject import packed
from vfl_repro.federation.subject import CPU, Subject

# A training may have cast the features to either. Both also forgive a scaler's last digits.
PRECISIONS = (torch.bfloat16, torch.float16)
RECOGNISED = 0.99  # of the recorded rows must be in the data
COMPARED_ROWS = 2000
# Correlations of a bottom's outputs with the recorded ones. An earlier epoch's weights are between.
SAME_WEIGHTS = 0.8
SAME_TRAINING = 0.5
OWN_ROWS = "Give the data that was trained on, or none, to use the recording's own rows."


@dataclass(frozen=True)
class Belonging:
    """A recording, in the terms of the data.

    Args:
        logs: In the order of the data's clients.
        data: Its `train` has the recorded rows, and its `test` some that were not recorded.
        coverage: The share of the data's rows that were recorded.
        federation: The user's model with its own weights, if it came with any.
        likeness: For each party, how its bottom's outputs correlate with the recorded ones.
    """

    recording: Recording
    logs: list[PartyLog]
    data: VerticalData
    coverage: float
    federation: Federation | None
    likeness: list[float]
    device: torch.device

    def has_bottom(self, party: int) -> bool:
        return self.likeness[party] >= SAME_WEIGHTS

    def is_of_another_model(self, party: int) -> bool:
        return self.federation is not None and self.likeness[party] < SAME_TRAINING


def belonging_of(recording: Recording, subject: Subject) -> Belonging:
    """Raises a `UserError` if the recording is of other parties or other rows."""
    if subject.has_trees:
        raise UserError("Trees are not trained through a cut with gradients. Leave messages out.")
    data = subject.data
    logs = _logs_in_order(recording, subject.names)
    shares = [_shaped(log, data, party, recording.name) for party, log in enumerate(logs)]
    recorded = Split(tuple(shares), _class_numbers(recording, data))
    marks = _marks(recorded)
    splits = (data.train, data.validation, data.test)
    known = np.concatenate([_marks(split) for split in splits])
    _require_recognised(marks, known, recording.name)

    federation = None
    likeness = [0.0] * len(logs)
    unseen = _rows_of(recorded, np.arange(0))
    if subject.has_weights:
        federation = _with_own_weights(subject)
        likeness = [
            _likeness(bottom, share, log.outputs, subject.device)
            for bottom, share, log in zip(federation.bottoms, shares, logs, strict=True)
        ]
    if min(likeness) >= SAME_WEIGHTS:
        given = subject.frozen().test
        test = Split(tuple(map(packed, given.features, subject.names)), given.labels)
        unseen = _rows_of(test, np.flatnonzero(~_is_among(_marks(test), marks, "features")))
    return Belonging(
        recording=recording,
        logs=logs,
        data=replace(data, train=recorded, test=unseen),
        coverage=float(_is_among(known, marks, "features").mean()),
        federation=federation,
        likeness=likeness,
        device=subject.device,
    )


def _logs_in_order(recording: Recording, names: Sequence[str]) -> list[PartyLog]:
    """By name, or else by position. A wrong pairing then shows in the features."""
    if set(names) == recording.parties.keys():
        return [recording.parties[name] for name in names]
    if len(names) != len(recording.parties):
        raise UserError(
            f"{recording.name} records the parties {listing(list(recording.parties))}, but the "
            f"data has {listing(names)}. Record every party, since the server hears them all."
        )
    return list(recording.parties.values())


def _shaped(log: PartyLog, data: VerticalData, party: int, file: str) -> np.ndarray:
    shape = data.train.features[party].shape[1:]
    if log.features[0].size != math.prod(shape):
        raise UserError(
            f"{data.clients[party].name} has {math.prod(shape):,} features in the data, and "
            f"{log.features[0].size:,} in {file}. {OWN_ROWS}"
        )
    return log.features.reshape(-1, *shape)


def _class_numbers(recording: Recording, data: VerticalData) -> np.ndarray:
    """From 0, also where the training's were −1 and +1, or counted from 1."""
    labels = recording.row_labels()
    classes, numbers = np.unique(labels, return_inverse=True)
    count = len(data.class_names)
    if len(classes) == count:
        return numbers
    if classes[0] < 0 or classes[-1] >= count:
        raise UserError(
            f"The labels in {recording.name} run from {classes[0]} to {classes[-1]}, but the data "
            f"has {count} classes. {OWN_ROWS}"
        )
    return labels


def _marks(split: Split) -> np.ndarray:
    """(rows, precisions): a hash of each row's `features`, and one of the whole `row`."""
    marks = np.zeros((len(split), len(PRECISIONS)), [("features", np.int64), ("row", np.int64)])
    for rows in in_order(len(split)):
        shares = take(split.features, rows, CPU)
        values = torch.cat([share.reshape(len(rows), -1).float() for share in shares], dim=1)
        for place, precision in enumerate(PRECISIONS):
            rounded = values.to(precision).float().nan_to_num() + 0.0  # which turns -0 into 0
            hashes = [hash(row.tobytes()) for row in rounded.numpy()]
            marks["features"][rows, place] = hashes
            marks["row"][rows, place] = hashes ^ split.labels[rows].astype(np.int64)
    return marks


def _is_among(marks: np.ndarray, others: np.ndarray, part: str) -> np.ndarray:
    pairs = zip(marks[part].T, others[part].T, strict=True)
    return np.logical_or.reduce([np.isin(own, other) for own, other in pairs])


def _require_recognised(marks: np.ndarray, known: np.ndarray, file: str) -> None:
    by_features = _is_among(marks, known, "features")
    if by_features.mean() < RECOGNISED:
        raise UserError(
            f"{(~by_features).sum():,} of the {len(marks):,} rows in {file} are not in the data: "
            f"it is other data, a sample, or scaled otherwise (see dataset.scale). {OWN_ROWS}"
        )
    whole = _is_among(marks, known, "row")
    if whole.mean() < RECOGNISED:
        raise UserError(
            f"{(~whole).sum():,} of the {len(marks):,} rows in {file} have another label in the "
            "data. Record each batch's true labels, with the classes numbered as in the data."
        )


def _rows_of(split: Split, rows: np.ndarray) -> Split:
    shares = take(split.features, rows, CPU)
    return Split(tuple(share.numpy() for share in shares), split.labels[rows])


def _with_own_weights(subject: Subject) -> Federation:
    federation = subject.starting_point()
    assert isinstance(federation, Federation)
    return federation.to(subject.device).eval().requires_grad_(False)


def _likeness(
    bottom: torch.nn.Module, share: Features, outputs: np.ndarray, device: torch.device
) -> float:
    rows = np.arange(0, len(outputs), math.ceil(len(outputs) / COMPARED_ROWS))
    computed = embed(bottom, share, rows, device).cpu().double().numpy()
    recorded = outputs[rows].astype(np.float64)
    if computed.shape != recorded.shape:
        return 0.0
    computed -= computed.mean(0)
    recorded -= recorded.mean(0)
    size = np.linalg.norm(computed) * np.linalg.norm(recorded)
    return float((computed * recorded).sum() / size) if size > 0 else 0.0
