"""A model as one safetensors file, with a description of the layers that we added or built.

The description holds numbers and names of our own architectures. It never names code to run.
"""

import copy
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn

from vfl_repro.data.names import listing
from vfl_repro.data.tables.schema import Schema
from vfl_repro.data.types import Split, VerticalData
from vfl_repro.errors import UserError
from vfl_repro.federation.batches import in_order, take
from vfl_repro.federation.decision import HIGHEST, STORED, Decision
from vfl_repro.federation.modules import BottomModel, Federation, TopModel
from vfl_repro.federation.own.architecture import require_clients
from vfl_repro.federation.own.joins import with_join
from vfl_repro.federation.own.outputs import Key, pick
from vfl_repro.federation.own.subject import OwnSubject
from vfl_repro.federation.own.top import Smoothed
from vfl_repro.federation.subject import Subject
from vfl_repro.models.hardened import Copies, without_clip
from vfl_repro.models.paper import PaperModel
from vfl_repro.models.recipes import (
    PlainBottom,
    Recipe,
    describe_layer,
    describe_top,
    plain_bottom,
    rebuild_layer,
    rebuild_top,
)
from vfl_repro.models.remaining import Remaining
from vfl_repro.models.settings import OwnModelSettings
from vfl_repro.models.small import SmallModel
from vfl_repro.models.trees.stored import TreeLayer
from vfl_repro.records.upgrade import upgrade_export
from vfl_repro.support.tensor_files import file_in, load_tensors, read_about, save_tensors

# Each built-in model, and the settings that decide its layers.
BUILT_IN: dict[str, tuple[Any, tuple[str, ...]]] = {
    "small": (SmallModel, ("width",)),
    "paper": (PaperModel, ("task", "top", "pools")),
}
WRAPPERS = ("module", "_module", "_orig_mod")
TABLE = pd.DataFrame | str | Path


class Network(nn.Module):
    """An exported model, as `load_model` returns it.

    Args:
        bottoms: A module for each client.
        top: Takes their joined outputs.
        outputs: What the top returns: "logits" or "probabilities".
        keys: For each bottom that returns several things, which of them is its embedding.
    """

    def __init__(
        self, bottoms: Sequence[nn.Module], top: nn.Module, outputs: str, keys: Sequence[Key]
    ) -> None:
        super().__init__()
        self.bottoms = nn.ModuleList(bottoms)
        self.top = top
        self.outputs = outputs
        self.keys = keys
        self.schema: Schema | None = None  # how its table's columns become features
        self.class_names: Sequence[str] = ()
        self.dropped: Sequence[str] = ()  # the schema's parties that it does without
        self.decision = HIGHEST  # how `predict` turns the top's outputs into a class

    def forward(self, features: Sequence[Any]) -> Tensor:
        """From a tensor for each client, or a tuple or dict if its bottom has several inputs."""
        parts = []
        for bottom, share, key in zip(self.bottoms, features, self.keys, strict=True):
            inputs = share if isinstance(share, tuple) else (share,)
            part = pick(bottom(**share) if isinstance(share, Mapping) else bottom(*inputs), key)
            parts.append(part.reshape(len(part), -1).float())
        return self.top(torch.cat(parts, dim=1))

    @torch.no_grad()
    def predict(self, features: Any) -> Any:
        """Each row's class, at the threshold with which the model was exported, if any.

        Args:
            features: For a model of a table, each party's pandas frame or file, by its name or
                in a list, or one table with all their columns, as the rows are in the files. That
                gives an array of class names, in the order of the rows of the first party that
                is not dropped, and warns of cells that are unlike the training rows. A list of
                prepared tensors, one for each client that it has, gives a tensor of class numbers.
                Where a model of `defense=unanimity` abstains, the name is None, and the number is
                one past the last class's.
        """
        is_list = isinstance(features, list | tuple) and len(features) == len(self.bottoms)
        if is_list and all(map(_is_prepared, features)):
            return self._classes(features)
        lists_tables = is_list and all(isinstance(table, TABLE) for table in features)
        left_out = f" The model does without {listing(self.dropped)}." if self.dropped else ""
        if not lists_tables and not isinstance(features, Mapping | TABLE):
            raise UserError(
                f"predict cannot read this {type(features).__name__}. Give a pandas frame or a "
                "file with all columns, a dict with one for each party, a list with one for each "
                f"of the {len(self.bottoms)} parties in order, or such a list of prepared tensors."
                f"{left_out}"
            )
        if isinstance(self.top, TreeLayer) and self.top.trees.layout:
            return np.array(self.class_names, dtype=object)[self.top.classes_of(features)]
        if self.schema is None:
            raise UserError(
                "This export was not made from a table's file, so it knows no columns. Give a list "
                f"with a tensor for each client, prepared as in training.{left_out}"
            )
        parties = [party for party in self.schema.parties if party not in self.dropped]
        if lists_tables:
            features = dict(zip(parties, features, strict=True))
        shares, drift = self.schema.apply(features, parties)
        for found in drift:
            warnings.warn(str(found), stacklevel=3)
        tables = list(shares.values())
        device = next(self.parameters(), torch.zeros(0)).device
        classes = []
        for rows in in_order(len(tables[0])):
            batch = map(_for_bottom, take(tables, rows, device), self.bottoms)
            classes += self._classes(list(batch)).tolist()
        return np.array([*self.schema.class_names, None], dtype=object)[classes]

    def _classes(self, features: Sequence[Any]) -> Tensor:
        scores = self(features)
        return self.decision.classes(scores.reshape(len(scores), -1), self.outputs)


def _is_prepared(share: object) -> bool:
    """Whether it is a tensor, or the several inputs of one bottom."""
    if isinstance(share, Mapping):
        share = tuple(share.values())
    if isinstance(share, tuple | list):
        return any(map(_is_prepared, share))
    return isinstance(share, Tensor)


def _for_bottom(share: Tensor, bottom: nn.Module) -> Tensor:
    """In the precision of its weights."""
    return share.to(next(bottom.parameters(), share).dtype)


def origin_of(subject: Subject) -> Recipe:
    """What an export says of its subject: its layers, its classes, and how its table is read."""
    if isinstance(subject, Remaining):
        whole = origin_of(subject.whole)
        return whole | {"dropped": subject.dropped, "kept": subject.parties.left(whole["kept"])}
    model = getattr(subject, "model", None)
    schema = subject.schema and subject.schema.to_data()
    has_dataset = not isinstance(subject, OwnSubject)  # arrays that are given name no classes
    return {
        "class_names": list(subject.class_names),
        "architecture": _architecture(subject),
        "dropped": subject.dropped,
        # Which of the architecture's bottoms the model has.
        "kept": model.kept_bottoms if isinstance(model, OwnModel) else [*range(len(subject.names))],
        "schema": schema,
        "decision": subject.decision.stored(),
        "trained_classes": list(subject.class_names) if has_dataset else None,
    }


def _architecture(subject: Subject) -> Recipe | None:
    """None if the layers are a user's."""
    model = getattr(subject, "model", None)
    if isinstance(model, OwnModel):
        return model.architecture
    for name, (kind, keys) in BUILT_IN.items():
        if type(model) is kind:
            return {
                "name": name,
                "with": {key: getattr(model, key) for key in keys},
                "shapes": [share.shape[1:] for share in subject.data.train.features],
                "classes": len(subject.class_names),
            }
    return None


def save_model(
    path: Path, bottoms: Sequence[Any], top: nn.Module, outputs: str, about: Recipe
) -> None:
    """`about` has the model's origin, and whatever else a reader should know."""
    clip, rest = without_clip(top)
    if isinstance(rest, Smoothed):
        outputs = rest.exact_outputs
        top = rest.exact if clip is None else nn.Sequential(clip, rest.exact)
    plain = list(map(plain_bottom, bottoms))
    recipe = {
        **about,
        "top": describe_top(top),
        "outputs": outputs,
        "keys": [bottom.key for bottom in plain],
        "added": [list(map(describe_layer, bottom.layers)) for bottom in plain],
    }
    tensors = _network(plain, top, outputs).state_dict()
    if isinstance(top, TreeLayer):
        tensors |= top.tensors()
    save_tensors(path, "export", tensors, recipe)


def _network(bottoms: Sequence[PlainBottom], top: nn.Module, outputs: str) -> Network:
    modules = [bottom.module() for bottom in bottoms]
    return Network([net for net, _ in modules], top, outputs, [key for _, key in modules])


def _were_trained_apart(model: Network, tensors: Mapping[str, Tensor]) -> bool:
    """Whether the model shares a weight among layers that each have their own in the file."""
    first: dict[int, Tensor] = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        if name in tensors and not first.setdefault(id(weight), tensors[name]).equal(tensors[name]):
            return True
    return False


def _built_in(recipe: Recipe) -> tuple[list[nn.Module], nn.Module]:
    shares = tuple(np.zeros((0, *shape), np.float32) for shape in recipe["shapes"])
    empty = Split(shares, np.zeros(0))
    data = VerticalData(
        name="",
        train=empty,
        validation=empty,
        test=empty,
        clients=(),
        class_names=("",) * recipe["classes"],
        checksum="",
    )
    federation = BUILT_IN[recipe["name"]][0](**recipe["with"]).build(data)
    return [bottom.net for bottom in federation.bottoms], federation.top.net


def load_model(path: str | Path, network: nn.Module | None = None) -> Network:
    """The model that `export=DIR` wrote, in evaluation mode.

    Args:
        path: That folder, or the file in it.
        network: If the layers are your own, a module with such `bottoms`, as a list or dict in the
            top's order, and `top`. They are used, so their weights are replaced. Build it as it
            was audited, also with the parties that the export does without.
    """
    tensors, stored = load_tensors(path, "export")
    recipe = upgrade_export(stored)
    trees = recipe["top"].get("trees")
    if trees and trees["holds_columns"]:
        bottoms: list[nn.Module] = [nn.Flatten() for _ in recipe["keys"]]
    elif network is not None:
        bottoms, top = parts_of(network, or_by_name=True)
    elif recipe["architecture"] is None:
        raise UserError(
            f"{path} holds weights for layers of your own. Pass a module with those `bottoms` and "
            "`top`: as `network` in Python, or as model.network._target_."
        )
    else:
        with torch.random.fork_rng(devices=()):
            bottoms, top = _built_in(recipe["architecture"])
    decision = Decision(**recipe["decision"])
    if trees:
        top = TreeLayer(TreeLayer.rebuilt(trees, tensors).trees.at(decision))
    if len(bottoms) > len(recipe["keys"]) and recipe.get("dropped"):
        bottoms = [bottom for number, bottom in enumerate(bottoms) if number in recipe["kept"]]
    if len(bottoms) != len(recipe["keys"]):
        raise UserError(
            f"{path} does not fit the network, which has {len(bottoms)} bottoms. Build it as it "
            "was when exported."
        )
    if "unanimous" in recipe["top"]:
        bottoms = [
            Copies([copy.deepcopy(bottom) for _ in bottoms[1:]], key)
            for bottom, key in zip(bottoms, recipe["copy_keys"], strict=False)
        ]
    with torch.random.fork_rng(devices=()):
        described = recipe.get("added", [[]] * len(bottoms))
        added = [list(map(rebuild_layer, layers)) for layers in described]
        plain = list(map(PlainBottom, bottoms, recipe["keys"], added))
        model = _network(plain, rebuild_top(recipe["top"], top), recipe["outputs"])
    if _were_trained_apart(model, tensors):
        model.bottoms = nn.ModuleList(map(copy.deepcopy, model.bottoms))
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(
            f"{path} does not fit the network. Build it as it was when exported.\n{error}"
        ) from error
    model.decision = decision
    vars(model.top)[STORED] = decision  # so that a study of this top decides alike
    model.dropped = recipe.get("dropped", ())
    model.class_names = recipe.get("class_names", ())
    if recipe["schema"] is not None:
        model.schema = Schema.from_data(recipe["schema"], f"The schema in {path}")
    return model.eval()


def as_exported(**arguments: Any) -> None:
    """The default of `model.network`: the layers that the weights' file describes."""
    if arguments:
        raise UserError("model.network._target_ is required. Add it to the command.")


class OwnModel(OwnModelSettings):
    """A user's trained model, or an exported one.

    Args:
        network: A module with `bottoms`, an nn.ModuleList of one module per client, and `top`.
            None serves for an export of a built-in model.
        weights: Its safetensors file, or the folder of an export.
        outputs: What the top returns: "logits" or "probabilities". An export says so itself.
        join: What the top takes: "concat", "sum" or "mean". An export says so itself.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        path = file_in(str(self.weights), "export")
        about = read_about(path, "export")
        if about is not None and "unanimous" in about["top"]:
            raise UserError(
                f"model.weights={self.weights} is a model of defense=unanimity, which may abstain, "
                "and no study reads such a model. Measure it with study=backdoor defense=unanimity."
            )
        self.architecture = about and about["architecture"]
        self._trained_classes = about and about.get("trained_classes")
        self._trained_under = about and about.get("trained_under")
        if about is not None:
            self.network = load_model(path, self.network)
            self.outputs = self.network.outputs
            self.join = "concat"  # an export's top does its own joining
        elif not path.is_file():
            raise UserError(
                f"model.weights={path} is not a file. Give the path of a safetensors file."
            )
        elif self.network is None:
            raise UserError(
                f"model.network._target_ is required, since {path} is not from export=DIR. Add "
                "model.network._target_=MODULE.CLASS to the command."
            )
        bottoms, _ = parts_of(self.network)
        self.kept_bottoms = (about or {}).get("kept", [*range(len(bottoms))])
        top = with_join(getattr(self.network, "top", None), self.join)
        if about is None:
            _load_weights(self.network, path)
        self._federation = Federation([BottomModel(net) for net in bottoms], TopModel(top))

    def federation(self, data: VerticalData, device: torch.device) -> Federation:
        require_clients(len(self._federation.bottoms), data)
        if self._trained_classes and tuple(self._trained_classes) != tuple(data.class_names):
            raise UserError(
                f"model.weights={self.weights} was trained on the classes "
                f"{listing(self._trained_classes, 30)}, and this dataset has "
                f"{listing(data.class_names, 30)}. Give it samples of just those classes, under "
                "the same names."
            )
        return self._federation

    def notes(self) -> list[str]:
        notes = [
            "Your own model. The samples are the dataset's test split; if the model was trained on "
            "any of them, its accuracy is overstated."
        ]
        if self._trained_under:
            notes.append(
                f"This export was trained under {self._trained_under}. A leak in training is "
                "measured on a new training here, which has only this run's defence."
            )
        return notes


def parts_of(network: nn.Module, or_by_name: bool = False) -> tuple[list[nn.Module], nn.Module]:
    """With `or_by_name`, the bottoms may also be a dict, in the top's order."""
    bottoms = getattr(network, "bottoms", None)
    if or_by_name and isinstance(bottoms, Mapping | nn.ModuleDict):
        bottoms = nn.ModuleList(bottoms.values())
    top = getattr(network, "top", None)
    top = nn.Identity() if top is None else top
    if not isinstance(bottoms, nn.ModuleList) or not isinstance(top, nn.Module):
        raise UserError(
            "`network` in Python, or what model.network._target_ builds, must be a torch module "
            "with `bottoms`, an nn.ModuleList of one module per client, and `top`, a module."
        )
    return list(bottoms), top


def _bare(name: str) -> str:
    """A weight's name without what DataParallel, Opacus and torch.compile put into it."""
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def _with_shared(weights: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """safetensors stores a weight that several layers share under one of its names."""
    tensors = network.state_dict(keep_vars=True)
    stored = {id(tensors[name]): weight for name, weight in weights.items() if name in tensors}
    shared = {name: stored[id(tensor)] for name, tensor in tensors.items() if id(tensor) in stored}
    return shared | weights


def _load_weights(network: nn.Module, path: Path) -> None:
    try:
        weights = safetensors.torch.load_file(path)
        own = {_bare(name): name for name in network.state_dict(keep_vars=True)}
        if not weights.keys() <= network.state_dict().keys():
            weights = {own.get(_bare(name), name): weight for name, weight in weights.items()}
        network.load_state_dict(_with_shared(weights, network))
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}). Pickled checkpoints are never "
            "loaded: save the model with safetensors.torch.save_model(model, path)."
        ) from error
    except RuntimeError as error:
        raise UserError(
            f"{path} does not fit model.network. Build it with the arguments it was trained with.\n"
            f"{error}"
        ) from error
