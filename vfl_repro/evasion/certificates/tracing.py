"""Reads a model as a chain of layers, by running it on the numbers of its values.

The model never sees data, so whatever it does with its input is either understood or refused.
"""

import copy
import math
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from vfl_repro.evasion.certificates.layers import Dense, Layer, LinearMap, MaxPool, Relu, Scale
from vfl_repro.models.winograd import SmallMapConv

ROWS = 3  # samples that are traced, which shows operations across them
# These only move values about.
SHUFFLES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute"}
SHUFFLES |= {"transpose", "contiguous", "clone", "split", "chunk", "cat", "concat", "stack"}
SHUFFLES |= {"getitem", "zeros_like", "pad"}
# These only ask about a tensor.
QUESTIONS = {"shape", "size", "dim", "ndim", "len", "device", "dtype", "numel", "is_floating_point"}
# These keep the order of the classes, so they may end a model.
ENDINGS = {"softmax", "log_softmax", "sigmoid"}


class NoBoundError(Exception):
    """Its text names what has no bound."""


class Chain(NamedTuple):
    """`clip` has the ends that the inputs are clamped to first. An `ending` is not a layer."""

    layers: list[Layer]
    clip: tuple[Tensor, Tensor] | None
    ending: str | None


class _Numbers(Tensor):
    """Holds the numbers of the values that a real tensor would hold. 0 stands for a zero."""

    tracer: "_Tracer"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traced = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        with torch._C.DisableTorchFunctionSubclass():
            return traced[0].tracer.call(func, traced, args, kwargs or {})


def trace(model: nn.Module, shape: tuple[int, ...], like: Tensor) -> Chain:
    """For inputs of `shape` a sample. The layers take the type and device of `like`."""
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        raise NoBoundError("a TorchScript module")
    tracer = _Tracer(like)
    try:
        outputs = _with_plain_convolutions(model)(tracer.fresh(shape))
        if not isinstance(outputs, _Numbers):
            raise NoBoundError("an output that is not one tensor")
        with torch._C.DisableTorchFunctionSubclass():
            tracer.select(outputs)
    except Exception as error:
        what = str(error) if isinstance(error, NoBoundError) else f"code that fails ({error})"
        raise NoBoundError(what + _place(model, error)) from error
    return Chain(tracer.layers, tracer.clip, tracer.ending)


def _with_plain_convolutions(model: nn.Module) -> nn.Module:
    """A copy that shares the weights."""
    if not any(type(layer) is SmallMapConv for layer in model.modules()):
        return model
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    model = copy.deepcopy(model, shared)
    for layer in model.modules():
        if type(layer) is SmallMapConv:
            layer.__class__ = nn.Conv2d  # type: ignore[assignment]
    return model


def _place(model: nn.Module, error: Exception) -> str:
    """Words that name the innermost layer in which the error arose."""
    names = {id(layer): name for name, layer in model.named_modules()}
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    layers = [owner for owner in owners if isinstance(owner, nn.Module)]
    if not layers:
        return ""
    name = names.get(id(layers[-1]))
    return f" in {type(layers[-1]).__name__}" + (f" (layer {name})" if name else "")


class _Tracer:
    """Collects a layer for each operation on `_Numbers`."""

    def __init__(self, like: Tensor) -> None:
        self.like = like
        self.layers: list[Layer] = []
        self.clip: tuple[Tensor, Tensor] | None = None
        self.ending: str | None = None
        # The latest layer's values are numbered from `first`, and each sample has `size` of them.
        self.first = 1
        self.size = 0

    def fresh(self, shape: tuple[int, ...]) -> Tensor:
        """New numbers for the outputs of a layer."""
        self.first = self.first + ROWS * self.size
        self.size = math.prod(shape)
        numbers = torch.arange(self.first, self.first + ROWS * self.size, dtype=torch.float64)
        return self._wrap(numbers.view(ROWS, *shape))

    def _wrap(self, numbers: Tensor) -> Tensor:
        wrapped = numbers.as_subclass(_Numbers)
        wrapped.tracer = self
        return wrapped

    def call(self, func: Any, traced: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Stands in for one torch function. `traced` are those of its arguments that we follow."""
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        in_place = kwargs.pop("inplace", False) or name in ("relu_", "add_", "mul_", "sub_", "div_")
        name = name.strip("_")
        if name in QUESTIONS:
            return func(*args, **kwargs)
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise NoBoundError("autocast to half precision")
        if name in SHUFFLES:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            filled = name == "pad" and (kwargs.get("value") or any(args[3:]))
            if filled or len(tensors) > len(traced) or (name == "getitem" and len(traced) > 1):
                raise NoBoundError(f"{name} with other values")
            return tree_map_only(Tensor, self._wrap, func(*args, **kwargs))
        if name in ("to", "float", "double"):
            if func(torch.zeros(1), *args[1:], **kwargs).dtype in (torch.float32, torch.float64):
                return self._wrap(args[0].clone())
            raise NoBoundError("a cast to less than float32")
        if "dropout" in name and not kwargs.get("training", True):
            return args[0]
        if len(traced) > 1:
            raise NoBoundError(f"{name} of two branches")
        if self.ending or not args or args[0] is not traced[0]:
            raise NoBoundError(self.ending or name)
        self.select(args[0])
        shape = self._add(name, func, tuple(args[0].shape[1:]), args=args[1:], kwargs=kwargs)
        result = self.fresh(shape)
        return args[0].copy_(result) if in_place else result

    def select(self, numbers: Tensor) -> None:
        """Add the shuffle that leads from the latest layer's outputs to these values."""
        if numbers.dim() == 0 or len(numbers) != ROWS:
            raise NoBoundError("an operation across samples")
        rows = numbers.reshape(ROWS, -1).long()
        places = rows - self.first - self.size * torch.arange(ROWS).unsqueeze(1)
        if ((rows > 0) & (rows < self.first)).any():
            raise NoBoundError("a second branch")
        places = places.masked_fill(rows == 0, self.size)
        if (places != places[0]).any() or places.min() < 0 or places.max() > self.size:
            raise NoBoundError("an operation across samples")
        if not torch.equal(places[0], torch.arange(self.size)):
            chosen = places[0].to(self.like.device)
            self._map(
                lambda values, _: functional.pad(values, (0, 1))[:, chosen], (self.size,), terms=0
            )

    def _add(
        self, name: str, func: Any, shape: tuple[int, ...], args: Any, kwargs: dict[str, Any]
    ) -> tuple[int, ...]:
        """Add the layer for one operation, and return the shape of its output."""
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(self.like), (args, kwargs))

        def run(values: Tensor) -> Tensor:
            return func(values, *args, **kwargs)

        if name in ("linear", "conv1d", "conv2d", "conv3d"):
            return self._weighted(func, shape, *args, **kwargs)
        if name in ("avg_pool1d", "avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d"):
            return self._map(lambda values, _: run(values), shape, terms=math.prod(shape[1:]))
        if name in ("max_pool1d", "max_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d"):
            return self._max_pool(run, shape)
        if name == "relu":
            self.layers.append(Relu(math.prod(shape)))
        elif name == "batch_norm":
            self._batch_norm(shape, *args, **kwargs)
        elif name in ("add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg"):
            self._arithmetic(name, run, shape, kwargs)
        elif name == "clamp" and not self.layers and self.clip is None:
            endless = self.like.new_full((1, *shape), math.inf)
            self.clip = run(-endless).flatten(), run(endless).flatten()
        elif name in ENDINGS and len(shape) <= 1 and kwargs.get("dim", (*args, 1)[0]) in (1, -1):
            self.ending = name
        elif name != "nan_to_num":  # which leaves every value in a box as it is
            raise NoBoundError(name)
        return shape

    def _weighted(
        self,
        func: Any,
        shape: tuple[int, ...],
        weight: Tensor,
        bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, ...]:
        if weight.dim() == 2 and len(shape) == 1:
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            self.layers.append(Dense(weight, bias))
            return (len(weight),)
        constant = func(self.like.new_zeros(1, *shape), weight, bias, *args, **kwargs)

        def linear(values: Tensor, weight: Tensor) -> Tensor:
            return func(values, weight, None, *args, **kwargs)

        self.layers.append(
            LinearMap(linear, shape, weight, bias=constant.flatten(), terms=weight[0].numel())
        )
        return tuple(constant.shape[1:])

    def _map(self, function: Any, shape: tuple[int, ...], terms: int) -> tuple[int, ...]:
        """For a function with no negative weights of its own."""
        zeros = function(self.like.new_zeros(1, *shape), None)
        self.layers.append(
            LinearMap(function, shape, zeros.new_ones(()), bias=zeros.flatten(), terms=terms)
        )
        return tuple(zeros.shape[1:])

    def _max_pool(self, run: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> tuple[int, ...]:
        area = math.prod(shape[1:])
        pooled = run(torch.eye(area).view(area, 1, *shape[1:]))
        if pooled.shape[1] != 1 or len(shape) < 2:
            raise NoBoundError("a max-pool across channels")
        inside = pooled.flatten(1).T
        found = inside.topk(int(inside.sum(1).max()), dim=1)
        # A window at the edge repeats one of its places.
        windows = torch.where(found.values > 0, found.indices, found.indices[:, :1])
        windows = windows + area * torch.arange(shape[0]).view(-1, 1, 1)
        self.layers.append(MaxPool(windows.flatten(0, 1).to(self.like.device)))
        return (shape[0], *pooled.shape[2:])

    def _batch_norm(
        self,
        shape: tuple[int, ...],
        mean: Tensor | None,
        variance: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.0,
        eps: float = 1e-5,
    ) -> None:
        if training or mean is None:
            raise NoBoundError("batch norm without running statistics")
        factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
        bias = torch.zeros_like(mean) if bias is None else bias
        area = math.prod(shape[1:])
        scale = Scale(
            factor.repeat_interleave(area),
            bias=(bias - mean * factor).repeat_interleave(area),
            bias_size=(bias.abs() + (mean * factor).abs()).repeat_interleave(area),
        )
        self.layers.append(scale)

    def _arithmetic(
        self, name: str, run: Callable[[Tensor], Tensor], shape: tuple[int, ...], kwargs: Any
    ) -> None:
        at_zero = run(self.like.new_zeros(1, *shape))
        at_one = run(self.like.new_ones(1, *shape))
        if at_zero.shape != (1, *shape) or "rounding_mode" in kwargs:
            raise NoBoundError(name)
        self.layers.append(Scale((at_one - at_zero).flatten(), at_zero.flatten()))
