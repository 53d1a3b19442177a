"""One view for each client: the user's own MATLAB file, and Caltech-7 (Li et al. 2015)."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from vfl_repro.data.datasets.base import OwnTask, PublishedTask, Task
from vfl_repro.data.downloads import Remote
from vfl_repro.data.names import number_classes, require_names
from vfl_repro.data.readers.matlab import read_views
from vfl_repro.data.shares import even_shares, run_client, standardise
from vfl_repro.data.splits import gather, split_rows
from vfl_repro.data.types import Client, VerticalData
from vfl_repro.errors import UserError, require_flag, require_int
from vfl_repro.records.notes import STAND_IN, Note
from vfl_repro.support.cache import digest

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
    clients: int | None = None

    name: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clients is not None:
            self.clients = require_int("dataset.clients", self.clients, low=1)

    def share(
        self,
        views: list[np.ndarray],
        values: np.ndarray,
        path: Path,
        names: Sequence[str] = (),
        notes: tuple[str, ...] = (),
        scale: bool = True,
    ) -> VerticalData:
        labels, class_names = number_classes(values, str(path))
        kept, sampled = self.subsample(labels)
        views = [view[kept] for view in views]
        labels = labels[kept]
        if missing := sum(int(np.isnan(view).sum()) for view in views):
            notes += (f"{missing:,} missing values were given their feature's training mean.",)
        groups = self.groups(np.hstack(views))
        rows = split_rows(labels, self.split_seed, groups=groups.numbers)
        shares = [standardise(view, rows.train, scale) for view in views]
        names = names or [f"view {number}" for number in range(1, len(views) + 1)]
        clients = [
            Client(name, (f"{name} ({view.shape[1]:,} features)",))
            for name, view in zip(names, views, strict=True)
        ]
        if self.clients is not None and self.clients != len(views):
            owners = np.repeat(names, [view.shape[1] for view in views])
            runs = even_shares(len(owners), self.clients)
            joined = np.hstack(shares)
            shares = [joined[:, run] for run in runs]
            held = [tuple(dict.fromkeys(owners[run].tolist())) for run in runs]
            clients = [
                Client(run_client("features", run).name, holds)
                for run, holds in zip(runs, held, strict=True)
            ]
            notes += (f"The features of {len(views)} views are shared evenly among the clients.",)
        splits = gather(shares, labels, rows)
        checksum = digest(views, labels)
        return VerticalData(
            self.name,
            *splits,
            tuple(clients),
            class_names,
            checksum,
            notes + sampled + groups.notes,
        )


@dataclass(kw_only=True)
class Multiview(_ViewTask, OwnTask):
    names: Sequence[str] | None = None
    scale: bool = True

    name = "multiview"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.names = require_names("dataset.names", self.names)
        require_flag("dataset.scale", self.scale)

    def load(self) -> VerticalData:
        path = self.locate()
        views, values = read_views(path)
        if self.names and not len(set(self.names)) == len(self.names) == len(views):
            raise UserError(
                f"{path} has {len(views)} views. Give dataset.names as many different names."
            )
        return self.share(views, values, path, self.names or (), scale=self.scale)


def _verify_caltech(path: Path) -> None:
    """The publisher's repository knows the file by its git blob id."""
    content = path.read_bytes()
    if hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() != CALTECH_GIT_BLOB:
        raise ValueError("the file has the wrong checksum and was deleted")


@dataclass(kw_only=True)
class Caltech7(_ViewTask, PublishedTask):
    clients: int | None = 6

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
            return self.share(views, values, path, [CALTECH_VIEWS[width] for width in widths])
        note = Note(
            f"A stand-in, not Caltech-7: {path.name} has {len(values):,} samples of "
            f"{len(np.unique(values))} classes in {len(views)} views.",
            STAND_IN,
            replaces="Caltech-7",
            name=path.name,
        )
        return self.share(views, values, path, notes=(note,))
