"""`compose` for hundreds of jobs. Hydra reads the files once for each choice of options."""

import copy
import functools

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf, open_dict

from vfl_repro.studies import configs


def compose(overrides):
    options = tuple(filter(_chooses_an_option, overrides))
    values = [item for item in overrides if item not in options]
    shared, choices = _with_options(options)
    config = copy.deepcopy(shared)
    parsed = OverridesParser.create().parse_overrides(values)
    ConfigLoaderImpl._apply_overrides_to_config(parsed, config)
    return configs.resolve(config), dict(choices)


def _chooses_an_option(override):
    key, _, value = override.lstrip("+~").partition("=")
    is_group = (configs.CONF / key.partition("@")[0]).is_dir()
    return key.startswith("hydra") or (is_group and not value.startswith("{"))


@functools.cache
def _with_options(options):
    with configs._initialised():
        config = hydra.compose("config", list(options), return_hydra_config=True)
    choices = configs.group_choices(config.hydra)
    with open_dict(config):
        del config["hydra"]
    assert OmegaConf.is_struct(config)  # or a mistyped key would pass
    return config, choices
