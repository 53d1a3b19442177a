"""A pretend CUDA card. Tensors stay on the CPU, and a mark on their storage puts them on the card.

    with PretendCuda() as card:
        ...  # device="cuda" and "auto" now take it
    assert not card.faults

It finds what CUDA would refuse. It cannot show a real card's rounding, speed or limits of memory.
"""

import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from traceback import extract_stack
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda:0")
CPU = torch.device("cpu")
PACKAGE = "/vfl_repro/"

# Functions that compute nothing.
PASS = {"device", "_parse_to", "_has_compatible_shallow_copy_type", "is_same_size", "result_type"}
# Functions whose result is where their first argument is, wherever the others are.
FIRST_ONLY = {"copy_", "expand_as", "view_as", "reshape_as", "__deepcopy__", "sum_to_size"}
FIRST_ONLY |= {"tensor_split", "new_full", "new_zeros", "new_ones", "new_empty", "full_like"}
# Most functions take a CPU scalar beside tensors on the card. These do not.
NO_SCALARS = {"cat", "stack", "concat", "equal", "isin", "index_select", "gather", "searchsorted"}
# CUDA has none of these for integers.
PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot", "addmm", "linear"}
RNNS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def on_card(tensor):
    return getattr(_storage(tensor), "on_card", False)


def tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [
            found for part in value if not isinstance(part, int | float) for found in tensors(part)
        ]
    return []


def mark(value):
    with torch._C.DisableTorchFunction():
        for tensor in tensors(value):
            _storage(tensor).on_card = True
    return value


def is_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


class _Generator(
    torch._C.Generator, metaclass=type("_", (_AnyGenerator, type(torch._C.Generator)), {})
):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.on_card = is_cuda(device)
        return made

    def __init__(self, device="cpu"):
        pass

    device = property(lambda self: CUDA if self.on_card else CPU)


def _available():
    """True for the product alone, since Lightning and torch would go on to touch the driver."""
    return PACKAGE in sys._getframe(1).f_code.co_filename.replace("\\", "/")


def _callers():
    """The product's three innermost lines on the stack."""
    frames = [frame for frame in extract_stack() if PACKAGE in frame.filename]
    lines = [f"{frame.filename.split(PACKAGE)[-1]}:{frame.lineno}" for frame in frames[-3:]]
    return " < ".join(reversed(lines))


class PretendCuda(TorchFunctionMode):
    """Counts what CUDA would refuse in `faults`, and goes on. With `raises` it raises instead."""

    def __init__(self, raises=False):
        super().__init__()
        self.raises = raises
        self.faults = Counter()
        self.kernels = 0
        self._patches = []

    def __enter__(self):
        undo = ExitStack()
        if not self._patches:
            memory = SimpleNamespace(total_memory=2**34)
            undo.enter_context(mock.patch("torch.cuda.is_available", _available))
            undo.enter_context(mock.patch("torch.cuda.get_device_properties", return_value=memory))
            undo.enter_context(mock.patch("torch.Generator", _Generator))
            undo.enter_context(mock.patch("torch.cuda.current_device", return_value=0))
        self._patches.append(undo)
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.pop().close()
        return super().__exit__(*error)

    def fault(self, text, kind=RuntimeError):
        self.faults[f"{text} at {_callers()}"] += 1
        if self.raises:
            raise kind(f"CUDA would refuse {text}")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            name = func.__name__
            given = tensors((args, kwargs))
            places = [on_card(tensor) for tensor in given]
        kwargs = dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args, places[0])
        if name == "__set__" and func.__self__.__name__ == "grad" and len(set(places)) > 1:
            self.fault("a gradient on another device")
        if name in PASS or name == "__set__":
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args, kwargs)

        wanted = kwargs.get("device")
        if wanted is not None and is_cuda(wanted):
            kwargs["device"] = "cpu"
        elif not any(places):
            if getattr(kwargs.get("generator"), "on_card", False):
                self.fault(f"{name} on the CPU with the card's generator")
            return func(*args, **kwargs)
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            return self._construct(func, args, kwargs, wanted)
        if name == "register_hook":
            return func(args[0], partial(self._run_hook, args[1]))
        if name == "grad":
            gradients = func(*args, **kwargs)
            pairs = zip(gradients, tensors(args[1]), strict=False)
            mark([gradient for gradient, owner in pairs if on_card(owner)])
            return gradients

        strays = [tensor for tensor, place in zip(given, places, strict=True) if not place]
        there = any(places) if wanted is None else is_cuda(wanted)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            self.fault("NumPy of a tensor on the card", TypeError)
        elif name in ("__getitem__", "__setitem__"):
            there = places[0]
            self._check_indexing(*args)
        elif name in FIRST_ONLY:
            there = places[0] if wanted is None else there
        elif strays and name != "backward":
            written = name.endswith("_") and not name.endswith("__") and not places[0]
            if any(stray.dim() for stray in strays) or name in NO_SCALARS or written:
                self.fault(f"{name} of tensors on two devices")
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "on_card", False) != there:
            self.fault(f"{name} with a generator of another device")
        if name in PRODUCTS and not given[0].is_floating_point() and not given[0].is_complex():
            self.fault(f"{name} of integers")

        self.kernels += 1
        found = func(*args, **kwargs)
        if name in RNNS and there and torch.backends.cudnn.enabled and found[0].requires_grad:
            flags = [argument for argument in args if isinstance(argument, bool)]
            self._watch_recurrence(found, training=flags[1])
        if there:
            left_behind = [_storage(stray) for stray in strays]
            for output in tensors(found):
                if not any(_storage(output) is storage for storage in left_behind):
                    mark(output)
        return found

    def _attribute(self, getter, args, there):
        field = getattr(getter.__self__, "__name__", "")
        if there and field in ("device", "is_cuda", "is_cpu"):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[field]
        found = getter(*args)
        return mark(found) if there else found

    def _construct(self, func, args, kwargs, wanted):
        is_method = func.__name__ == "new_tensor"
        data = args[1] if is_method else args[0]
        inherited = isinstance(args[0], Tensor) and on_card(args[0])
        there = inherited if wanted is None else is_cuda(wanted)
        found = func(*args, **kwargs)
        if not isinstance(data, Tensor) or on_card(data) != there:
            found = found.clone()
        return mark(found) if there else found

    def _run_hook(self, hook, gradient):
        with self:
            return hook(mark(gradient))

    def _check_indexing(self, tensor, key, value=None):
        there = on_card(tensor)
        for index in tensors(key):
            if not there and on_card(index) and (index.dim() or index.dtype == torch.bool):
                self.fault("an index on the card into a CPU tensor")
        parts = key if isinstance(key, tuple) else (key,)
        fancy = any(getattr(part, "ndim", 0) or isinstance(part, list) for part in parts)
        if fancy and isinstance(value, Tensor) and value.dim() and on_card(value) != there:
            self.fault("an indexed assignment from another device")

    def _watch_recurrence(self, outputs, training):
        def backward(_):
            if not training:
                self.fault("cuDNN's RNN backward in evaluation mode")
            elif torch.is_grad_enabled():
                self.fault("a second derivative of cuDNN's RNN")

        for output in tensors(outputs):
            output.register_hook(backward)

    def _move(self, name, args, kwargs):
        tensor, *rest = args
        there = on_card(tensor)
        wanted = {"cpu": False, "cuda": True}.get(name, there)
        for place, argument in enumerate(rest):
            if isinstance(argument, Tensor):
                wanted = on_card(argument)
            elif isinstance(argument, str | torch.device) and str(argument) != "meta":
                wanted = is_cuda(argument)
                rest[place] = "cpu"
        if kwargs.get("device") is not None:
            wanted = is_cuda(kwargs["device"])
            kwargs["device"] = "cpu"
        found = tensor if name in ("cpu", "cuda") else tensor.to(*rest, **kwargs)
        if wanted != there:
            found = found.clone()
        return mark(found) if wanted else found
