"""What determines a job's result, part by part. Resuming, checkpoints and reports rely on it."""

import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vfl_repro.records.upgrade import with_added_keys
from vfl_repro.support.cache import digest
from vfl_repro.support.files import sha256
from vfl_repro.support.identity import Unidentifiable, code_identity, is_ours

Identity = dict[str, str]
# These keys cannot change what a job finds.
INCIDENTAL = ("logger", "threads", "plots", "export", "evidence")
UNKNOWN = "unknown"
REASONS = {
    "settings": "its settings changed",
    "data": "its data changed",
    "code": "the code of vfl-repro changed",
}


def essential(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in INCIDENTAL}


def identity_of(config: dict[str, Any]) -> Identity:
    """Hashes of the settings, our code, and each group's own code and files.

    A dataset's code and files act through what it loads, which `Job.data_identity` hashes.
    """
    config = essential(with_added_keys(config))
    identity = {"settings": digest(config)}
    ours = {f"vfl_repro.studies.{config['study']}"}
    for group, node in config.items():
        if group != "dataset" and isinstance(node, dict):
            leaves = list(_leaves(node))
            modules = {text.rpartition(".")[0] for key, text in leaves if key == "_target_"}
            ours |= set(filter(is_ours, modules))
            paths = (Path(os.path.expanduser(text)) for _, text in leaves)  # noqa: PTH111
            files = list(filter(os.path.isfile, paths))
            if files or modules - ours:
                identity[group] = _hashed(modules - ours, files)
    return identity | {"code": _hashed(ours, [])}


def changes(stored: Identity, now: Identity) -> list[str]:
    """Why a stored result does not stand for today's job. Empty if it does."""
    if not stored:
        return ["it is from a release that did not record what it depends on"]
    return [
        f"the code of its {part} cannot be identified"
        if now.get(part, "").startswith(UNKNOWN)
        else REASONS.get(part, f"the code or a file of its {part} changed")
        for part in {**stored, **now}
        if stored.get(part) != now.get(part)
    ]


def unknown() -> str:
    """The identity of what cannot be identified, which equals no other."""
    return f"{UNKNOWN} {uuid.uuid4().hex}"


def _hashed(modules: set[str], files: list[Path]) -> str:
    contents = list(map(sha256, files))
    try:
        return digest(code_identity(modules), contents)
    except Unidentifiable:
        return unknown()


def _leaves(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every text among a group's settings, with its key."""
    if isinstance(node, str):
        yield key, node
    elif isinstance(node, dict | list):
        for name, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(item, str(name))
