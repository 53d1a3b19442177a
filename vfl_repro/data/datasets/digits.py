"""The 1,797 handwritten digits of 8×8 pixels that ship with scikit-learn."""

from dataclasses import dataclass

import numpy as np

from vfl_repro.data.readers.images.pictures import Pictures
from vfl_repro.data.tasks.images import ImageTask
from vfl_repro.data.tasks.splits import TRAIN_SHARE, VALIDATION_SHARE, split_rows

DARKEST = 16


@dataclass(kw_only=True)
class Digits(ImageTask):
    name = "digits"
    validation_share = VALIDATION_SHARE / (TRAIN_SHARE + VALIDATION_SHARE)

    def read(self) -> Pictures:
        from sklearn.datasets import load_digits

        bundle = load_digits()
        images = np.round(bundle.images[:, None] * (255 / DARKEST)).astype(np.uint8)
        labels = bundle.target.astype(np.int64)
        is_train = np.ones(len(labels), dtype=bool)
        is_train[split_rows(labels, self.split_seed).test] = False
        names = tuple(str(digit) for digit in range(10))
        return Pictures(images, labels, is_train, names)
