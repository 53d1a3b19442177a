"""One command line: the configs that it composes, and what to say of a key that they lack.

`hydra.main` has no hook between reading the arguments and running them, so this takes its steps.
"""

import logging
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_automatic_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from vfl_repro.errors import UserError
from vfl_repro.studies.configs import CONF
from vfl_repro.studies.loader import let_defenses_combine
from vfl_repro.studies.messages import UNKNOWN_KEY
from vfl_repro.studies.options import Option, options_of
from vfl_repro.studies.sweeps import key_of
from vfl_repro.support.keys import Role, flatten, role_of

HYDRAS_SETTINGS = ("hydra.run.", "hydra.sweep.", "hydra.sweeper.", "hydra.launcher.")
LIKENESS = 0.7  # of a misspelt name and the one that is suggested
MAX_HINTS = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Command:
    """`overrides` are as they were typed, and may hold sweeps."""

    hydra: Hydra
    config_name: str
    overrides: list[str]

    def compose(self, overrides: Sequence[str]) -> tuple[DictConfig, list[str]]:
        """The config, and the keys that it lacks. Their overrides, and any sweeps, are left out."""
        try:
            loader = self.hydra.config_loader
            config = loader.load_configuration(self.config_name, [*overrides], RunMode.MULTIRUN)
        except ConfigCompositionException as error:
            key = found[1] if (found := UNKNOWN_KEY.match(str(error))) else None
            others = [item for item in overrides if key_of(item) != key]
            if key is None or len(others) == len(overrides):
                raise
            config, lacking = self.compose(others)
            inner = str(getattr(error.__cause__, "full_key", ""))
            if inner.startswith(f"{key}."):  # as in threat={betta:0.1}
                raise self.refusal(inner, config) from None
            return config, [key, *lacking]
        return config, []

    def check(self, composed: Sequence[tuple[DictConfig, list[str]]]) -> None:
        """Refuse a key that none of these results of `compose` takes."""
        config, lacking = composed[0]
        for key in lacking:
            if all(key in others for _, others in composed):
                raise self.refusal(key, config)
        for key in [key_of(item).lstrip("+") for item in self.overrides if item.startswith("+")]:
            if all(_is_unread(key, other) for other, _ in composed):
                name = key.rpartition(".")[2]
                if any(_last(known) == name for known in _settings(config, without=key)):
                    raise self.refusal(key, config)
                log.warning("Nothing reads +%s.%s", key, _hints(key, config))

    def refusal(self, key: str, config: DictConfig) -> UserError:
        """It advises `+key` only where something would read the key, or refuse it."""
        choices = config.hydra.runtime.choices
        group = key.partition(".")[0]
        if "study" not in choices and _is_newer_than(config, key):
            return UserError(f"This stored config has no {key} yet. Write +{key}=VALUE.")
        owner = "this config"
        for chosen in ("study", group if "." in key else "study"):
            if choices.get(chosen):
                owner = f"{chosen}={choices[chosen]}"
        if group == "hydra":
            owner = "Hydra with this sweeper and launcher"
        hints = _hints(key, config)
        target = str(flatten(_plain(config)).get(f"{key.rpartition('.')[0]}._target_", ""))
        if target and not target.startswith(("vfl_repro.", "hydra")):
            hints += f" To give {target} a new argument, write +{key}=VALUE."
        advice = hints or " Add --help to the command to list the settings."
        return UserError(f"{key} is not a setting of {owner}.{advice}")


@contextmanager
def opened(arguments: Namespace) -> Iterator[Command]:
    """The command of these parsed arguments, with Hydra set up for it."""
    version.setbase("1.3")
    config_path = arguments.config_path or str(CONF)
    beside = Path(__file__).parents[1] / "cli.py"  # as for `hydra.main`
    search_path = create_automatic_config_search_path(str(beside), None, config_path)
    if arguments.config_dir:
        folder = Path(arguments.config_dir).absolute()
        if not folder.is_dir():
            raise UserError(f"--config-dir {arguments.config_dir} is not a folder.")
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    hydra = Hydra.create_main_hydra2("vfl-repro", search_path)
    let_defenses_combine(hydra)
    config_name = arguments.config_name or "config"
    overrides = arguments.overrides
    if config_name == "config":
        overrides = _with_recorded_rows(overrides)
    try:
        yield Command(hydra, config_name, overrides)
    finally:
        GlobalHydra.instance().clear()


def _with_recorded_rows(overrides: list[str]) -> list[str]:
    """With a recording and no word on the data, its own rows stand in for the default dataset."""
    has_recording = any(
        key_of(item) == "messages" and item != "messages=null" for item in overrides
    )
    groups = {key_of(item).lstrip("+").partition(".")[0] for item in overrides}
    if has_recording and not groups & {"dataset", "experiment"}:
        return [*overrides, "dataset=recorded"]
    return overrides


def folders_of(config: DictConfig) -> list[Path]:
    """Where its options were looked for, in order."""
    sources = config.hydra.runtime.config_sources
    return [Path(source.path) for source in sources if source.schema == "file"]


def groups_of(config: DictConfig) -> list[str]:
    """Ours and the user's, as far as they were chosen by one name."""
    return [group for group in config.hydra.runtime.choices if not group.startswith("hydra/")]


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=False)


def _last(key: str) -> str:
    return key.rpartition(".")[2]


def _is_worth_naming(key: str) -> bool:
    """A dataset's defaults for other groups are not: those groups may well ignore them."""
    from vfl_repro.studies.job import TASK_KEYS  # slow to import, and only mistakes need it

    if key.startswith("hydra."):
        return key.startswith(HYDRAS_SETTINGS)
    return not (key.startswith("dataset.") and _last(key) in TASK_KEYS)


def _settings(config: DictConfig, without: str) -> list[str]:
    keys = dict.fromkeys([*groups_of(config), *flatten(_plain(config))])
    return [key for key in keys if key != without and _is_worth_naming(key)]


def _hints(key: str, config: DictConfig) -> str:
    """Sentences on the settings of this name or of one like it, and on the options that have it."""
    settings = _settings(config, without=key)
    meant = [known for known in settings if _last(known) == _last(key)]
    owners = []
    for group in groups_of(config):
        for option in options_of(group, folders_of(config)).values():
            for known in filter(_is_worth_naming, [*option.keys, *option.groups]):
                is_elsewhere = known not in settings and group != "experiment"
                if is_elsewhere and (known == key or (not meant and _last(known) == key)):
                    owners.append(f"{group}={option.name} has {known}")
    if not meant and not owners:
        names = get_close_matches(_last(key).lower(), map(_last, settings), n=1, cutoff=LIKENESS)
        meant = [known for known in settings if _last(known) in names]
    meant = get_close_matches(key, meant, n=MAX_HINTS, cutoff=0)
    hints = f" Did you mean {' or '.join(map(repr, meant))}?" if meant else ""
    return hints + (f" {', and '.join(owners[:MAX_HINTS])}." if owners else "")


def _is_newer_than(stored: DictConfig, key: str) -> bool:
    """Whether today's config of the same study and logger has `key`."""
    files = [Option("", CONF / "config.yaml")]
    files += [x for x in options_of("study", [CONF]).values() if x.name == stored.get("study")]
    if OmegaConf.select(stored, "logger.mode"):
        files.append(options_of("logger", [CONF])["wandb"])
    return any(key in file.keys for file in files)


def _is_unread(key: str, config: DictConfig) -> bool:
    """Whether a built-in study would ignore `+key`. Classes refuse what they do not take."""
    from vfl_repro.records.declaration import built_in_studies
    from vfl_repro.studies.job import SUBJECT_KEYS

    top = re.split(r"[./@]", key)[0]
    study: Any = built_in_studies().get(str(config.get("study")))
    if study is None or role_of(key) is not Role.SETTING or top in (*SUBJECT_KEYS, "protocol"):
        return False
    is_interpolated = re.search(rf"\$\{{[^}}]*(?<!\w\.)\b{re.escape(top)}\b", str(_plain(config)))
    return not is_interpolated and top not in [field.name for field in fields(study)]
