"""The layers for each of torch's core operations that has a bound.

Each function takes the numbering and the operation's own arguments, in which tensors that depend
on the inputs are `Traced`, and returns the traced result.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vfl_repro.evasion.certificates import curves
from vfl_repro.evasion.certificates.graph import NoBoundError
from vfl_repro.evasion.certificates.layers import (
    Dense,
    Layer,
    LinearMap,
    Scale,
    Sum,
    Variance,
    Winograd,
)
from vfl_repro.evasion.certificates.numbering import ACROSS, Numbering, Operand, Traced
from vfl_repro.models.winograd import SIDES

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float64)


# Arithmetic


def cast(graph: Numbering, given: Traced, dtype: torch.dtype) -> Traced:
    if dtype == given.dtype or (given.dtype, dtype) == FLOATS:
        return given
    if dtype in FLOATS:
        return _scaled(graph, given, 1.0, 0.0)  # for its rounding
    if dtype in (torch.int32, torch.int64):
        return graph.elementwise(curves.Truncation, given)
    raise NoBoundError("a cast to less than float32")


def _scaled(graph: Numbering, given: Traced, factor: Operand, bias: Operand) -> Traced:
    return graph.elementwise(lambda _, *constants: Scale(*constants), given, factor, bias)


def _weighted_sum(graph: Numbering, terms: Sequence[Traced], factors: Sequence[Operand]) -> Traced:
    def make(_: int, *spread: Tensor) -> Layer:
        return Sum(torch.stack([factor.cpu() for factor in spread]).unsqueeze(0))

    return graph.elementwise(make, *terms, *factors)


def _add(graph: Numbering, first: Any, second: Any, alpha: float = 1) -> Traced:
    if not isinstance(first, Traced):
        return _scaled(graph, second, alpha, first)
    if not isinstance(second, Traced):
        return _scaled(graph, first, 1.0, alpha * graph.tensor(second))
    return _weighted_sum(graph, [first, second], [1.0, alpha])


def _subtract(graph: Numbering, first: Any, second: Any, alpha: float = 1) -> Traced:
    return _add(graph, first, second, -alpha)


def _subtract_from(graph: Numbering, first: Any, second: Any, alpha: float = 1) -> Traced:
    return _add(graph, second, first, -alpha)


def _multiply(graph: Numbering, first: Any, second: Any) -> Traced:
    if not isinstance(first, Traced):
        return _scaled(graph, second, first, 0.0)
    if not isinstance(second, Traced):
        return _scaled(graph, first, second, 0.0)
    if torch.equal(first.numbers, second.numbers):
        return graph.elementwise(curves.Square, first)
    return graph.elementwise(curves.Product, first, second)


def _divide(graph: Numbering, given: Traced, by: Any, rounding_mode: str | None = None) -> Traced:
    if rounding_mode:
        raise NoBoundError("a division that rounds")
    return _scaled(graph, given, 1 / graph.tensor(by), 0.0)


def _power(graph: Numbering, given: Traced, exponent: Any) -> Traced:
    if isinstance(exponent, Tensor) or exponent != 2:
        raise NoBoundError("a power other than 2")
    return graph.elementwise(curves.Square, given)


def _reduce(
    graph: Numbering,
    given: Traced,
    dims: Sequence[int] | int | None = None,
    keepdim: bool = False,
    *,
    kind: str,
    dtype: torch.dtype | None = None,
) -> Traced:
    """`kind` is "sum", "mean" or "max"."""
    dims = [dims] if isinstance(dims, int) else dims
    if not dims:
        raise NoBoundError(ACROSS)

    def make(count: int, length: int) -> Layer:
        if kind == "max":
            return curves.MaxPool(torch.arange(count * length).view(count, length))
        return Sum(graph.tensor(1 / length if kind == "mean" else 1.0).expand(count, length, 1))

    numbers = graph.along(make, given, dims)
    return Traced(numbers if keepdim else numbers.squeeze(tuple(dims)))


# Layers with weights


def _mapped(
    graph: Numbering,
    given: Traced,
    function: Callable[[Tensor, Tensor], Tensor],
    *,
    weight: Tensor,
    bias: Tensor | None,
    terms: int,
    kind: type[LinearMap] = LinearMap,
) -> Traced:
    """A `LinearMap` on each item of a batch. `bias` has a value for each channel of the output."""
    shape = given.shape[1:]
    zeros = function(weight.new_zeros(1, *shape), weight.detach())
    biases = zeros if bias is None else zeros + bias.view(-1, *[1] * (zeros.dim() - 2))

    def make(count: int) -> Layer:
        repeated = biases.flatten().repeat(count)
        return kind(function, (count, *shape), weight, bias=repeated, terms=terms)

    numbers = graph.grouped(make, given.numbers.flatten(1))
    return Traced(numbers.view(-1, *zeros.shape[1:]))


def _linear(graph: Numbering, given: Traced, weight: Tensor, bias: Tensor | None = None) -> Traced:
    def make(count: int) -> Layer:
        biases = weight.new_zeros(len(weight)) if bias is None else bias.expand(len(weight))
        if count == 1:
            return Dense(weight, biases)
        shape = (count, weight.shape[1])
        return LinearMap(functional.linear, shape, weight, biases.repeat(count), terms=shape[1])

    numbers = graph.grouped(make, given.numbers.reshape(-1, weight.shape[1]))
    return Traced(numbers.view(*given.shape[:-1], -1))


def _matrix_product(graph: Numbering, first: Any, second: Any) -> Traced:
    """Also of batches of matrices, if the constant ones are all the same."""
    if isinstance(first, Traced) and isinstance(second, Traced):
        raise NoBoundError("a matrix product of two branches")
    if isinstance(second, Traced):
        return Traced(_matrix_product(graph, Traced(second.numbers.mT), first.mT).numbers.mT)
    if second.dim() == 3 and (second != second[0]).any():
        raise NoBoundError("a product with a batch of different matrices")
    return _linear(graph, first, (second[0] if second.dim() == 3 else second).T)


def _vector_product(graph: Numbering, given: Traced, vector: Tensor) -> Traced:
    return Traced(_linear(graph, given, vector.unsqueeze(0)).numbers.squeeze(1))


def _add_product(
    graph: Numbering, bias: Tensor, given: Traced, matrix: Tensor, beta: float = 1, alpha: float = 1
) -> Traced:
    if bias.dim() > 1 or beta != 1 or alpha != 1:
        raise NoBoundError("addmm other than a linear layer's")
    return _linear(graph, given, matrix.T, bias)


def _convolution(
    graph: Numbering, given: Traced, weight: Tensor, bias: Tensor | None, *settings: Any
) -> Traced:
    def function(values: Tensor, weight: Tensor) -> Tensor:
        return torch.convolution(values, weight, None, *settings)

    transposed = settings[3]
    terms = weight.numel() // weight.shape[1 if transposed else 0]
    return _mapped(graph, given, function, weight=weight, bias=bias, terms=terms)


def _small_map_convolution(
    graph: Numbering, given: Traced, weight: Tensor, bias: Tensor | None, *settings: Any
) -> Traced:
    height, width = given.shape[2:]
    if height != width or width not in SIDES:
        return _convolution(graph, given, weight, bias, *settings)
    function = partial(functional.conv2d, padding=1)
    terms = weight[0].numel()
    return _mapped(graph, given, function, weight=weight, bias=bias, terms=terms, kind=Winograd)


def _mean_pool(pool: Any, graph: Numbering, given: Traced, *settings: Any) -> Traced:
    maps = Traced(given.numbers.reshape(-1, 1, *given.shape[-2:]))
    pooled = _mapped(
        graph,
        maps,
        lambda values, _: pool(values, *settings),
        weight=graph.tensor(1.0),
        bias=None,
        terms=math.prod(given.shape[-2:]),
    )
    return Traced(pooled.numbers.view(*given.shape[:-2], *pooled.shape[2:]))


def _max_pool(pool: Any, graph: Numbering, given: Traced, *settings: Any) -> Traced:
    area = math.prod(given.shape[-2:])
    pooled = pool(torch.eye(area).view(area, 1, *given.shape[-2:]), *settings)[0]
    inside = pooled.flatten(1).T
    found = inside.topk(int(inside.sum(1).max()), dim=1)
    # A window at the edge repeats one of its places.
    windows = torch.where(found.values > 0, found.indices, found.indices[:, :1])

    def make(count: int) -> Layer:
        return curves.MaxPool((windows + area * torch.arange(count).view(-1, 1, 1)).flatten(0, 1))

    numbers = graph.grouped(make, given.numbers.reshape(-1, area))
    return Traced(numbers.view(*given.shape[:-2], *pooled.shape[2:]))


def _batch_norm(graph: Numbering, given: Traced, *arguments: Any) -> Traced:
    weight, bias, mean, variance, *training, _, eps = arguments
    if any(training) or mean is None:
        raise NoBoundError("batch norm without running statistics")
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    bias = torch.zeros_like(mean) if bias is None else bias
    constants = (factor, bias - mean * factor, bias.abs() + (mean * factor).abs())
    by_channel = [constant.view(-1, *[1] * (len(given.shape) - 2)) for constant in constants]
    return graph.elementwise(lambda _, *spread: Scale(*spread), given, *by_channel)


def _layer_norm(
    graph: Numbering,
    given: Traced,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Traced:
    length = math.prod(shape)
    values = Traced(given.numbers.reshape(-1, length))
    deviations = _subtract(graph, values, _reduce(graph, values, 1, keepdim=True, kind="mean"))
    squares = graph.elementwise(curves.Square, deviations)
    variance = graph.grouped(
        lambda count: Variance(graph.tensor([eps] * count), length), squares.numbers, values.numbers
    )
    factor = graph.elementwise(partial(curves.InverseRoot, floor=0.999 * eps), Traced(variance))
    normal = Traced(_multiply(graph, deviations, factor).numbers.view(given.shape))
    return _scaled(graph, normal, 1.0 if weight is None else weight, 0.0 if bias is None else bias)


def _embedding(graph: Numbering, table: Tensor, codes: Traced, *_: Any) -> Traced:
    numbers = graph.grouped(partial(curves.Lookup, table), codes.numbers.reshape(-1, 1))
    return Traced(numbers.view(*codes.shape, -1))


def _embedding_bag(
    graph: Numbering,
    table: Tensor,
    codes: Traced,
    offsets: Tensor,
    scales_gradients: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> Traced:
    length = codes.shape[0] // len(offsets)
    regular = offsets.tolist() == list(range(0, codes.shape[0], length))
    if not regular or weights is not None or has_last_offset or padding >= 0:
        raise NoBoundError("an embedding bag with weights, padding or bags of different sizes")
    rows = _embedding(graph, table, Traced(codes.numbers.view(-1, length)))
    return _reduce(graph, rows, 1, kind=("sum", "mean", "max")[mode])


# Activations


def _relu(graph: Numbering, given: Traced) -> Traced:
    return graph.elementwise(curves.Relu, given)


def _leaky_relu(graph: Numbering, given: Traced, leak: Any = 0.01) -> Traced:
    """As a mix of x and its ReLU, on which branching works."""
    return _weighted_sum(graph, [given, _relu(graph, given)], [leak, 1 - leak])


def _clamp(graph: Numbering, given: Traced, floor: Any = None, ceiling: Any = None) -> Traced:
    def rounded(end: Any, default: float) -> Tensor:
        if isinstance(end, Tensor) and end.dim():
            return end
        dtype = given.dtype if given.dtype in FLOATS else torch.float64
        return torch.as_tensor(default if end is None else end, dtype=dtype)

    ends = rounded(floor, -math.inf), rounded(ceiling, math.inf)
    return graph.elementwise(lambda _, *spread: curves.Clamp(*spread), given, *ends)


def _hardtanh(graph: Numbering, given: Traced, floor: float = -1, ceiling: float = 1) -> Traced:
    return _clamp(graph, given, floor, ceiling)


def _maximum(graph: Numbering, first: Traced, second: Any) -> Traced:
    if not isinstance(second, Traced):
        return _clamp(graph, first, second)
    pairs = torch.stack(torch.broadcast_tensors(first.numbers, second.numbers), dim=-1)
    return _reduce(graph, Traced(pairs), -1, kind="max")


def _without_nan(graph: Numbering, given: Traced, nan: Any = None, *infinities: Any) -> Traced:
    """No value in a box is NaN. Scaling by 1 lets one that may be infinite become anything."""
    replaces = any(value is not None for value in infinities)
    return _scaled(graph, given, 1.0, 0.0) if replaces else given


def _smooth(function: Any, graph: Numbering, given: Traced, **settings: Any) -> Traced:
    return graph.elementwise(lambda size: curves.Smooth(size, function, **settings), given)


def _elu(
    graph: Numbering, given: Traced, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> Traced:
    if input_scale != 1 or alpha <= 0:
        raise NoBoundError("elu with such settings")
    found = _smooth(functional.elu, graph, given, height=max(1, alpha), alpha=alpha)
    return found if scale == 1 else _scaled(graph, found, scale, 0.0)


def _softmax(name: str, graph: Numbering, given: Traced, dim: int, *_: Any) -> Traced:
    def make(count: int) -> Layer:
        if count > 1:
            raise NoBoundError(f"{name} of a part of a sample's values")
        return curves.Softmax(given.shape[dim], name)

    moved = given.numbers.movedim(dim, -1)
    numbers = graph.grouped(make, moved.reshape(-1, given.shape[dim]))
    return Traced(numbers.view(moved.shape).movedim(-1, dim))


class Operation(NamedTuple):
    """`traced` has the positions of the arguments that may depend on the inputs."""

    add: Callable[..., Traced]
    traced: tuple[int, ...] = (0,)


OPERATIONS = {
    "add": Operation(_add, (0, 1)),
    "sub": Operation(_subtract, (0, 1)),
    "rsub": Operation(_subtract_from, (0, 1)),
    "mul": Operation(_multiply, (0, 1)),
    "div": Operation(_divide),
    "neg": Operation(partial(_multiply, second=-1.0)),
    "pow": Operation(_power),
    "rsqrt": Operation(lambda graph, given: graph.elementwise(curves.InverseRoot, given)),
    "sum": Operation(partial(_reduce, kind="sum")),
    "mean": Operation(partial(_reduce, kind="mean")),
    "amax": Operation(partial(_reduce, kind="max")),
    "max": Operation(partial(_reduce, kind="max")),
    "maximum": Operation(_maximum, (0, 1)),
    "mm": Operation(_matrix_product, (0, 1)),
    "bmm": Operation(_matrix_product, (0, 1)),
    "mv": Operation(_vector_product),
    "addmm": Operation(_add_product, (1,)),
    "convolution": Operation(_convolution),
    "small_map_convolution": Operation(_small_map_convolution),
    "avg_pool2d": Operation(partial(_mean_pool, aten.avg_pool2d)),
    "adaptive_avg_pool2d": Operation(partial(_mean_pool, functional.adaptive_avg_pool2d)),
    "max_pool2d_with_indices": Operation(partial(_max_pool, aten.max_pool2d_with_indices)),
    "adaptive_max_pool2d": Operation(partial(_max_pool, aten.adaptive_max_pool2d)),
    "native_batch_norm": Operation(_batch_norm),
    "native_batch_norm_legit_no_training": Operation(_batch_norm),
    "cudnn_batch_norm": Operation(_batch_norm),
    "native_layer_norm": Operation(_layer_norm),
    "embedding": Operation(_embedding, (1,)),
    "embedding_bag": Operation(_embedding_bag, (1,)),
    "embedding_bag_forward_only": Operation(_embedding_bag, (1,)),
    "relu": Operation(_relu),
    "leaky_relu": Operation(_leaky_relu),
    "prelu_kernel": Operation(_leaky_relu),
    "clamp": Operation(_clamp),
    "clamp_min": Operation(_clamp),
    "clamp_max": Operation(lambda graph, given, ceiling: _clamp(graph, given, None, ceiling)),
    "minimum": Operation(lambda graph, given, ceiling: _clamp(graph, given, None, ceiling)),
    "hardtanh": Operation(_hardtanh),
    "nan_to_num": Operation(_without_nan),
    "tanh": Operation(partial(_smooth, torch.tanh, bounded=True)),
    "sigmoid": Operation(partial(_smooth, torch.sigmoid, bounded=True)),
    "silu": Operation(partial(_smooth, functional.silu)),
    "gelu": Operation(partial(_smooth, functional.gelu)),
    "elu": Operation(_elu),
    "softmax": Operation(partial(_softmax, "softmax")),
    "log_softmax": Operation(partial(_softmax, "log_softmax")),
}
