"""Where the config tree lies, and composing a config outside the command line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue

from vfl_repro.errors import UserError
from vfl_repro.records.overrides import COMBINED
from vfl_repro.studies.loader import let_defenses_combine
from vfl_repro.studies.sweeps import job_folder

# A wheel holds conf/ inside the package. An editable install also leaves it beside the package.
_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def _by_protocol(strict: Any, authors: Any, *, _root_: DictConfig) -> Any:
    """`${by_protocol:STRICT,AUTHORS}` in conf/: a default that depends on `protocol`."""
    return authors if _root_.get("protocol") == "authors" else strict


def _of_defense(key: str, default: Any, *, _root_: DictConfig) -> Any:
    """`${of_defense:KEY,DEFAULT}` in conf/: a key of the defence, or of one that it combines."""
    defense = _root_.get("defense")
    is_combined = isinstance(defense, DictConfig) and defense.get("_target_") == COMBINED
    for part in defense.values() if is_combined else [defense]:
        if isinstance(part, DictConfig) and key in part:
            return part[key]
    return default


OmegaConf.register_new_resolver("of_defense", _of_defense, replace=True)
OmegaConf.register_new_resolver("by_protocol", _by_protocol, replace=True)
OmegaConf.register_new_resolver("job_folder", job_folder, replace=True)


def resolve(config: DictConfig) -> dict[str, Any]:
    """`config` as plain dicts and lists, with its interpolations filled in."""
    try:
        resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        key = error.full_key
        raise UserError(f"{key} is required. Add {key}=VALUE to the command.") from error
    return cast(dict[str, Any], resolved)


def group_choices(hydra_config: Any) -> dict[str, str]:
    """The option chosen in each of our config groups, such as {"bandit": "ets"}."""
    choices = hydra_config.runtime.choices.items()
    return {group: name for group, name in choices if name and not group.startswith("hydra/")}


def compose(overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The resolved config for these overrides, and the option chosen in each group."""
    with _initialised():
        config = hydra.compose("config", list(overrides), return_hydra_config=True)
    choices = group_choices(config.hydra)
    keys = [str(key) for key in config if key != "hydra"]
    return resolve(OmegaConf.masked_copy(config, keys)), choices


@contextmanager
def _initialised() -> Iterator[None]:
    """Inside the command, keep its Hydra, which also searches the user's --config-dir."""
    if GlobalHydra.instance().is_initialized():
        yield
    else:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            initialised = GlobalHydra.instance().hydra
            assert initialised is not None
            let_defenses_combine(initialised)
            yield
