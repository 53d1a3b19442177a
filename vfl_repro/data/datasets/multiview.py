"""One view for each client: the user's own MATLAB file, and Caltech-7 (Li et al. 2015)."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import SkipValidation

from vfl_repro.data.datasets.base import OwnTask, PublishedTask, Task
from vfl_repro.data.downloads import Remote
from vfl_repro.data.names import number_classes, require_names
from vfl_repro.data.readers.matlab import read_views
from vfl_repro.data.shares import even_shares, run_client, standardise
from vfl_repro.data.splits import gather, split_rows
from vfl_repro.data.types import Client, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.records.notes import STAND_IN, Note
from vfl_repro.support.cache import digest
from vfl_repro.support.settings import Count

CALTECH_SAMPLES = 1_474
CALTECH_VIEWS = {
    48: "Gabor",
    40: "wavelet moments",
    254: "CENTRIST",
    1_984: "HOG",
    512: "GIST",
    928: "LBP",
}
CALTECH_GIT_BLOB = "da7cdc344aef2d4e36e8fcfa5a7dd477c6642ab1"


@dataclass(kw_only=True)
class _ViewTask(Task):
    clients: Count | None = None

    name: ClassVar[str]

    def share(
        self,
        views: list[np.ndarray],
        values: np.ndarray,
        path: Path,
        *,
        names: Sequence[str] = (),
        notes: tuple[str, ...] = (),
        scale: bool = True,
    ) -> VerticalData:
        """Split, scale and share the views. `values` are the labels as the file has them."""
        labels, class_names = number_classes(values, str(path))
        kept, sampled = self.subsample(labels)
        views = [view[kept] for view in views]
        labels = labels[kept]
        if missing := sum(int(np.isnan(view).sum()) for view in views):
            notes += (f"{missing:,} missing values were given their feature's training mean.",)
        groups = self.find_groups(np.hstack(views))
        rows = split_rows(labels, self.split_seed, groups=groups.numbers)
        shares = [standardise(view, rows.train, scale) for view in views]
        names = names or [f"view {number}" for number in range(1, len(views) + 1)]
        clients = [
            Client(name, (f"{name} ({view.shape[1]:,} features)",))
            for name, view in zip(names, views, strict=True)
        ]
        if self.clients is not None and self.clients != len(views):
            shares, clients = _share_evenly(shares, names, self.clients)
            notes += (f"The features of {len(views)} views are shared evenly among the clients.",)
        train, validation, test = gather(shares, labels, rows)
        return VerticalData(
            name=self.name,
            train=train,
            validation=validation,
            test=test,
            clients=tuple(clients),
            class_names=class_names,
            checksum=digest(views, labels),
            notes=notes + sampled + groups.notes,
            largest_group=groups.largest,
        )


def _share_evenly(
    views: list[np.ndarray], names: Sequence[str], count: int
) -> tuple[list[np.ndarray], list[Client]]:
    """`count` runs of the views' features. Each client names the views that its run touches."""
    view_of = np.repeat(names, [view.shape[1] for view in views])
    runs = even_shares(len(view_of), count)
    joined = np.hstack(views)
    clients = []
    for run in runs:
        holds = tuple(dict.fromkeys(view_of[run].tolist()))
        clients.append(Client(run_client("features", run).name, holds))
    return [joined[:, run] for run in runs], clients


@dataclass(kw_only=True)
class Multiview(_ViewTask, OwnTask):
    """The user's own MATLAB file, with a cell array of views and a vector of labels.

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: The file.
        clients: None gives each view a client. Another number shares the features evenly.
        names: A name for each view.
        scale: False keeps the numbers as they are in the file.
    """

    names: SkipValidation[Sequence[str] | None] = None
    scale: bool = True

    name = "multiview"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.names = require_names("dataset.names", self.names)

    def load(self) -> VerticalData:
        path = self.locate()
        views, values = read_views(path)
        if self.names and not len(set(self.names)) == len(self.names) == len(views):
            raise UserError(
                f"{path} has {len(views)} views. Give dataset.names as many different names."
            )
        return self.share(views, values, path, names=self.names or (), scale=self.scale)


def _verify_caltech(path: Path) -> None:
    """The publisher's repository knows the file by its git blob id."""
    content = path.read_bytes()
    if hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() != CALTECH_GIT_BLOB:
        raise ValueError("the file has the wrong checksum and was deleted")


@dataclass(kw_only=True)
class Caltech7(_ViewTask, PublishedTask):
    """Caltech-7: 1,474 images as six views of features (Li et al. 2015).

    Args:
        samples: Use a stratified sample of this size.
        split_seed: Draws the split and the sample.
        path: The MATLAB file. None looks under `root`, and then downloads it.
        root: The folder to search when there is no `path`.
        clients: Six gives each view a client. Another number shares the features evenly.
    """

    clients: Count | None = 6

    name = "caltech7"
    folders = ("caltech7", "multiview")
    files = ("Caltech101-7.mat", "handwritten.mat")
    remotes = (
        Remote(
            "https://raw.githubusercontent.com/ChuanbinZhang/Multi-view-datasets/"
            "03ead31e6538322e4e0701c3c28a01595c1a015d/Caltech101-7.mat",
            verify=_verify_caltech,
        ),
    )

    def load(self) -> VerticalData:
        path = self.locate()
        views, values = read_views(path)
        widths = [view.shape[1] for view in views]
        if sorted(widths) == sorted(CALTECH_VIEWS) and len(values) == CALTECH_SAMPLES:
            names = [CALTECH_VIEWS[width] for width in widths]
            return self.share(views, values, path, names=names)
        note = Note(
            f"A stand-in, not Caltech-7: {path.name} has {len(values):,} samples of "
            f"{len(np.unique(values))} classes in {len(views)} views.",
            STAND_IN,
            replaces="Caltech-7",
            name=path.name,
        )
        return self.share(views, values, path, notes=(note,))
