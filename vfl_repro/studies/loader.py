"""Hydra's config loader, with `defense=[a,b]` meaning both defences, each under its own name.

Hydra itself would merge the two files, which leaves only the last one's class.
"""

import re
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import DefaultsList
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict

from vfl_repro.records.overrides import COMBINED, part_key

GROUP = "defense"
LISTED = re.compile(rf"{GROUP}=\s*\[")


class CombiningLoader(ConfigLoaderImpl):
    """The config keeps the overrides as they were typed, and has "a+b" as the group's choice."""

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *arguments: Any, **named: Any
    ) -> DictConfig:
        options = _combined_options(overrides)
        config = super().load_configuration(config_name, _spelt_out(overrides), *arguments, **named)
        if options:
            typed = OverridesParser.create().parse_overrides(overrides)
            config.hydra.overrides.task = [
                item.input_line for item in typed if not item.is_hydra_override()
            ]
            choices = config.hydra.runtime.choices
            with open_dict(choices):
                for option in options:
                    del choices[_place_of(option)]
                choices[GROUP] = "+".join(options)
        return config

    def compute_defaults_list(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode
    ) -> DefaultsList:
        return super().compute_defaults_list(config_name, _spelt_out(overrides), run_mode)


def let_defenses_combine(hydra: Hydra) -> None:
    hydra.config_loader = CombiningLoader(hydra.config_loader.get_search_path())


def _combined_options(overrides: list[str]) -> list[str]:
    """Sorted, so that their order makes no other job. Empty unless there are several."""
    chosen = [item for item in overrides if item.partition("=")[0] == GROUP]
    if not chosen or not LISTED.match(chosen[-1]):
        return []
    override = OverridesParser.create().parse_override(chosen[-1])
    listed = override.value()
    if not isinstance(listed, list) or len(listed) < 2:  # a sweep, whose jobs come here in turn
        return []
    return sorted(set(map(str, listed)))


def _place_of(option: str) -> str:
    return f"{GROUP}@{GROUP}.{part_key(option)}"


def _spelt_out(overrides: list[str]) -> list[str]:
    options = _combined_options(overrides)
    if not options:
        return overrides
    others = [item for item in overrides if item.partition("=")[0] != GROUP]
    parts = [f"+{_place_of(option)}={option}" for option in options]
    return [f"{GROUP}=none", *parts, f"+{GROUP}._target_={COMBINED}", *others]
