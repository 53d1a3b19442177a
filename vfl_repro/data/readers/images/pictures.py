"""What the image readers return."""

from typing import NamedTuple

import numpy as np


class Pictures(NamedTuple):
    """`images` is uint8, (samples, channels, height, width)."""

    images: np.ndarray
    labels: np.ndarray
    is_train: np.ndarray
    class_names: tuple[str, ...]
    notes: tuple[str, ...] = ()

    def noting_size(self, title: str, train: int, test: int) -> "Pictures":
        """With a note, if these are not as many images as the published dataset has."""
        found = int(self.is_train.sum()), int((~self.is_train).sum())
        if found == (train, test):
            return self
        note = (
            f"Not the complete {title}: a sample of {found[0]:,} training and {found[1]:,} test "
            f"images, where it has {train:,} and {test:,}."
        )
        return self._replace(notes=(*self.notes, note))
