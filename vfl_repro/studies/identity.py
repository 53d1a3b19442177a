"""What determines a job's result, part by part. Resuming, checkpoints and reports rely on it."""

import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vfl_repro.records.upgrade import with_todays_keys
from vfl_repro.support.cache import digest
from vfl_repro.support.files import sha256
from vfl_repro.support.identity import Unidentifiable, code_identity, is_ours, package_identity
from vfl_repro.support.keys import identifies_job

Identity = dict[str, str]
UNKNOWN = "unknown"
# Figures only draw finished jobs, which must survive a change of how they are drawn.
FIGURES = "vfl_repro.analysis.figures"
REASONS = {
    "settings": "its settings changed",
    "data": "its data changed",
    "code": "the code of vfl-repro changed",
}


def identity_of(config: dict[str, Any]) -> Identity:
    """Hashes of the settings, our code, and each group's own code and files.

    A dataset's code and files act through what it loads, which `Job.data_identity` hashes.
    """
    config = with_todays_keys(config)
    settings = {key: value for key, value in config.items() if identifies_job(key)}
    identity = {"settings": digest(settings)}
    for group, node in settings.items():
        if group != "dataset" and (hashed := _users_part(node)):
            identity[group] = hashed
    identity["code"] = package_identity(without=FIGURES)
    return identity


def changes(stored: Identity, now: Identity) -> list[str]:
    """Why a stored result does not stand for today's job. Empty if it does."""
    if not stored:
        return ["it is from a release that did not record what it depends on"]
    return [
        f"the code of its {part} cannot be identified"
        if now.get(part, "").startswith(UNKNOWN)
        else REASONS.get(part, f"the code or a file of its {part} changed")
        for part in stored | now
        if stored.get(part) != now.get(part)
    ]


def unknown() -> str:
    """The identity of what cannot be identified, which equals no other."""
    return f"{UNKNOWN} {uuid.uuid4().hex}"


def _users_part(node: Any) -> str | None:
    """A hash of the user's code and files that a group names, if it names any."""
    if not isinstance(node, dict):
        return None
    texts = list(_texts(node))
    targets = [text for key, text in texts if key == "_target_"]
    modules = {target.rpartition(".")[0] for target in targets if not is_ours(target)}
    # Unlike pathlib, os.path accepts any text.
    paths = [os.path.expanduser(text) for _, text in texts]  # noqa: PTH111
    files = [Path(path) for path in paths if os.path.isfile(path)]  # noqa: PTH113
    if not modules and not files:
        return None
    try:
        return digest(code_identity(modules), [sha256(file) for file in files])
    except Unidentifiable:
        return unknown()


def _texts(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every text among a group's settings, with its key."""
    if isinstance(node, str):
        yield key, node
    elif isinstance(node, dict):
        for name, item in node.items():
            yield from _texts(item, str(name))
    elif isinstance(node, list):
        for item in node:
            yield from _texts(item)
