"""The identity of live objects, such as a model or an attack: their state, code and responses."""

import copyreg
import dis
import logging
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from vfl_repro.support.cache import digest
from vfl_repro.support.identity import (
    Unidentifiable,
    code_identity,
    content_of,
    is_ours,
    library_version,
    texts_in,
)
from vfl_repro.support.runtime import full_precision, seeded, threads, without_cudnn

PLAIN = (type(None), bool, int, float, str, bytes)
# What Python keeps on a class, and torch on a module, that has no bearing on what it computes.
CLASS_BOOKKEEPING = {
    "__annotations__",
    "__dataclass_fields__",
    "__dataclass_params__",
    "__dict__",
    "__doc__",
    "__firstlineno__",
    "__orig_bases__",
    "__parameters__",
    "__slotnames__",
    "__weakref__",
    "_abc_impl",
}
MODULE_BOOKKEEPING = vars(nn.Module()).keys() - {"_modules", "_parameters", "_buffers", "training"}
# Our own parts are made of these, and need no probe.
OUR_LIBRARIES = {"numpy", "opacus", "pandas", "pytorch_lightning", "scipy", "torch"}
# Of the noise on a probe's inputs, in their standard deviations. The large ones show a clip.
NOISE_SCALES = (0, 1, 1000)

log = logging.getLogger(__name__)
_behaviour: ContextVar[str | None] = ContextVar("behaviour", default="")


def identify(*things: object) -> str | None:
    """A hash of the things' state and code, and of the files and folders that they name.

    None if that cannot be established: the caller then computes afresh and stores nothing.
    """
    walk = _Walk()
    try:
        key = digest(walk.describe(things), code_identity(walk.modules))
    except (Unidentifiable, RecursionError) as error:
        log.info("Not cached, because %s.", error)
        return None
    behaviour = _behaviour.get() if walk.met_users_code else ""
    return None if behaviour is None else digest(key, behaviour)


@contextmanager
def behaving_as(found: str | None) -> Iterator[None]:
    """For work that has no probe of its own: meanwhile a user's code is identified with this one.

    `found` is what the caller's probe of that code found, or None if it has no probe either.
    """
    token = _behaviour.set(found)
    try:
        yield
    finally:
        _behaviour.reset(token)


def holds_users_code(*things: object) -> bool:
    walk = _Walk()
    try:
        walk.describe(things)
    except (Unidentifiable, RecursionError):
        return True
    return walk.met_users_code


@contextmanager
def probing() -> Iterator[None]:
    """Make torch repeat itself exactly, whatever a job's seed and share of the cores."""
    with seeded(0), threads(1), full_precision(), without_cudnn():
        yield


def responses(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[object]:
    """Its outputs and gradients on a batch, and on noisy copies, which it may refuse."""
    found: list[object] = []
    with probing(), torch.enable_grad():
        for scale in NOISE_SCALES:
            noisy = [_with_noise(batch, scale) for batch in inputs]
            try:
                output = function(*(batch.clone() for batch in noisy))
            except Exception as error:
                if not scale:
                    raise
                found.append(type(error).__name__)
                continue
            found.append(hashable(output))
            with suppress(RuntimeError):  # it passes back no gradient
                moving = [batch for batch in noisy if batch.requires_grad]
                weights = torch.randn(output.shape).to(output)
                found += map(hashable, torch.autograd.grad(output, moving, weights))
    return found


def _with_noise(batch: Tensor, scale: float) -> Tensor:
    if not batch.is_floating_point():
        return batch
    size = scale * (float(batch.nan_to_num().std(correction=0)) or 1)
    return (batch.detach() + size * torch.randn(batch.shape).to(batch)).requires_grad_()


def hashable(tensor: Tensor) -> list[object]:
    """A tensor of any type, as `digest` takes it."""
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    values = dense.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), tuple(tensor.shape), digest(values)]


class _Walk:
    """Describes objects as JSON-like values, and collects the modules of their code."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.met_users_code = False
        self._open: list[int] = []  # the ids of the objects that contain the present one
        # Each definition's number, and the definition itself, so that its id is not used again.
        self._code: dict[int, tuple[int, object]] = {}

    def describe(self, thing: Any) -> object:
        if type(thing) in PLAIN or isinstance(thing, np.generic) or sparse.issparse(thing):
            return thing
        if isinstance(thing, np.ndarray) and thing.dtype != object:
            return thing
        if id(thing) in self._open:
            return ["cycle", self._open.index(id(thing))]
        self._open.append(id(thing))
        try:
            return [type(thing).__name__, self._content(thing)]
        finally:
            self._open.pop()

    def _content(self, thing: Any) -> object:
        if isinstance(thing, Tensor):
            if thing._backward_hooks or thing._post_accumulate_grad_hooks:
                raise Unidentifiable("a tensor has hooks")
            return [hashable(thing), thing.requires_grad]
        if type(thing) in (list, tuple):
            return [self.describe(item) for item in thing]
        if type(thing) in (set, frozenset):
            return sorted(digest(self.describe(item)) for item in thing)
        if type(thing) is dict:
            return [self.describe(item) for item in thing.items()]
        if isinstance(thing, Path):
            return [str(thing), content_of(str(thing), folders=False)]
        if isinstance(thing, type | types.FunctionType | types.ModuleType):
            return self._definition(thing)
        if isinstance(thing, types.CodeType):
            steps = dis.get_instructions(thing)
            return [self.describe((step.opname, step.argval)) for step in steps]
        if isinstance(thing, staticmethod | classmethod):
            return self.describe(thing.__func__)
        if isinstance(thing, property):
            return self.describe(thing.fget)
        if isinstance(thing, types.MethodType):
            return self.describe((thing.__func__, thing.__self__))
        if isinstance(thing, types.BuiltinFunctionType):
            return [thing.__module__, thing.__qualname__, self.describe(thing.__self__)]
        if isinstance(thing, nn.Module):
            return self._module(thing)
        return self._instance(thing)

    def _module(self, module: nn.Module) -> object:
        if isinstance(module, torch.jit.ScriptModule):
            raise Unidentifiable("a TorchScript module hides its state")
        if not all(is_ours(str(getattr(hook, "__module__", ""))) for hook in _hooks_on(module)):
            raise Unidentifiable("a module has hooks")
        left_out = MODULE_BOOKKEEPING | set(getattr(module, "derived_attributes", ()))
        state = {name: value for name, value in vars(module).items() if name not in left_out}
        return [self.describe((type(module), state)), _named_by(module, state)]

    def _instance(self, thing: Any) -> object:
        """What `copy` would need to rebuild it, which covers slots and compiled classes."""
        try:
            reduce = copyreg.dispatch_table.get(type(thing))
            recipe = reduce(thing) if reduce else thing.__reduce_ex__(4)
        except Exception as error:
            raise Unidentifiable(f"a {type(thing).__name__} hides its state") from error
        if isinstance(recipe, str):  # a named object, such as a ufunc or a memoised function
            return [recipe, self.describe(getattr(thing, "__wrapped__", None))]
        items = [list(iterator or ()) for iterator in recipe[3:5]]
        return [self.describe((type(thing), *recipe[:3], *items)), _named_by(thing, recipe[1:3])]

    def _definition(self, thing: Any) -> object:
        """A class, function or module. The user's are described as they now are in memory."""
        if id(thing) in self._code:
            return self._code[id(thing)][0]
        self._code[id(thing)] = (len(self._code), thing)
        is_module = isinstance(thing, types.ModuleType)
        home = thing.__name__ if is_module else thing.__module__ or "builtins"
        name = [home, getattr(thing, "__qualname__", None)]
        package = home.partition(".")[0]
        self.met_users_code |= _is_users(home)
        if is_ours(home):
            if not is_module:  # `import vfl_repro` would stand for all our code
                self.modules.add(home)
        elif version := library_version(package):
            # The record names torch's version, and weights must be able to move between machines.
            name.append(None if package in ("torch", "numpy") else version)
        else:
            self.modules.add(home)
            return [name, self.describe(_members(thing))]
        cells = getattr(thing, "__closure__", None) if "<locals>" in str(name[1]) else None
        return [name, self.describe([cell.cell_contents for cell in cells or ()])]


def _is_users(module: str) -> bool:
    """An installed plug-in is a user's code too."""
    package = module.partition(".")[0]
    return not (is_ours(package) or package in OUR_LIBRARIES or package in sys.stdlib_module_names)


def _named_by(owner: object, settings: object) -> list[str | None]:
    """The files and folders that an object's settings name. Our own objects hold them loaded."""
    home = type(owner).__module__
    if is_ours(home) or home.partition(".")[0] in OUR_LIBRARIES or isinstance(owner, re.Pattern):
        return []
    return [content_of(text) for text in dict.fromkeys(text for _, text in texts_in(settings))]


def _hooks_on(module: nn.Module) -> list[object]:
    """Of every kind, with those that torch applies to all modules."""
    tables = {name: vars(module).get(name) for name in MODULE_BOOKKEEPING}
    tables |= vars(nn.modules.module)
    hooked = [table for name, table in tables.items() if name.endswith("_hooks") and table]
    return [hook for table in hooked if isinstance(table, dict) for hook in table.values()]


def _members(thing: Any) -> object:
    """What one of the user's classes, functions or modules is made of."""
    if isinstance(thing, types.FunctionType):
        names = sorted(_names(thing.__code__) & thing.__globals__.keys())
        used = {name: thing.__globals__[name] for name in names}
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        return thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, used
    if isinstance(thing, type):
        members = vars(thing).items()
        own = {name: member for name, member in members if name not in CLASS_BOOKKEEPING}
        return thing.__bases__, own
    if sys.modules.get(thing.__name__) is not thing:
        raise Unidentifiable(f"the module {thing.__name__} was not imported by name")
    return {name: value for name, value in vars(thing).items() if not name.startswith("__")}


def _names(code: types.CodeType) -> set[str]:
    """The global names that code uses, also in the functions that it defines."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*map(_names, inner))
