"""Config keys that came after release 0.1.0, each with the value that keeps its behaviour."""

import copy
from typing import Any

# By study, or by the `_target_` that takes them.
ADDED: dict[str, dict[str, Any]] = {
    "evasion": {
        "protocol": "strict",
        "asr_over": "attacked",
        "threat.one_target": False,
        "threat.range": "sample",
        "threat.bound_on": "rows",
        "threat.clamp": False,
        "threat.success": "any_row",
        "threat.reach": "bounded",
        "threat.trusted": [],
        "threat.clip": True,
        "threat.share": 1.0,
        "certify": False,
        "cross_check": [],
        "bracket": 100,
        "export": None,
        "evidence": None,
    },
    "simulation": {"protocol": "strict"},
    "leakage": {"protocol": "strict", "batch_statistics": True, "peer": True},
    "vfl_repro.bandits.EmpiricalMaxTS": {"maximum": "real", "competitive": "paper"},
    "vfl_repro.evasion.Nes": {"units": "bound", "noise": "shared"},
    "vfl_repro.leakage.cafe.Cafe": {"gate": "image", "batch_xi": 0.128},
    "vfl_repro.models.PaperModel": {"pools": 2, "select_on": "validation"},
    "vfl_repro.models.SmallModel": {"select_on": "validation"},
    "vfl_repro.models.cafe.Cafe": {"final_relu": False},
}


def with_added_keys(config: dict[str, Any]) -> dict[str, Any]:
    """A stored config as today's release would compose it."""
    config = copy.deepcopy(config)
    for section, key, value in _added(config):
        section.setdefault(key, copy.copy(value))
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
