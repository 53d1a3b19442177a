"""Safetensors files that say what they are: exported models, evidence and recordings."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from vfl_repro.errors import UserError
from vfl_repro.support.files import FILES, atomic_path

if TYPE_CHECKING:  # a file's description is read before torch is loaded
    from torch import Tensor

FORMAT_VERSIONS = {"export": 3, "evidence": 2, "messages": 1}
KEY = "vfl_repro"


def save_tensors(
    path: Path, kind: str, tensors: Mapping[str, "Tensor"], about: Mapping[str, Any]
) -> None:
    """Write an "export" or "evidence". `about` is JSON, for the file's metadata."""
    from safetensors.torch import save_file

    text = json.dumps({"kind": kind, "format_version": FORMAT_VERSIONS[kind], **about})
    # Copies, since safetensors refuses tensors that share memory.
    copies = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}
    with atomic_path(path) as scratch:
        save_file(copies, scratch, metadata={KEY: text})


def read_about(path: Path, kind: str) -> dict[str, Any] | None:
    """What `save_tensors` wrote beside the tensors, or None for any other file."""
    try:
        with safe_open(path, framework="numpy") as file:
            about = json.loads((file.metadata() or {})[KEY])
        if about["kind"] != kind:
            return None
        version = about["format_version"]
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return None
    if version not in range(1, FORMAT_VERSIONS[kind] + 1):
        raise UserError(
            f"{path} was written by a newer vfl-repro (format {version}). Upgrade to read it."
        )
    return about


def file_in(path: str | Path, kind: str) -> Path:
    """For a user who names the folder."""
    path = Path(path).expanduser()
    return path / FILES[kind] if path.is_dir() else path


def load_tensors(path: str | Path, kind: str) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    from safetensors.torch import load_file

    path = file_in(path, kind)
    about = read_about(path, kind)
    if about is None:
        raise UserError(f"{path} is missing, damaged, or not a file that {kind}=DIR wrote.")
    return load_file(path), about


def prepare(path: Path, kind: str) -> None:
    """Fail before the run, not after it, and never replace a file that is not ours."""
    if path.exists() and read_about(path, kind) is None:
        raise UserError(f"{kind} would replace {path}, which it did not write. Use another folder.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(
            f"Cannot write the {kind} to {path.parent}: {error.strerror}. Use another folder."
        ) from error
