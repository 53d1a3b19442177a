"""The layers that we put around a model's own, as plain data, and rebuilt from that.

A recipe holds numbers and names of our own layers. It never names code to run.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from vfl_repro.federation.modules import BottomModel
from vfl_repro.federation.own.architecture import Cast, Logits
from vfl_repro.federation.own.bottoms import OwnBottom
from vfl_repro.federation.own.copies import is_patched
from vfl_repro.federation.own.outputs import Key
from vfl_repro.federation.own.subject import Unpacking
from vfl_repro.federation.own.top import OwnTop
from vfl_repro.models.added import Autoencoder, Extended, MeanVote, Widened
from vfl_repro.models.filtered import Filtered, Purified, WithoutOutliers
from vfl_repro.models.hardened import Clip, Unanimous, Vote, without_clip
from vfl_repro.models.remaining import Padded
from vfl_repro.models.trees.stored import TreeLayer

Recipe = dict[str, Any]
ADAPTER_ARGUMENTS = ("shapes", "form", "dtype")
ADAPTER_FLAGS = ("key", "pads", "unsaturates")


class PlainBottom(NamedTuple):
    """A model's own bottom `net`, the `key` of its embedding, and the `layers` that we added."""

    net: nn.Module
    key: Key
    layers: list[nn.Module]

    def module(self) -> tuple[nn.Module, Key]:
        """The whole bottom, and the key of its embedding."""
        if self.layers:
            return Extended(self.net, self.layers, self.key), None
        return self.net, self.key


def plain_bottom(bottom: nn.Module, key: Key = None) -> PlainBottom:
    """Without the adapters and decoders that only a study or a training needs."""
    if isinstance(bottom, Extended):
        inner = plain_bottom(bottom.net, bottom.key)
        return inner._replace(layers=[*inner.layers, *bottom.layers])
    if isinstance(bottom, OwnBottom):
        return plain_bottom(bottom.net, bottom.key)
    if isinstance(bottom, BottomModel | Unpacking):
        return plain_bottom(bottom.net)
    if isinstance(bottom, Autoencoder):
        return plain_bottom(bottom.encoder)
    if type(bottom) is nn.Sequential and len(bottom) == 3 and isinstance(bottom[0], Cast):
        return plain_bottom(bottom[1])
    return PlainBottom(bottom, key, [])


def describe_layer(layer: nn.Module) -> Any:
    """One of those that are added to a bottom."""
    if isinstance(layer, nn.Linear):
        return [layer.in_features, layer.out_features]
    return {nn.ReLU: "relu", nn.Softmax: "softmax"}[type(layer)]


def rebuild_layer(described: Any) -> nn.Module:
    if isinstance(described, list):
        return nn.Linear(*described)
    return nn.ReLU() if described == "relu" else nn.Softmax(1)


def describe_top(top: nn.Module) -> Recipe:
    """From the outermost of our layers inwards. "then" is what a layer hands on to."""
    clip, rest = without_clip(top)
    if clip is not None:
        return {"clip": len(clip.low), "then": describe_top(rest)}
    if isinstance(top, TreeLayer):
        return {"trees": top.describe()}
    if type(top) is Vote:
        return {"vote": [top.widths, top.hidden, top.classes, top.in_float64, top.tilt]}
    if type(top) is Unanimous:
        return {"unanimous": [top.widths, top.hidden, top.classes]}
    if type(top) is MeanVote:
        return {"mean_vote": top.classes}
    if type(top) is Widened:
        return {"widened": [top.narrow, top.widths], "then": describe_top(top.net)}
    if type(top) is Padded:
        return {"padded": [top.widths, top.kept], "then": describe_top(top.net)}
    if isinstance(top, WithoutOutliers | Purified):
        kind = "vflip" if isinstance(top, Purified) else "outliers"
        return {"filter": [kind, top.widths], "then": describe_top(top.top)}
    if type(top) is OwnTop:
        settings = {name: getattr(top, name) for name in (*ADAPTER_ARGUMENTS, *ADAPTER_FLAGS)}
        return {"adapter": settings, "then": describe_top(top.net)}
    if type(top) is nn.Sequential and len(top) == 3 and isinstance(top[2], Logits):
        return {"logits_of": top[2].outputs, "then": describe_top(top[0])}
    return {"layers": len(top) if type(top) is nn.Sequential else None}


def without_logarithm(top: nn.Module) -> nn.Module | None:
    """For a bound: the top with the same weights, up to the probabilities of a user's architecture.

    Our training takes their logarithm, which keeps their order. None if it does not end in that.
    """
    recipe = describe_top(top)
    while recipe.keys() & {"clip", "widened", "padded"}:
        recipe = recipe["then"]
    if recipe.get("logits_of") != "probabilities" or any(map(is_patched, top.modules())):
        return None
    shared = {id(tensor): tensor for tensor in (*top.parameters(), *top.buffers())}
    plain = copy.deepcopy(top, shared)
    *_, last = (layer for layer in plain.modules() if isinstance(layer, Logits))
    last.__class__ = nn.Identity  # type: ignore[assignment]
    return plain


def rebuild_top(recipe: Recipe, top: nn.Module) -> nn.Module:
    """Around the model's own `top`. The weights are still to be loaded."""
    if "then" in recipe:
        return _around(recipe, rebuild_top(recipe["then"], top))
    if "vote" in recipe:
        return Vote(*recipe["vote"])
    if "unanimous" in recipe:
        return Unanimous(*recipe["unanimous"])
    if "mean_vote" in recipe:
        return MeanVote(recipe["mean_vote"])
    if type(top) is nn.Sequential and len(top) - 1 == recipe["layers"]:
        # The last softmax or sigmoid was taken off before the audit.
        return nn.Sequential(*list(top)[:-1]) if type(top[-1]) in (nn.Softmax, nn.Sigmoid) else top
    return top


def _around(recipe: Recipe, inner: nn.Module) -> nn.Module:
    if "clip" in recipe:
        return nn.Sequential(Clip(*torch.zeros(2, recipe["clip"])), inner)
    if "widened" in recipe:
        return Widened(inner, *recipe["widened"])
    if "padded" in recipe:
        return Padded(inner, *recipe["padded"])
    if "filter" in recipe:
        return _blank_filter(inner, *recipe["filter"])
    if "logits_of" in recipe:
        return nn.Sequential(inner, Cast(np.dtype(np.float32)), Logits(recipe["logits_of"]))
    shapes, form, dtype = (recipe["adapter"][name] for name in ADAPTER_ARGUMENTS)
    adapter = OwnTop(inner, [*map(tuple, shapes)], form=form, dtype=dtype, numpy=False)
    vars(adapter).update({name: recipe["adapter"][name] for name in ADAPTER_FLAGS})
    return adapter


def _blank_filter(top: nn.Module, kind: str, widths: list[int]) -> Filtered:
    sent = [torch.zeros(2, width) for width in widths]
    if kind == "vflip":
        return Purified(top, sent, deviations=0, steps=0)
    return WithoutOutliers(top, sent, quantile=1)
