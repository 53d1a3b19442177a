"""The settings that datasets have in common, and finding a dataset's files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, SkipValidation

from vfl_repro.data.downloads import Remote, fetch
from vfl_repro.data.splits import Groups, find_groups, stratified_order
from vfl_repro.data.types import Features
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.support.settings import Natural, Settings

Samples = Annotated[int, Field(ge=10)]
# Checked by `as_path`, since Hydra reads a folder called 2024 as a number.
PathSetting = SkipValidation[str | Path | None]

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Task(Settings):
    """What every dataset takes: the size of a sample of it, and the seed of its split."""

    samples: Samples | None = None
    split_seed: Natural = 0

    group = "dataset"
    # Whether repeated rows stay in one split. A published dataset is split as others split it.
    groups_repeats: ClassVar[bool] = False

    def subsample(
        self, labels: np.ndarray, is_train: np.ndarray | None = None
    ) -> tuple[np.ndarray | slice, tuple[str, ...]]:
        """The rows that `samples` keeps, in their order, and the note that says so."""
        if self.samples is None or self.samples >= len(labels):
            return slice(None), ()
        strata = labels if is_train is None else 2 * labels + is_train
        kept = np.sort(stratified_order(strata, self.split_seed)[: self.samples])
        return kept, (f"A stratified sample of {len(kept):,} of the {len(labels):,} samples read.",)

    def find_groups(
        self,
        rows: Features,
        ids: Mapping[str, np.ndarray] | None = None,
        declared: str | None = None,
    ) -> Groups:
        """The rows that must stay in one split."""
        return find_groups(rows, ids, declared) if self.groups_repeats else Groups()


@dataclass(kw_only=True)
class OwnTask(Task):
    """The user's own data, which only `path` can point to."""

    path: PathSetting = None

    groups_repeats = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if as_path("dataset.path", self.path) is None:
            raise UserError("This dataset reads your own data. Give it with dataset.path=PATH.")

    def locate(self) -> Path:
        return existing("dataset.path", self.path)


@dataclass(kw_only=True)
class PublishedTask(Task):
    """A public dataset: at `path`, else under `root`, else downloaded."""

    path: PathSetting = None
    root: PathSetting = None

    folders: ClassVar[tuple[str, ...]] = ()  # where under `root` it may lie
    files: ClassVar[tuple[str, ...]] = ()  # what it may be called, complete forms first
    remotes: ClassVar[tuple[Remote, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        as_path("dataset.path", self.path)
        as_path("data_root", self.root)

    def locate(self) -> Path:
        if self.path is not None:
            path = existing("dataset.path", self.path)
            return self.find_under(path) or path
        if self.root is not None:
            root = existing("data_root", self.root)
            if not root.is_dir():
                raise UserError(f"data_root={root} is no folder. Give a file with dataset.path.")
            if found := self.find_under(root):
                return found
            log.warning(
                "data_root=%s has no %s data; looking for its download.", root, type(self).__name__
            )
        return self.download()

    def find_under(self, root: Path) -> Path | None:
        places = (root / folder / file for file in self.files for folder in (*self.folders, ""))
        return next((place for place in places if _exists(place)), None)

    def download(self) -> Path:
        return fetch(*self.remotes)


def as_path(name: str, value: object) -> Path | None:
    """The path that the setting `name` gives, if it gives one."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, str | Path | int) or value == "":
        raise UserError(f"{name}={value} is not a path. Give one file or folder.")
    try:
        return Path(str(value)).expanduser()
    except RuntimeError:  # a name that starts with ~ but is nobody's home
        return Path(str(value))


def existing(name: str, value: object) -> Path:
    """The file or folder that the setting `name` gives."""
    path = as_path(name, value)
    if path is not None and _exists(path):
        return path
    if "://" in str(value):
        raise UserError(f"{name}={value} is an address. Download the file and give its path.")
    hint = did_you_mean(path.name, _names_in(path.parent)) if path else ""
    raise UserError(f"{name}={value} does not exist, or cannot be reached. Check the path.{hint}")


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False


def _names_in(folder: Path) -> Sequence[str]:
    try:
        return [entry.name for entry in folder.iterdir()]
    except (OSError, ValueError):
        return []
