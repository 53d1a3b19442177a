"""Frozen copies of a user's modules, in the precisions worth trying."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from vfl_repro.errors import UserError
from vfl_repro.federation.modules import BottomModel, TopModel
from vfl_repro.federation.own.findings import users_code

AnyModule = TypeVar("AnyModule", bound=nn.Module)

HALVES = (torch.float16, torch.bfloat16)


class Copy(NamedTuple):
    """`dtype` is the precision that it computes in."""

    model: Any
    dtype: torch.dtype


def unwrapped(model: Any) -> Any:
    """Without the wrappers that only say where or how fast a module runs."""
    if type(model) in (BottomModel, TopModel):
        return unwrapped(model.net)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if _is_of_opacus(model) and hasattr(model, "_module"):
        return unwrapped(model._module)
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model  # torch.compile


def _is_of_opacus(thing: object) -> bool:
    return type(thing).__module__.startswith("opacus.grad_sample")


def require_callable(model: Any, what: str) -> None:
    if not callable(model) or isinstance(model, type):
        given = (
            f"the class {model.__name__}" if callable(model) else f"of type {type(model).__name__}"
        )
        raise UserError(
            f"{what} is {given}. Give a module with its weights loaded, or a function that "
            "returns scores."
        )


def is_patched(module: nn.Module) -> bool:
    """Whether it may compute something other than its class says."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def layer_names(model: Any) -> set[str]:
    """The classes of its layers, also where TorchScript has replaced them."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    return {getattr(layer, "original_name", type(layer).__name__) for layer in layers}


def is_recurrent(model: Any) -> bool:
    owner = getattr(model, "__self__", model)
    layers = owner.modules() if isinstance(owner, nn.Module) else ()
    scripted = not layer_names(owner).isdisjoint({"RNN", "GRU", "LSTM"})
    return scripted or any(isinstance(layer, nn.RNNBase) for layer in layers)


def is_quantised(model: Any) -> bool:
    layers = model.modules() if isinstance(model, nn.Module) else ()
    return any("quantiz" in type(layer).__module__ for layer in layers)


def precisions(model: Any) -> set[torch.dtype]:
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, nn.Module):
        return set()
    return {tensor.dtype for tensor in (*owner.parameters(), *owner.buffers())}


def copies(model: Any, what: str, device: torch.device, to_train: bool = False) -> Iterator[Copy]:
    """In the model's own precision first, but for a training float32 comes before half."""
    own = precisions(model)
    order = [torch.float64] if torch.float64 in own and device.type != "mps" else []
    halves = [half for half in HALVES if half in own]
    order += [torch.float32, *halves] if to_train else [*halves, torch.float32]
    for dtype in order:
        cast = torch.float32 if dtype == torch.float32 else None
        yield Copy(_frozen(model, what, device, cast), dtype)


def safe_copy(model: AnyModule) -> AnyModule:
    """A deep copy, without what a training under Opacus has left on the layers."""
    # deepcopy refuses tensors computed from parameters, such as the old weight_norm leaves behind.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = [value for value in attributes if isinstance(value, Tensor) and value.grad_fn]
    replaced: dict[int, Any] = {id(value): value.detach().clone() for value in computed}
    for layer in model.modules():
        for hooks in (layer._forward_hooks, layer._backward_hooks):
            kept = [(key, hook) for key, hook in hooks.items() if not _is_hook_of_opacus(hook)]
            if len(kept) < len(hooks):
                replaced[id(hooks)] = OrderedDict(kept)
    return copy.deepcopy(model, replaced)


def _is_hook_of_opacus(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)  # torch wraps some
    hook = getattr(hook, "func", hook)
    return _is_of_opacus(getattr(hook, "__self__", None))


@torch.no_grad()
def _frozen(model: Any, what: str, device: torch.device, dtype: torch.dtype | None) -> Any:
    if inspect.ismethod(model) and isinstance(model.__self__, nn.Module):
        return getattr(_frozen(model.__self__, what, device, dtype), model.__name__)
    if not isinstance(model, nn.Module):
        return model
    fix = "Remove from it what cannot be copied, such as an open file or a lock."
    with users_code(lambda cause: f"{what} cannot be copied: {cause}. {fix}"):
        frozen = safe_copy(model).to(device, dtype)
    with suppress(NotImplementedError):  # an exported program keeps the mode that it had
        frozen.eval()
    for parameter in frozen.parameters():
        parameter.requires_grad_(False)
    return frozen
