"""Config keys that came after release 0.1.0, each with the value that keeps its behaviour."""

import copy
from typing import Any

# By study, or by the `_target_` that takes them.
ADDED: dict[str, dict[str, Any]] = {}


def with_added_keys(config: dict[str, Any]) -> dict[str, Any]:
    """A stored config as today's release would compose it."""
    config = copy.deepcopy(config)
    for section, key, value in _added(config):
        section.setdefault(key, value)
    return config


def without_added_keys(config: dict[str, Any]) -> dict[str, Any]:
    """A config as release 0.1.0 would have composed it, if that could express it at all."""
    config = copy.deepcopy(config)
    for section, key, value in _added(config):
        if key in section and section[key] == value:
            del section[key]
    return config


def _added(config: dict[str, Any]) -> list[tuple[dict[str, Any], str, Any]]:
    added = []
    for path, value in ADDED.get(config.get("study", ""), {}).items():
        group, _, key = path.rpartition(".")
        added.append((config.get(group, {}) if group else config, key, value))
    for section in config.values():
        if isinstance(section, dict):
            added += [
                (section, *item) for item in ADDED.get(section.get("_target_", ""), {}).items()
            ]
    return added
