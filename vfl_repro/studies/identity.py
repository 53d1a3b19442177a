"""What determines a job's result, part by part. Resuming, checkpoints and reports rely on it."""

import os
import uuid
from typing import Any

from vfl_repro.records.upgrade import with_todays_keys
from vfl_repro.support.cache import digest
from vfl_repro.support.identity import (
    Unidentifiable,
    code_identity,
    content_of,
    is_ours,
    package_identity,
    texts_in,
)
from vfl_repro.support.keys import Role, identifies_job, role_of

Identity = dict[str, str]
UNKNOWN = "unknown"
# Figures only draw finished jobs, which must survive a change of how they are drawn.
FIGURES = "vfl_repro.analysis.figures"
# Our own settings that take a folder. In the others, a bare word such as `audit` is no path.
TAKE_FOLDERS = ("weights",)
REASONS = {
    "settings": "its settings changed",
    "data": "its data changed",
    "code": "the code of vfl-repro changed",
}


def identity_of(config: dict[str, Any]) -> Identity:
    """Hashes of the settings, our code, and the user's code and files that each key names.

    A dataset's code and files act through what it loads, which `Job.data_identity` hashes.
    """
    config = with_todays_keys(config)
    settings = {key: value for key, value in config.items() if identifies_job(key)}
    identity = {"settings": digest(settings)}
    has_own_study = "study" in users_parts(config)
    for key, node in settings.items():
        if key != "dataset" and role_of(key) is Role.SETTING:
            is_group = isinstance(node, dict) and "_target_" in node
            if hashed := _code_and_files(key, node, has_own_study and not is_group):
                identity[key] = hashed
    identity["code"] = package_identity(without=FIGURES)
    return identity


def changes(stored: Identity, now: Identity) -> list[str]:
    """Why a stored result does not stand for today's job. Empty if it does."""
    if not stored:
        return ["it is from a release that did not record what it depends on"]
    return [
        f"its {part} cannot be identified, because {now[part].partition(': ')[2]}"
        if now.get(part, "").startswith(UNKNOWN)
        else REASONS.get(part, f"the code or a file of its {part} changed")
        for part in stored | now
        if stored.get(part) != now.get(part)
    ]


def unknown(cause: object = "it holds something other than arrays") -> str:
    """The identity of what cannot be identified, which equals no other."""
    return f"{UNKNOWN} {uuid.uuid4().hex}: {cause}"


def users_parts(config: dict[str, Any]) -> list[str]:
    """The keys that name a user's code, but for the dataset, which acts through its data."""
    keys = [key for key in config if key != "dataset" and role_of(key) is Role.SETTING]
    return [key for key in keys if _users_modules(key, config[key])]


def _users_modules(key: str, node: Any) -> set[str]:
    """Those that its `_target_`s name, or the import paths among an audit's `checks`."""
    paths = [text for name, text in texts_in(node, key) if name == "_target_" or key == "checks"]
    modules = {path.partition(":")[0] if ":" in path else path.rpartition(".")[0] for path in paths}
    return {module for module in modules if module and not is_ours(module)}


def _code_and_files(key: str, node: Any, for_own_study: bool) -> str | None:
    """A hash of the user's code, files and folders that a key names, if it names any."""
    modules = _users_modules(key, node)
    is_users = for_own_study or bool(modules)
    try:
        contents = [
            content_of(text, folders=is_users or name in TAKE_FOLDERS or os.sep in text)
            for name, text in texts_in(node, key)
            if name not in ("_target_", "study")
        ]
        named = list(filter(None, contents))
        return digest(code_identity(modules), named) if modules or named else None
    except Unidentifiable as error:
        return unknown(error)
