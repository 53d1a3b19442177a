"""Arrays kept on disk under a hash of everything that determines them."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping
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

FORMAT_VERSION = 1
Arrays = dict[str, np.ndarray]

log = logging.getLogger(__name__)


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
    """SHA-256 of JSON-like values, which may hold bytes and dense or sparse arrays."""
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
    if sparse.issparse(value):
        rows = value.tocsr()
        return [rows.shape, rows.data, rows.indices.astype(np.int64), rows.indptr.astype(np.int64)]
    raise TypeError(f"Cannot hash a {type(value).__name__}")


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a versioned safetensors file, with a checksum of its content, atomically."""
    packed = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    metadata = {"format_version": str(FORMAT_VERSION), "checksum": digest(packed)}
    with atomic_path(path) as scratch:
        save_file(packed, scratch, metadata=metadata)


def load_arrays(path: Path) -> Arrays | None:
    """What `save_arrays` wrote, or None if the file is missing, damaged or of another version."""
    if not path.exists():
        return None
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata == {"format_version": str(FORMAT_VERSION), "checksum": digest(arrays)}:
            return arrays
    except (SafetensorError, OSError):
        pass
    log.warning("%s is damaged or from a newer release, and will be rebuilt.", path)
    return None


def cached_arrays(kind: str, key: str, build: Callable[[], Arrays]) -> Arrays:
    """Load an entry or build it. Of several processes that miss at once, only one builds."""
    path = folder(kind) / f"{key}.safetensors"
    with FileLock(path.with_suffix(".lock")):
        arrays = load_arrays(path)
        if arrays is None:
            arrays = build()
            save_arrays(path, arrays)
    return arrays
