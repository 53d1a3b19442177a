"""From a config to the study, the subject and the parts that it names."""

import importlib
import inspect
import logging
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_object

from vfl_repro.data.kept import KeptParties
from vfl_repro.data.types import Dataset, ImageDataset, ImageSet, VerticalData
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.records.declaration import Context, Fix, Study, built_in_studies, overrides_for
from vfl_repro.records.overrides import COMBINED
from vfl_repro.records.tracking import Tracker
from vfl_repro.records.upgrade import upgrade_export
from vfl_repro.studies.configs import compose
from vfl_repro.studies.identity import unknown
from vfl_repro.studies.sweeps import TOOLS
from vfl_repro.support.cache import digest
from vfl_repro.support.identity import is_ours
from vfl_repro.support.keys import Role, role_of
from vfl_repro.support.settings import from_keys
from vfl_repro.support.tensor_files import file_in, read_about
from vfl_repro.support.tuning import load_torch

T = TypeVar("T")
# The dataset read last, and each one's hash. Jobs that run in a row may share one of these.
Loaded = dict[str, Any]

# A dataset's YAML file also holds these defaults for other groups; its class never sees them.
TASK_KEYS = ("batch_size", "warmup", "task")
SUBJECT_KEYS = ("study", "dataset", "model", "seed")
# What the command that an audit recommends for a fix states anew, or does without.
RESTATED = ("defense", "require", "minutes", "export", "fixes")
TREE_MODEL = ("vfl_repro.models.TreeModel", "vfl_repro.models.trees.model.TreeModel")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """`config` is resolved and plain. `choices` maps each config group to the option chosen."""

    config: dict[str, Any]
    folder: Path
    choices: Mapping[str, str] = field(default_factory=dict)
    loaded: Loaded = field(default_factory=dict)
    overrides: Sequence[str] = ()

    @cached_property
    def declaration(self) -> type[Study]:
        return study_class(self.config.get("study"))

    def check(self) -> None:
        """Refuse bad settings before torch is loaded, which takes seconds."""
        self._refuse_lists_of_options()
        study = self._study_without_parts()
        for key, node in self.config.items():
            _check_settings(key, node)
        if "dataset" not in self.config:
            return
        if self.declaration.takes_images:
            self._dataset()  # how it is loaded depends on the model, which needs torch
        else:
            study.check_data(self.data())

    def _refuse_lists_of_options(self) -> None:
        """Hydra merges the files of `attack=[a,b]`, which leaves only the last one's class."""
        for override in self.overrides:
            key, _, value = override.lstrip("+").partition("=")
            built = self.config.get(key)
            is_list = value.startswith("[") and "," in value
            if is_list and isinstance(built, dict) and built.get("_target_", COMBINED) != COMBINED:
                raise UserError(
                    f"{override} names several options, and a run takes one {key}. To compare "
                    f"them, use -m {key}={value.strip('[]')}."
                )

    def study(self) -> Study:
        """With the parts that its config groups build."""
        study: Any = self._study_without_parts()
        keys = [key.name for key in fields(study) if _has_parts(self.config.get(key.name))]
        return replace(study, **{key: instantiate(key, self.config[key]) for key in keys})

    def _study_without_parts(self) -> Study:
        declaration: Any = self.declaration
        known = [key.name for key in fields(declaration)]
        for key in self.config:
            if key in known or key in SUBJECT_KEYS or role_of(key) is not Role.SETTING:
                continue
            if key == "require":
                raise UserError(
                    f"study={declaration.name} checks no requirement. Use require with study=audit."
                )
            if declaration.refuses_other_keys:
                hint = did_you_mean(key, known)
                raise UserError(f"{key} is not a setting of study={declaration.name}.{hint}")
        given = {key: self.config[key] for key in known if key in self.config}
        # An option such as defense=none is an empty mapping.
        plain = {
            key: None if _has_parts(value) or (value == {} and key != "require") else value
            for key, value in given.items()
        }
        own = self.config["study"] if isinstance(self.config["study"], dict) else {}
        beside_target = {key: value for key, value in own.items() if key != "_target_"}
        return from_keys(declaration, plain | instantiate("study", beside_target), "study")

    def subject(self) -> Any:
        """A `Subject` or an `ImageSubject`, or None for a study without a model."""
        if "model" not in self.config or "dataset" not in self.config:
            return None
        load_torch()
        from vfl_repro.federation.subject import ImageSubject, Model, Subject
        from vfl_repro.support.runtime import choose_device

        device = choose_device(self.config["device"])
        if self.takes_images:
            return ImageSubject(self._model, self.images(), device)
        if self._has_trees:
            from vfl_repro.models.trees.model import subject_of

            return subject_of(self._model, self.data(), device)
        model = self.context().part("model", self._model, Model)
        subject = Subject(model, self.data(), device, may_move=self.config["device"] == "auto")
        subject.settle_device()
        return subject

    @cached_property
    def _model(self) -> Any:
        from vfl_repro.support.runtime import seeded

        with seeded(0):  # for weights that cannot be drawn afresh
            return instantiate("model", self.config["model"])

    @cached_property
    def _export(self) -> dict[str, Any] | None:
        """The description of the export that the model is loaded from."""
        weights = self.config.get("model", {}).get("weights")
        about = weights and read_about(file_in(str(weights), "export"), "export")
        return upgrade_export(about) if about else None

    @property
    def _dropped(self) -> list[str]:
        """The parties that an exported model does without."""
        return self._export.get("dropped", []) if self._export else []

    @property
    def _has_trees(self) -> bool:
        is_exported = self._export is not None and "trees" in self._export["top"]
        return is_exported or self.config.get("model", {}).get("_target_") in TREE_MODEL

    @property
    def _reads_cells(self) -> bool:
        """Whether the model takes a table's cells as they are, as a user's trees do."""
        if self._export is not None:
            return bool(self._export["top"].get("trees", {}).get("layout"))
        return self._has_trees and bool(self.config["model"].get("weights"))

    @property
    def takes_images(self) -> bool:
        """Whether the model is built for whole images, and not for the clients' shares."""
        return self.declaration.takes_images and hasattr(self._model, "networks")

    def context(self, tracker: Tracker | None = None) -> Context:
        return Context(
            tracker or Tracker(),
            self.folder,
            config=self.config,
            choices=self.choices,
            overrides=self.overrides,
            public_data=self._has_public_data,
            command_for=self._command_for,
            model_for=self._model_for,
        )

    @property
    def _has_public_data(self) -> bool:
        """A published dataset, unless the user points to files in its place."""
        dataset = self.config.get("dataset")
        if dataset is None:
            return True
        return is_ours(dataset["_target_"]) and not (dataset.get("path") or dataset.get("files"))

    def data(self) -> VerticalData:
        def load() -> VerticalData:
            dataset = self.context().part("dataset", self._dataset(), Dataset)
            if hasattr(dataset, "encoder"):
                vars(dataset)["device"] = self.config["device"]
            if self._reads_cells and hasattr(dataset, "keeps_cells"):
                vars(dataset)["keeps_cells"] = True
            data = dataset.load()
            if schema := getattr(data, "schema", None):
                print(*schema.summary(), sep="\n", flush=True)
            return _without(self._dropped, data) if self._dropped else data

        return self._once("data", load)

    def images(self) -> ImageSet:
        def load() -> ImageSet:
            dataset = self._dataset()
            if not isinstance(dataset, ImageDataset):
                raise UserError(
                    f"dataset={self.choices.get('dataset')} does not work with study=leakage and "
                    f"model={self.choices.get('model')}, which takes images. Use model=small, "
                    "paper or own."
                )
            return dataset.load_images()

        return self._once("images", load)

    def _dataset(self) -> Any:
        return instantiate("dataset", self._dataset_config, TASK_KEYS)

    @cached_property
    def _dataset_config(self) -> dict[str, Any]:
        """An exported model reads its table as it did in training, whatever the file now holds."""
        dataset = self.config["dataset"]
        if self._export is None or (schema := self._export["schema"]) is None:
            return dataset
        weights = self.config["model"]["weights"]
        if "schema" not in inspect.signature(_locate("dataset", dataset["_target_"])).parameters:
            raise UserError(
                f"model.weights={weights} was trained on a table, and this dataset is none. Give "
                "the file with dataset=table, or the files with dataset=parties."
            )
        if dataset.get("schema") is not None:
            log.warning("dataset.schema plays no part, since the export has its own.")
        return dataset | {"schema": _for_files(schema, dataset.get("files"), self._dropped)}

    def data_identity(self) -> dict[str, str]:
        """A hash of all that the dataset hands to this study. Its own `checksum` is not trusted."""
        if "dataset" not in self.config:
            return {}
        load = self.images if self.takes_images else self.data
        key = repr([load.__name__, self._dataset_config, self._reads_cells, self._dropped])
        digests = self.loaded.setdefault("digests", {})
        if key not in digests:
            data = load()
            try:
                digests[key] = digest(data)
            except TypeError:  # a user's dataset that holds something other than arrays
                return {"data": unknown()}
        return {"data": digests[key]}

    def _once(self, form: str, load: Callable[[], T]) -> T:
        key = repr([form, self._dataset_config, self._reads_cells, self._dropped])
        if self.loaded.get("key") != key:
            self.loaded.update(key=None, content=None)
            self.loaded.get("digests", {}).pop(key, None)
            self.loaded.update(key=key, content=load())
        return self.loaded["content"]

    def _overrides_for(self, fixes: Sequence[Fix]) -> tuple[list[str], list[str]]:
        """This job's overrides that a run with `fixes` keeps, and those that it adds."""
        kept = []
        for item in self.overrides:
            key = item.lstrip("+~").partition("=")[0]
            if key.partition(".")[0] not in RESTATED:
                kept.append(item)
        return kept, overrides_for(fixes)

    def _command_for(self, fixes: Sequence[Fix]) -> str:
        kept, added = self._overrides_for(fixes)
        if "model" not in self.choices:  # a stored config.yaml, which has no groups to choose
            return f"Add to the command that made this config: {shlex.join(added)}"
        sources = HydraConfig.get().runtime.config_sources if HydraConfig.initialized() else []
        folders = [source.path for source in sources if source.provider == "command-line"]
        options = [f"--config-dir={folder}" for folder in folders]
        return shlex.join(["vfl-repro", *options, *kept, *added])

    def _model_for(self, fixes: Sequence[Fix]) -> Any:
        """A defence's YAML file can change the model's, as bounded_vote widens model=small."""
        if "model" not in self.choices or not self.overrides:
            return None
        kept, added = self._overrides_for(fixes)
        config = compose([*kept, *added])[0]
        return (
            None if config["model"] == self.config["model"] else replace(self, config=config)._model
        )


def _without(dropped: Sequence[str], data: VerticalData) -> VerticalData:
    names = tuple(client.name for client in data.clients)
    kept = tuple(party for party, name in enumerate(names) if name not in dropped)
    return replace(KeptParties(names, kept).data(data), dropped=tuple(dropped))


def _for_files(schema: dict[str, Any], files: Any, dropped: Sequence[str]) -> dict[str, Any]:
    """A dropped party's file need not be given. If it is, the rows are split as in training."""
    had_file = {column.get("party") for column in schema["columns"] if column.get("key")}
    gone = [party for party in dropped if party in had_file and party not in (files or ())]
    columns = [
        column | {"role": "left out"}
        if column.get("party") in gone and column["role"] == "feature"
        else column
        for column in schema["columns"]
    ]
    return schema | {"columns": columns}


def study_class(named: Any) -> type[Study]:
    """From the config key `study`: a built-in one's name, or a user's `_target_`."""
    built_in = built_in_studies()
    if isinstance(named, str) and named in built_in:
        return built_in[named]
    if not isinstance(named, dict) or "_target_" not in named:
        known = [*built_in, *TOOLS]
        raise UserError(
            f"study={named} is not known. Use one of: {', '.join(known)}, or give yours a "
            f"`_target_`, as docs/extending.md does.{did_you_mean(str(named), known)}"
        )
    found: Any = _locate("study", named["_target_"])
    if not (isinstance(found, type) and issubclass(found, Study) and is_dataclass(found)):
        raise UserError(f"{named['_target_']} must be a dataclass that derives from Study.")
    name = getattr(found, "name", None)
    is_taken = name in TOOLS or built_in.get(str(name), found) is not found
    if is_taken or not isinstance(name, str) or not re.fullmatch(r"\w+", name, re.ASCII):
        raise UserError(
            f"{named['_target_']} needs a `name` of letters, digits and underscores that no "
            "built-in study has."
        )
    return found


def _has_parts(node: Any) -> bool:
    if isinstance(node, dict):
        return "_target_" in node or any(map(_has_parts, node.values()))
    return isinstance(node, list) and any(map(_has_parts, node))


def _check_settings(key: str, node: Any) -> None:
    """Our `vfl_repro.PACKAGE.Name` declares its keys as `NameSettings` in PACKAGE/settings.py."""
    if not isinstance(node, dict):
        return
    target = str(node.get("_target_", ""))
    if target in ("", COMBINED):
        for name, item in node.items():
            _check_settings(f"{key}.{name}", item)
    elif is_ours(target) and target.count(".") > 1:
        package = "models" if key == "model" else target.split(".")[1]
        if (Path(__file__).parents[1] / package / "settings.py").is_file():
            module = importlib.import_module(f"vfl_repro.{package}.settings")
            if declared := getattr(module, f"{target.rpartition('.')[2]}Settings", None):
                keys = {name: value for name, value in node.items() if name != "_target_"}
                from_keys(declared, keys, key)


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
    return from_keys(_locate(key, node["_target_"]), arguments, key)


def _locate(key: str, name: object) -> Any:
    try:
        return get_object(str(name))
    except (ImportError, ValueError) as error:
        raise UserError(
            f"Cannot import {key}._target_={name} ({error.__cause__ or error}). "
            "Check its spelling, and install its package or add its folder to PYTHONPATH."
        ) from error
