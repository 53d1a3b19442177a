"""What a study receives. A study is a module with `run(job) -> Record | None`."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from hydra.utils import get_object

from vfl_repro.data import Imdb
from vfl_repro.data.types import Dataset, ImageDataset, ImageSet, VerticalData
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.records.tracking import Tracker
from vfl_repro.studies.identity import unknown
from vfl_repro.support.cache import digest
from vfl_repro.support.identity import is_ours

T = TypeVar("T")
# The dataset read last, and each one's hash. Jobs that run in a row may share one of these.
Loaded = dict[str, Any]

# A dataset's YAML file also holds these defaults for other groups; its class never sees them.
TASK_KEYS = ("batch_size", "warmup", "task")


@dataclass(frozen=True)
class Job:
    """`config` is resolved and plain. `choices` maps each config group to the option chosen.

    `identity` has every part but the data. What a study adds to `after_record` is called once its
    record is safely written.
    """

    config: dict[str, Any]
    folder: Path
    tracker: Tracker
    choices: Mapping[str, str]
    loaded: Loaded = field(default_factory=dict)
    identity: dict[str, str] = field(default_factory=dict)
    after_record: list[Callable[[], None]] = field(default_factory=list)
    overrides: Sequence[str] = ()

    @property
    def has_built_in_model(self) -> bool:
        model = self.config["model"]
        return is_ours(model["_target_"]) and "network" not in model

    @property
    def has_public_data(self) -> bool:
        """A published dataset, unless the user points to files in its place."""
        dataset = self.config.get("dataset")
        if dataset is None:
            return True
        return is_ours(dataset["_target_"]) and not (dataset.get("path") or dataset.get("files"))

    def data(self) -> VerticalData:
        def load() -> VerticalData:
            dataset = self.build("dataset", Dataset)
            if isinstance(dataset, Imdb):
                dataset.device = self.config["device"]
            return dataset.load()

        return self._once("data", load)

    def images(self) -> ImageSet:
        return self._once("images", lambda: self.build("dataset", ImageDataset).load_images())

    def takes_images(self) -> bool:
        """Leakage reads whole images, unless its model is one for the clients' shares."""
        if self.config["study"] != "leakage":
            return False
        from vfl_repro.leakage.network import ImageArchitecture
        from vfl_repro.support.runtime import seeded

        with seeded(0):
            return isinstance(instantiate("model", self.config["model"]), ImageArchitecture)

    def data_identity(self) -> dict[str, str]:
        """A hash of all that the dataset hands to this study. Its own `checksum` is not trusted."""
        if "dataset" not in self.config:
            return {}
        load = self.images if self.takes_images() else self.data
        key = repr([load.__name__, self.config["dataset"]])
        digests = self._digests()
        if key not in digests:
            data = load()
            try:
                digests[key] = digest(data)
            except TypeError:  # a user's dataset that holds something other than arrays
                return {"data": unknown()}
        return {"data": digests[key]}

    def _digests(self) -> dict[str, str]:
        return self.loaded.setdefault("digests", {})

    def _once(self, form: str, load: Callable[[], T]) -> T:
        key = repr([form, self.config["dataset"]])
        if self.loaded.get("key") != key:
            self.loaded.update(key=None, content=None)
            self._digests().pop(key, None)
            self.loaded.update(key=key, content=load())
        return self.loaded["content"]

    def build(self, group: str, kind: Callable[..., T]) -> T:
        """The object that a config group describes, which must be an instance of `kind`."""
        built = instantiate(group, self.config[group], TASK_KEYS if group == "dataset" else ())
        if not isinstance(built, cast(type, kind)):
            raise UserError(
                f"{group}={self.choices.get(group, type(built).__name__)} does not work with "
                f"study={self.config['study']}. See the options in `vfl-repro --help`."
            )
        return cast(T, built)


def instantiate(key: str, node: Any, ignored: Collection[str] = ()) -> Any:
    """Call each `_target_` in plain, resolved config.

    Hydra's own would resolve interpolations a second time, in users' text too, and would bury
    our error messages.
    """
    if isinstance(node, list):
        return [instantiate(key, item) for item in node]
    if not isinstance(node, dict):
        return node
    arguments = {
        name: instantiate(f"{key}.{name}", value)
        for name, value in node.items()
        if name != "_target_" and name not in ignored
    }
    if "_target_" not in node:
        return arguments
    target = _locate(key, node["_target_"])
    positional = arguments.pop("_args_", ())
    try:
        return target(*positional, **arguments)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        known = inspect.signature(target).parameters
        hint = "".join(did_you_mean(name, known) for name in arguments if name not in known)
        raise UserError(f"The settings of {key} do not fit its class: {error}.{hint}") from error


def _locate(key: str, name: object) -> Any:
    try:
        return get_object(str(name))
    except (ImportError, ValueError) as error:
        raise UserError(
            f"Cannot import {key}._target_={name} ({error.__cause__ or error}). "
            "Check its spelling, and install its package or add its folder to PYTHONPATH."
        ) from error
