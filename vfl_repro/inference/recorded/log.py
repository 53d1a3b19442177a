"""What a `Recorder` has heard so far, in memory."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from vfl_repro.data.recording import PartyLog, Recording
from vfl_repro.errors import UserError


@dataclass(eq=False)
class Batch:
    """One round. The dicts are by party, and `gradients` fills as they arrive.

    Args:
        ids: The user's name for each row.
        awaited: The parties whose gradients are listened for.
        reached_top: Whether the top is known to have taken these embeddings.
        precision: The relative rounding of the coarsest type that they were sent in.
    """

    ids: list[Hashable]
    labels: np.ndarray
    features: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    embeddings: dict[str, np.ndarray]
    awaited: set[str]
    reached_top: bool
    precision: float
    gradients: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The most bytes that it adds to the file."""
        arrays = [*self.features.values(), *self.outputs.values()]
        return self.message_size + sum(array.nbytes for array in arrays)

    @property
    def message_size(self) -> int:
        """With their gradients, and three whole numbers for each: its row, round and label."""
        embeddings = sum(array.nbytes for array in self.embeddings.values())
        return 2 * embeddings + 3 * self.labels.nbytes

    @property
    def was_trained_on(self) -> bool:
        """A pass that no gradient follows is an evaluation."""
        return bool(self.gradients) if self.awaited else self.reached_top


@dataclass(eq=False)
class _Row:
    place: int
    label: int
    features: list[bytes]  # by party
    outputs: list[np.ndarray]


class Log:
    """Keeps each row's features once, and all its messages. `size` is about that of the file."""

    def __init__(self, parties: Sequence[str]) -> None:
        self.parties = list(parties)
        self.size = 0
        self.rounds = 0
        self._rows: dict[Hashable, _Row] = {}
        self._shapes: list[tuple[int, ...]] = []  # of each party's features
        self._widths: list[int] = []
        self._batches: list[tuple[np.ndarray, Batch]] = []

    def add(self, batch: Batch) -> None:
        """Take a batch that was trained on. Further gradients may still arrive in it."""
        self._check_widths(batch)
        places = [self._place(batch, number) for number in range(len(batch.ids))]
        self._batches.append((np.array(places), batch))
        self.rounds += 1
        self.size += batch.message_size
        batch.ids = []
        batch.features = {}
        batch.outputs = {}

    def _check_widths(self, batch: Batch) -> None:
        shapes = [batch.features[party].shape[1:] for party in self.parties]
        widths = [batch.embeddings[party].shape[1] for party in self.parties]
        if self._batches and (shapes, widths) != (self._shapes, self._widths):
            raise UserError(
                "A party's features or embeddings have another shape than in the first batch. Pad "
                "them to one length."
            )
        self._shapes = shapes
        self._widths = widths

    def _place(self, batch: Batch, number: int) -> int:
        name = batch.ids[number]
        label = int(batch.labels[number])
        features = [batch.features[party][number].tobytes() for party in self.parties]
        outputs = [batch.outputs[party][number].copy() for party in self.parties]
        row = self._rows.get(name)
        if row is None:
            row = self._rows[name] = _Row(len(self._rows), label, features, outputs)
            self.size += sum(map(len, features)) + sum(output.nbytes for output in outputs)
        if row.features != features:
            raise UserError(
                f"Row {name!r} comes with other features than before. `rows` must number the rows "
                "of the whole training set, in the batch's order. If you augment the features, "
                "pass the plain ones as `features`."
            )
        if row.label != label:
            raise UserError(
                f"Row {name!r} comes with another label than before. Pass the batch's true labels, "
                "before any noise or mixing."
            )
        row.outputs = outputs
        return row.place

    def recording(self, complete: bool) -> Recording:
        sizes = [len(places) for places, _ in self._batches]
        return Recording(
            rows=np.concatenate([places for places, _ in self._batches]),
            rounds=np.repeat(np.arange(len(sizes)), sizes),
            labels=np.concatenate([batch.labels for _, batch in self._batches]),
            parties={party: self._party_log(party) for party in self.parties},
            complete=complete,
            from_autograd=True,
        )

    def _party_log(self, party: str) -> PartyLog:
        number = self.parties.index(party)
        batches = [batch for _, batch in self._batches]
        rows = self._rows.values()
        features = np.frombuffer(b"".join(row.features[number] for row in rows), np.float32)
        gradients = None
        if any(party in batch.awaited for batch in batches):
            gradients = np.concatenate([_gradients(batch, party) for batch in batches])
        return PartyLog(
            features=features.reshape(len(rows), *self._shapes[number]),
            outputs=np.stack([row.outputs[number] for row in rows]),
            embeddings=np.concatenate([batch.embeddings[party] for batch in batches]),
            gradients=gradients,
        )


def _gradients(batch: Batch, party: str) -> np.ndarray:
    """Zeros stand for a round in which none came."""
    return batch.gradients.get(party, np.zeros_like(batch.embeddings[party]))
