"""Arrays kept on disk under a hash of everything that determines them."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from scipy import sparse

from vfl_repro.errors import UserError
from vfl_repro.support.files import atomic_path

FORMAT_VERSION = 2
# The name states the format too, so that older entries are told apart without opening them.
SUFFIX = f".v{FORMAT_VERSION}.safetensors"
Arrays = dict[str, np.ndarray]

log = logging.getLogger(__name__)
# The caches that this process has warned of.
_unwritable: set[Path] = set()
_outdated: set[Path] = set()
_subfolder = ContextVar("subfolder", default="")


def home() -> Path:
    """The root of all caches and downloads."""
    chosen = os.environ.get("VFL_REPRO_HOME")
    return Path(chosen).expanduser() if chosen else user_cache_path("vfl_repro")


def folder(kind: str) -> Path:
    """The cache's folder for one kind of entry, created if need be."""
    path = home() / kind
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the cache folder {path}: {error.strerror}. "
            "Set VFL_REPRO_HOME to a folder that you can write to."
        ) from error
    return path


def digest(*parts: object) -> str:
    """SHA-256 of JSON-like values, which may hold bytes, arrays and dataclasses."""
    text = json.dumps(parts, sort_keys=True, default=_describe)
    return hashlib.sha256(text.encode()).hexdigest()


def _describe(value: Any) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
        return value.tolist()
    if isinstance(value, np.ndarray):
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return [value.dtype.name, value.shape, hashlib.sha256(content.data).hexdigest()]
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if sparse.issparse(value):
        rows = value.tocsr()
        return [rows.shape, rows.data, rows.indices.astype(np.int64), rows.indptr.astype(np.int64)]
    raise TypeError(f"Cannot hash a {type(value).__name__}")


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a versioned safetensors file, with a checksum of its content, atomically."""
    packed = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    metadata = {"format_version": str(FORMAT_VERSION), "checksum": digest(packed)}
    try:
        with atomic_path(path) as scratch:
            save_file(packed, scratch, metadata=metadata)
    except (OSError, SafetensorError) as error:
        _warn_unwritable(error)


def _warn_unwritable(error: Exception) -> None:
    """The result is in memory, so a cache that fails costs later runs time, and this one none."""
    root = home()
    cause = getattr(error, "strerror", None) or error
    if root not in _unwritable:
        _unwritable.add(root)
        log.warning(
            f"Cannot write to the cache in {root} ({cause}), so the run goes on without saving "
            "its work there. Free some space, or set VFL_REPRO_HOME to a folder that you can "
            "write to."
        )


def load_arrays(path: Path) -> Arrays | None:
    """What `save_arrays` wrote, or None if the file is missing, damaged or of another version."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises where it may not look)
        _warn_if_outdated()
        return None
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata == {"format_version": str(FORMAT_VERSION), "checksum": digest(arrays)}:
            return arrays
    except (SafetensorError, OSError):
        pass
    log.warning("%s is damaged or from another release, and will be rebuilt.", path)
    return None


def _warn_if_outdated() -> None:
    """Say why work is done again, until the cache holds an entry of today's format."""
    root = home()
    if root in _outdated or any(root.glob(f"*/*{SUFFIX}")):
        return
    if any(root.glob("*/*.safetensors")):
        _outdated.add(root)
        log.warning(
            f"The cache in {root} is from an older release, so its models and results are "
            "computed again. To free their space, delete all its folders but downloads."
        )


def entry(kind: str, key: str) -> Path:
    return home() / _subfolder.get() / kind / f"{key}{SUFFIX}"


@contextmanager
def within(subfolder: str) -> Iterator[None]:
    """Meanwhile, entries are looked for and kept only in this folder of the cache."""
    token = _subfolder.set(subfolder)
    try:
        yield
    finally:
        _subfolder.reset(token)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes from building the same entry."""
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(path.with_suffix(".lock")))
        except OSError as error:
            _warn_unwritable(error)
        yield


def cached_arrays(kind: str, key: str | None, build: Callable[[], Arrays]) -> Arrays:
    """Load an entry or build it. Of several processes that miss at once, only one builds.

    With no `key` it is always built.
    """
    if key is None:
        return build()
    path = entry(kind, key)
    with locked(path):
        arrays = load_arrays(path)
        if arrays is None:
            arrays = build()
            save_arrays(path, arrays)
    return arrays


def discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
