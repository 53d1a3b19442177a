"""What `--help` prints: the chosen study's options and settings, from their YAML files."""

import json
import textwrap
from collections.abc import Mapping
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from vfl_repro.records.overrides import part_key
from vfl_repro.studies.command import Command, folders_of, groups_of
from vfl_repro.studies.configs import CONF
from vfl_repro.studies.options import Option, options_of
from vfl_repro.studies.sweeps import key_of
from vfl_repro.support.keys import flatten

TITLE = "vfl-repro: attacks on vertical federated learning, and audits of your own models."
EXAMPLES = (
    "study=audit dataset=table dataset.path=FILE dataset.label=COLUMN minutes=10",
    "study=audit dataset=credit model=trees",
    "study=audit 'defense=[certified_training,no_gradients,drop]' 'defense.drop.parties=[2]'",
    "dataset=fashion_mnist attack=corner threat.beta=0.3 threat.queries=100",
    "dataset=table dataset.path=FILE dataset.label=COLUMN dataset.clients=4",
    "-m bandit=ets,ts,random seed=0,1,2 hydra.sweep.dir=outputs/bandits",
    "study=report runs=outputs/bandits",
    "study=simulation bandit=ets bandit.warmup=200 arms=100 rounds=5000",
    "-m study=simulation hydra/sweeper=optuna objective=regret 'bandit.warmup=range(100,900)'",
    "study=leakage dataset=cifar10 federation=vertical inversion=solve images=800",
    "study=inference dataset=credit dataset.clients=2 secret=labels defense=max_norm",
    "study=backdoor party=4 target=3 rate=0.05 defense=outlier_filter",
    "study=paper figure=ets_fig6 scale=quick",
    "study=dashboard entity=TEAM",
)
FOOTER = """\
`vfl-repro study=NAME GROUP=OPTION --help` shows the settings of other choices. -m runs a sweep,
--version prints the version, and --hydra-help lists Hydra's own flags and tab completion."""
WITHOUT_JOBS = ("report", "dashboard")  # no key or group of the main config matters to them
NAME_WIDTH = 32  # a longer name pushes only its own description to the right
VALUE_WIDTH = 72


def help_text(command: Command) -> str:
    """The help for the study and the options that `command` chooses."""
    config, lacking = command.compose(command.overrides)
    # A misspelt key is no reason to withhold the list of keys.
    overrides = [item for item in command.overrides if key_of(item) not in lacking]
    chosen = _chosen_options(command, config, overrides)
    study = config.hydra.runtime.choices.get("study")
    is_asked_for = "study" in map(key_of, overrides)
    examples = [line for line in EXAMPLES if not is_asked_for or _study_of(line) == study]

    sections = [TITLE, _section("Examples", {f"vfl-repro {line}": "" for line in examples})]
    groups = ["study", *(option.group for option in chosen), *groups_of(config)]
    settings = _keys(config, chosen)
    if study in WITHOUT_JOBS:
        groups = ["study"]
        own = options_of("study", folders_of(config))[study].keys
        settings = {row: text for row, text in settings.items() if key_of(row) in own}
    for group in filter(None, dict.fromkeys(groups)):
        sections.append(_section(f"{group}=OPTION", _options(group, config, chosen)))
    sections.append(_section("Settings of the options marked * (KEY=VALUE)", settings))
    return "\n\n".join(filter(None, [*sections, FOOTER]))


def _study_of(example: str) -> str:
    named = [word for word in example.split() if key_of(word) == "study"]
    return named[0].partition("=")[2] if named else "evasion"


def _chosen_options(command: Command, config: DictConfig, overrides: list[str]) -> list[Option]:
    """The files that make up the config, in the order in which they are merged."""
    loader = command.hydra.config_loader
    defaults = loader.compute_defaults_list(command.config_name, overrides, RunMode.MULTIRUN)
    chosen = []
    for default in defaults.defaults:
        group, _, name = str(default.config_path).removesuffix(".yaml").rpartition("/")
        if option := options_of(group, folders_of(config)).get(name):
            chosen.append(option)
    return chosen


def _options(group: str, config: DictConfig, chosen: list[Option]) -> dict[str, str]:
    choices = config.hydra.runtime.choices
    studies = list(options_of("study", folders_of(config)))
    # Our options cannot name a user's study, which therefore gets them all.
    study = choices.get("study") if choices.get("study") in options_of("study", [CONF]) else None
    rows = {}
    for option in options_of(group, folders_of(config)).values():
        # An option that another extends is merged too, but was not chosen.
        is_chosen = option.name in _names(choices[group]) if group in choices else option in chosen
        description = option.describe_for(study, studies)
        if description is not None or is_chosen:
            rows[option.name + " *" * is_chosen] = description or option.description
    return rows


def _names(choice: str | None) -> list[str]:
    """The options of a choice, which for defences may be several."""
    return (choice or "").split("+")


def _keys(config: DictConfig, chosen: list[Option]) -> dict[str, str]:
    comments = {key: text for option in chosen for key, text in option.keys.items() if text}
    for option in chosen:
        if option.group == "defense":  # in a combination its keys lie under its name
            own = f"defense.{part_key(option.name)}."
            comments |= {
                key.replace("defense.", own, 1): text for key, text in option.keys.items() if text
            }
    settings: Any = OmegaConf.to_container(config, resolve=False)
    del settings["hydra"]
    rows = {}
    for key, raw in flatten(settings).items():
        is_our_class = key.endswith("_target_") and str(raw).startswith("vfl_repro.")
        if key not in groups_of(config) and (key in comments or not is_our_class):
            rows[f"{key}={_value(config, key)}"] = comments.get(key, "")
    return rows


def _value(config: DictConfig, key: str) -> str:
    """With its interpolations filled in."""
    try:
        value = OmegaConf.select(config, key, throw_on_missing=True)
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True)
    except MissingMandatoryValue:
        return "(required)"
    except OmegaConfBaseException:
        return "(known once it runs)"
    text = value
    if not isinstance(value, str) or not value:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if isinstance(value, list):
        text = text.replace('"', "")
    text = " ".join(text.split())
    return text if len(text) <= VALUE_WIDTH else f"{text[:VALUE_WIDTH]}..."


def _section(title: str, rows: Mapping[str, str]) -> str:
    """Empty without rows."""
    width = min(NAME_WIDTH, max(map(len, rows), default=0))
    lines = [f"{name:{width}}  {text}".rstrip() for name, text in rows.items()]
    return f"{title}\n" + textwrap.indent("\n".join(lines), "  ") if rows else ""
