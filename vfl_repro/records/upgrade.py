"""Config keys that came after release 0.1.0, each with the value that keeps its behaviour."""

import copy
import logging
from collections.abc import Iterable
from typing import Any

from vfl_repro.support.identity import is_ours

Config = dict[str, Any]
CONFIG_VERSION = 2  # as conf/config.yaml states it
MOVED = {
    "vfl_repro.leakage.inversions.rows.tableak.TabLeak": "vfl_repro.leakage.tableak.TabLeak",
    "vfl_repro.leakage.privacy.clipping.SampleClipping": "vfl_repro.leakage.privacy.SampleClipping",
}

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
        "threat.clip": None,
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

log = logging.getLogger(__name__)


def upgrade_config(config: Config, overrides: Iterable[str] = ()) -> Config:
    """A config of any release, ready to run today.

    Args:
        config: A plain, resolved config. It is left as it is.
        overrides: The command's overrides, such as `threat.clip=true`. What they state stands.
    """
    config = with_todays_keys(config)
    stated = {override.lstrip("+").partition("=")[0] for override in overrides}
    if _clips_by_default(config) and "threat.clip" not in stated:
        config["threat"]["clip"] = None
        log.warning(
            "This config is from a release that assumed a clip for your own model. None is "
            "assumed now. If your server clips, add threat.clip=true."
        )
    return config | {"config_version": CONFIG_VERSION}


def with_added_keys(config: Config) -> Config:
    """For the runner, until study=audit accepts `config_version`. Then use `upgrade_config`."""
    config = upgrade_config(config)
    if config.get("study") == "audit":
        del config["config_version"]
    return config


def with_todays_keys(config: Config) -> Config:
    """A stored config in today's names, meaning just what it meant when it ran."""
    config = copy.deepcopy(config)
    study = config.get("study")
    if isinstance(study, str):
        _add_keys(config, ADDED.get(study, {}))
    for part in config.values():
        if isinstance(part, dict) and isinstance(part.get("_target_"), str):
            part["_target_"] = MOVED.get(part["_target_"], part["_target_"])
            _add_keys(part, ADDED.get(part["_target_"], {}))
    model = _section(config, "model")
    built_in = is_ours(str(model.get("_target_"))) and "network" not in model
    if built_in and _clips_by_default(config):
        config["threat"]["clip"] = None  # which for a built-in model means the same
    return config


def _section(config: Config, group: str) -> Config:
    """Empty if it is missing or malformed, which the study then reports."""
    section = config.get(group)
    return section if isinstance(section, dict) else {}


def _add_keys(config: Config, added: Config) -> None:
    for path, value in added.items():
        group, _, key = path.rpartition(".")
        section = _section(config, group) if group else config
        section.setdefault(key, copy.copy(value))


def _clips_by_default(config: Config) -> bool:
    """Configs without a version are from when `threat.clip` was true unless a user said not."""
    threat = _section(config, "threat")
    return "config_version" not in config and threat.get("clip") is True
