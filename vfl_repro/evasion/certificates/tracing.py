"""Reads a model as a graph of layers, by watching the core operations that torch runs for it.

Every operation on a tensor that depends on the inputs is either understood or refused, however the
model's code spells it. The numbers of such a tensor's values lie in a shadow of its memory, so
views and changes in place need no rules of their own.
"""

import copy
import math
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vfl_repro.evasion.certificates.curves import Smooth, Softmax
from vfl_repro.evasion.certificates.graph import Graph
from vfl_repro.evasion.certificates.graph import NoBoundError as NoBoundError
from vfl_repro.evasion.certificates.numbering import ROWS, Numbering, Traced
from vfl_repro.evasion.certificates.operations import FLOATS, OPERATIONS, cast
from vfl_repro.federation.own.bottoms import OwnBottom
from vfl_repro.models.winograd import SmallMapConv

# These copy values of their first argument about.
COPIES = {"clone", "cat", "stack", "repeat", "flip", "roll", "index", "index_select", "gather"}
COPIES |= {"unsafe_view", "constant_pad_nd", "reflection_pad1d", "reflection_pad2d"}
COPIES |= {"replication_pad1d", "replication_pad2d"}
# These ask only for a tensor's shape and type, or change only its shape.
SHAPES = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full"}
SHAPES |= {"new_empty", "assert_tensor_metadata", "squeeze", "unsqueeze", "t", "transpose"}
# These hand a tensor's values to code that we cannot watch.
ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr"}


def trace(
    model: nn.Module, inputs: Sequence[Tensor], dtype: torch.dtype, outputs: str | None = None
) -> Graph:
    """The model's layers. Raises `NoBoundError` if its output rests on one that has no bound.

    Args:
        model: Takes the inputs, and returns one tensor.
        inputs: At least one sample of each.
        dtype: What the layers compute in. They are on the device of the inputs.
        outputs: For a top, "logits" or "probabilities". It may then end in a softmax, and the
            graph is that of the scores that decide: one for each class, or one lead over 0.
    """
    graph = _trace(model, inputs, dtype)
    return _bounded(graph if outputs is None else _deciding(graph, outputs))


def checked_graph(
    model: nn.Module, *inputs: Tensor, outputs: str | None = None, as_logits: bool = False
) -> Graph:
    """As `trace` in float64, once the layers are seen to give the model's outputs for `inputs`.

    With `as_logits` the scores must be the logits, and not just in their order.
    """
    graph = _trace(model, inputs, torch.float64)
    real = model(*(given.clone() for given in inputs)).reshape(len(inputs[0]), -1).double()
    ours = graph.run(flat(inputs))
    close = torch.allclose(ours, real, rtol=1e-3, atol=1e-3 * float(real.abs().max()))
    if ours.shape != real.shape or not close:
        raise NoBoundError("code that computes something other than its layers")
    if as_logits and outputs is not None:
        _require_logits(graph, outputs)
    return _bounded(graph if outputs is None else _deciding(graph, outputs))


def flat(inputs: Sequence[Tensor]) -> Tensor:
    """A model's inputs as its graph takes them, in float64."""
    return torch.cat([given.reshape(len(given), -1).double() for given in inputs], dim=1)


def _require_logits(graph: Graph, outputs: str) -> None:
    """For a threshold: what is left without the last softmax must be the top's logits."""
    layer = graph.nodes[-1].layer
    squashes = isinstance(layer, Softmax) and layer.name == "softmax"
    if layer.size > 1 and squashes != (outputs == "probabilities"):
        raise NoBoundError("a threshold on probabilities that do not come from one last softmax")


def _deciding(graph: Graph, outputs: str) -> Graph:
    """Without a last layer that keeps the order of the classes."""
    layer, inputs = graph.nodes[-1]
    if layer.size > 1:  # sigmoids stay, since those of several logits can all round to 1
        return Graph(graph.nodes, inputs[0]) if isinstance(layer, Softmax) else graph
    if outputs == "logits":
        return graph
    if isinstance(layer, Smooth) and layer.function is torch.sigmoid:
        return Graph(graph.nodes, inputs[0])
    raise NoBoundError("a single probability that does not come from a last sigmoid")


def _bounded(graph: Graph) -> Graph:
    for layer, _ in graph.nodes:
        if isinstance(layer, Softmax):
            raise NoBoundError(f"{layer.name} anywhere but at the end of the top")
    return graph


def _trace(model: nn.Module, inputs: Sequence[Tensor], dtype: torch.dtype) -> Graph:
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        raise NoBoundError("a TorchScript module")
    with_gradients = torch.is_grad_enabled()
    # In inference mode torch would not break its operations down into the core ones.
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        examples = [given.detach()[torch.arange(ROWS) % len(given)] for given in inputs]
        tracer = _Tracer(model, examples, dtype)
        graph = tracer.graph()
    device = inputs[0].device
    for layer, _ in graph.nodes:
        vars(layer).update(tree_map_only(Tensor, lambda tensor: tensor.to(device), vars(layer)))
    return graph


def _plain(model: nn.Module) -> nn.Module:
    """Without our fast convolutions and our check of a table's codes. It shares the weights."""
    ours = (SmallMapConv, nn.Embedding, nn.EmbeddingBag)
    if not any(type(layer) in ours for layer in model.modules()):
        return model
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    model = copy.deepcopy(model, shared)
    for layer in model.modules():
        if type(layer) is SmallMapConv:
            layer.__class__ = nn.Conv2d  # type: ignore[assignment]
        for key, hook in list(layer._forward_pre_hooks.items()):
            if getattr(hook, "__module__", None) == OwnBottom.__module__:
                del layer._forward_pre_hooks[key]
    return model


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Inside the tracer, lets gradients reach the weights, which certified training needs."""
    with enable_reentrant_dispatch(), no_dispatch():
        yield


class _Shadow(NamedTuple):
    """For each value in a tensor's memory, its number. Or why the values have no bound."""

    numbers: Tensor
    dtype: torch.dtype
    refusal: str | None = None


class _Tracer(TorchDispatchMode):
    """Runs a model on `ROWS` samples, and adds layers for each operation on a traced tensor."""

    def __init__(self, model: nn.Module, examples: Sequence[Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        small_maps = [layer for layer in model.modules() if type(layer) is SmallMapConv]
        self.small_maps = {layer.weight.untyped_storage() for layer in small_maps}
        self.model = _plain(model)
        self.examples = examples
        self.shadows: dict[torch.UntypedStorage, _Shadow] = {}
        self.refusal: str | None = None  # kept here, since the model's code may catch the error
        widths = [math.prod(example.shape[1:]) for example in examples]
        self.numbering = Numbering(sum(widths), dtype)
        for example, numbers in zip(examples, self.numbering.inputs.split(widths, 1), strict=True):
            self._write(example, numbers.view(example.shape))

    def graph(self) -> Graph:
        try:
            with _Guard(self), self:
                output = self.model(*self.examples)
        except Exception as error:
            raise NoBoundError(self.refusal or f"code that fails ({error})") from error
        if self.refusal:
            raise NoBoundError(self.refusal)
        if not isinstance(output, Tensor) or not self.follows(output):
            raise NoBoundError("an output that is not one tensor made from the inputs")
        if refusal := self.shadows[output.untyped_storage()].refusal:
            raise NoBoundError(refusal)
        place = self.numbering.node(self._read(output).numbers)
        return Graph(self.numbering.nodes, place)

    def follows(self, value: object) -> bool:
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided
        return is_dense and value.untyped_storage() in self.shadows  # type: ignore[attr-defined]

    def refuse(self, what: str) -> NoReturn:
        self.refusal = self.refusal or what + self._place()
        raise NoBoundError(self.refusal)

    def _place(self) -> str:
        """Words that name the innermost layer that is running."""
        names = {id(layer): name for name, layer in self.model.named_modules()}
        for frame, _ in traceback.walk_stack(None):
            if isinstance(layer := frame.f_locals.get("self"), nn.Module):
                name = names.get(id(layer))
                return f" in {type(layer).__name__}" + (f" (layer {name})" if name else "")
        return ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.strip("_")
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.refuse(f"dropout or other randomness ({name})")
        traced = [leaf for leaf in tree_leaves((args, kwargs)) if self.follows(leaf)]
        if not traced or (func.namespace == "aten" and (func.is_view or name in SHAPES)):
            return func(*args, **kwargs)
        changes = func._schema.is_mutable
        if func.namespace != "aten" or "out" in kwargs:
            self.refuse(name)
        if torch.Tag.data_dependent_output in func.tags:
            self.refuse("code that depends on a tensor's values, as `if` or `item` does")

        with _with_autograd():
            given = tree_map_only(Tensor, self._operand, (args, kwargs))
        if name == "convolution" and args[1].untyped_storage() in self.small_maps:
            name = "small_map_convolution"
        result = func(*args, **kwargs)
        first, *others = tree_leaves(result)
        refusals = [self.shadows[tensor.untyped_storage()].refusal for tensor in traced]
        refusal = next(filter(None, refusals), None)
        if refusal is None:
            try:
                with _with_autograd():
                    self._write(first, self._numbers(name, func, first.dtype, *given))
            except Exception as error:
                refusal = (str(error) if isinstance(error, NoBoundError) else name) + self._place()
        # An unknown operation does no harm if the output does not rest on it.
        if refusal:
            sized_by_values = torch.Tag.dynamic_output_shape in func.tags
            if changes or sized_by_values or not isinstance(first, Tensor):
                self.refusal = self.refusal or refusal
                raise NoBoundError(refusal)
            others.append(first)
        for other in others:
            self.shadows[other.untyped_storage()] = _Shadow(
                torch.zeros(0), other.dtype, refusal or f"a further output of {name}"
            )
        return result

    def _operand(self, tensor: Tensor) -> Traced | Tensor:
        if self.follows(tensor):
            return self._read(tensor)
        # A copy, since the model may go on to change it.
        dtype = self.numbering.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype, copy=True)

    def _numbers(self, name: str, func: Any, dtype: torch.dtype, args: Any, kwargs: Any) -> Tensor:
        """Of an operation's first result, which has this `dtype`."""

        def copied(source: Traced | Tensor) -> Tensor:
            if isinstance(source, Traced):
                return cast(self.numbering, source, dtype).numbers
            return self.numbering.numbered(source.to(dtype))

        if name in ("to_copy", "copy"):
            return copied(args[1] if name == "copy" else args[0])
        places = (0,) if name in COPIES else OPERATIONS[name].traced
        fixed = [argument for place, argument in enumerate(args) if place not in places]
        if any(isinstance(leaf, Traced) for leaf in tree_leaves((fixed, kwargs))):
            raise NoBoundError(f"{name} by values that depend on the input")
        if name in COPIES:
            if name == "constant_pad_nd" and any(args[2:]):
                raise NoBoundError("padding with other values than 0")
            sources = tree_map_only((Traced, Tensor), copied, args[0])
            return func(sources, *tree_map_only(Tensor, Tensor.cpu, args[1:]), **kwargs)
        if dtype not in FLOATS and (dtype != torch.int64 or name not in ("add", "sub", "clamp")):
            raise NoBoundError(f"{name} in {str(dtype).removeprefix('torch.')}")
        return OPERATIONS[name].add(self.numbering, *args, **kwargs).numbers

    def _read(self, tensor: Tensor) -> Traced:
        shadow = self.shadows[tensor.untyped_storage()]
        if shadow.refusal:
            return Traced(shadow.numbers)
        return Traced(self._view(tensor).clone(), tensor.dtype)

    def _write(self, tensor: Tensor, numbers: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self.shadows:
            size = storage.nbytes() // tensor.element_size()
            rest = torch.zeros(size, dtype=torch.int64)
            if size != tensor.numel():  # a part of a constant is overwritten
                rest = self.numbering.numbered(tensor.as_strided([size], [1], 0))
            self.shadows[storage] = _Shadow(rest, tensor.dtype)
        self._view(tensor).copy_(numbers)

    def _view(self, tensor: Tensor) -> Tensor:
        shadow = self.shadows[tensor.untyped_storage()]
        if tensor.dtype != shadow.dtype or tensor.is_neg():
            self.refuse("memory that is read as another type")
        return shadow.numbers.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Guard(TorchFunctionMode):
    """Refuses what happens above the core operations, where the tracer cannot see it."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ESCAPES and self.tracer.follows(args[0]):
            self.tracer.refuse(name.strip("_"))
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            self.tracer.refuse("autocast to half precision")
        return func(*args, **kwargs or {})
