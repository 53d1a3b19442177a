"""Output files: where they go, writing them wholly or not at all, and if they are still there."""

import hashlib
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vfl_repro.errors import UserError

# What a run writes beside its record on request, by the config key that names its folder.
FILES = {"export": "model.safetensors", "evidence": "evidence.safetensors"}


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield scratch
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def destination(key: str, setting: Any, own: Path | None, swept: bool = False) -> Path | None:
    """Where the file that `key` asks for goes, or None if it is not wanted.

    True stands for the run's `own` folder. A job of a sweep gets a subfolder of its name.
    """
    if setting is None or setting is False:
        return None
    if setting is True and own is not None:
        return own / FILES[key]
    if isinstance(setting, bool) or not isinstance(setting, str | int | Path) or setting == "":
        raise UserError(f"{key}={setting} is not valid. Give a folder.")
    folder = Path(os.path.expanduser(str(setting)))  # noqa: PTH111
    if swept and own:
        folder /= own.name
    return folder / FILES[key]


def missing_outputs(config: Mapping[str, Any], details: Mapping[str, Any], own: Path) -> list[str]:
    """Why a finished job has to run again all the same. `details` are its record's."""
    reasons = []
    for key in FILES:
        paths = {destination(key, config.get(key), own, swept) for swept in (False, True)}
        found = {sha256(path) if path.is_file() else None for path in paths if path}
        if found and details.get("outputs", {}).get(key, "") not in found:
            reasons.append(f"its {key} is missing or has changed")
    return reasons
