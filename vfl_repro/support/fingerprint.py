"""Describing models, attacks and defences by content, for the keys of stored outcomes."""

import inspect
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn


def fingerprint_or_none(thing: object) -> object:
    """JSON-like content that changes whenever the object could behave differently.

    It covers attributes, weights, and the source of classes from outside this package and torch,
    so that editing one's own attack misses the store. None if that cannot be established, since a
    stored outcome could then be stale.
    """
    try:
        return _fingerprint(thing)
    except (TypeError, RecursionError):
        return None


def _fingerprint(thing: object) -> object:
    if thing is None or isinstance(thing, bool | int | float | str | np.generic | np.ndarray):
        return thing
    if isinstance(thing, torch.Tensor):
        return thing.detach().cpu().numpy()
    if isinstance(thing, list | tuple):
        return [_fingerprint(item) for item in thing]
    if isinstance(thing, dict):
        return {str(key): _fingerprint(item) for key, item in thing.items()}
    if callable(thing) and not isinstance(thing, nn.Module):
        raise TypeError("a function's behaviour cannot be hashed")
    kinds = [_class_identity(kind) for kind in type(thing).__mro__]
    # Our classes and torch's keep only caches under private names. Others' may keep settings.
    foreign = _is_foreign(type(thing))
    reserved = vars(nn.Module()) if isinstance(thing, nn.Module) else {}
    settings = {
        name: value
        for name, value in vars(thing).items()
        if name not in reserved and (foreign or not name.startswith("_"))
    }
    if isinstance(thing, nn.Module):
        if thing._forward_hooks or thing._forward_pre_hooks:
            raise TypeError("a hook's behaviour cannot be hashed")
        settings |= thing._modules | thing._parameters | thing._buffers
        return [kinds, _fingerprint(list(settings.items()))]
    return [kinds, _fingerprint(settings)]


def _is_foreign(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package not in ("vfl_repro", "torch") and package not in sys.stdlib_module_names


def _class_identity(kind: type) -> object:
    name = f"{kind.__module__}.{kind.__qualname__}"
    if not _is_foreign(kind):
        return name
    try:
        return [name, Path(inspect.getfile(kind)).read_bytes()]
    except OSError as error:
        raise TypeError(f"the source of {name} cannot be read") from error
