"""Frozen copies of a user's modules, in the precisions worth trying."""

import copy
import inspect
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
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model  # torch.compile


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


def precisions(model: Any) -> set[torch.dtype]:
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, nn.Module):
        return set()
    return {tensor.dtype for tensor in (*owner.parameters(), *owner.buffers())}


def copies(model: Any, what: str, device: torch.device) -> Iterator[Copy]:
    """float64 stays if it can. Half is raised to float32 if it can, since its rounding would hide
    the small changes by which an attack finds its way."""
    own = precisions(model)
    if torch.float64 in own and device.type != "mps":
        yield Copy(_frozen(model, what, device, None), torch.float64)
    yield Copy(_frozen(model, what, device, torch.float32), torch.float32)
    for half in own.intersection(HALVES):
        yield Copy(_frozen(model, what, device, None), half)


def safe_copy(model: AnyModule) -> AnyModule:
    # deepcopy refuses tensors computed from parameters, such as the old weight_norm leaves behind.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = [value for value in attributes if isinstance(value, Tensor) and value.grad_fn]
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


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
