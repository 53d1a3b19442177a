"""The identity of live objects, such as a model or an attack: their state and their code."""

import copyreg
import dis
import logging
import sys
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import nn

from vfl_repro.support.cache import digest
from vfl_repro.support.identity import Unidentifiable, code_identity, is_ours, library_version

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

log = logging.getLogger(__name__)


def identify(*things: object) -> str | None:
    """A hash that changes whenever one of the things could behave differently.

    None if that cannot be established: the caller then computes afresh and stores nothing.
    """
    walk = _Walk()
    try:
        return digest(walk.describe(things), code_identity(walk.modules))
    except (Unidentifiable, RecursionError) as error:
        log.info("Not cached, because %s.", error)
        return None


class _Walk:
    """Describes objects as JSON-like values, and collects the modules of their code."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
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
        if isinstance(thing, torch.Tensor):
            dense = thing.dequantize() if thing.is_quantized else thing.to_dense()
            values = dense.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return [str(thing.dtype), tuple(thing.shape), values]
        if type(thing) in (list, tuple):
            return [self.describe(item) for item in thing]
        if type(thing) in (set, frozenset):
            return sorted(digest(self.describe(item)) for item in thing)
        if type(thing) is dict:
            return [self.describe(item) for item in thing.items()]
        if isinstance(thing, Path):
            return [str(thing), thing.read_bytes() if thing.is_file() else None]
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
        if module._forward_hooks or module._forward_pre_hooks:
            raise Unidentifiable("a module has hooks")
        left_out = MODULE_BOOKKEEPING | set(getattr(module, "derived_attributes", ()))
        state = {name: value for name, value in vars(module).items() if name not in left_out}
        return self.describe((type(module), state))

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
        return self.describe((type(thing), *recipe[:3], *items))

    def _definition(self, thing: Any) -> object:
        """A class, function or module. The user's are described as they now are in memory."""
        if id(thing) in self._code:
            return self._code[id(thing)][0]
        self._code[id(thing)] = (len(self._code), thing)
        is_module = isinstance(thing, types.ModuleType)
        home = thing.__name__ if is_module else thing.__module__ or "builtins"
        name = [home, getattr(thing, "__qualname__", None)]
        package = home.partition(".")[0]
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
