"""The rows of a recorded training, as a dataset."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vfl_repro.data.recording import read_recording
from vfl_repro.data.splits import gather, groups_of_shares, split_rows
from vfl_repro.data.types import Client, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.support.cache import digest
from vfl_repro.support.settings import Seed, Settings


@dataclass(kw_only=True)
class Recorded(Settings):
    """The features and labels that a recording holds, just as its bottoms took them.

    Args:
        path: The recording.
        split_seed: Draws the split, for whatever is trained here.
    """

    group = "dataset"

    path: str | Path | None = None
    split_seed: Seed = 0

    def load(self) -> VerticalData:
        if self.path is None:
            raise UserError("dataset=recorded needs a recording. Add messages=FILE.")
        recording = read_recording(self.path)
        classes, labels = np.unique(recording.row_labels(), return_inverse=True)
        shares = [log.features for log in recording.parties.values()]
        groups = groups_of_shares(shares)
        rows = split_rows(labels, self.split_seed, groups=groups.numbers)
        train, validation, test = gather(shares, labels, rows)
        return VerticalData(
            name="recorded",
            train=train,
            validation=validation,
            test=test,
            clients=tuple(map(_client, recording.parties, shares)),
            class_names=tuple(map(str, classes)),
            checksum=digest(shares, labels),
            notes=groups.notes,
            largest_group=groups.largest,
        )


def _client(name: str, share: np.ndarray) -> Client:
    if share.ndim > 2:
        return Client(name)
    columns = tuple(f"column {number}" for number in range(1, share.shape[1] + 1))
    return Client(name, holds=columns, widths=(1,) * len(columns))
