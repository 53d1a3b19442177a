"""A wrong value for any key of conf/ is refused before torch is loaded, which takes seconds.

One process, in which torch cannot be imported, tries them all: this file, run as a script.
"""

import copy
import gc
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
from omegaconf import OmegaConf
from scipy.io import savemat

from vfl_repro.errors import UserError
from vfl_repro.records.declaration import built_in_studies
from vfl_repro.studies import runner
from vfl_repro.studies.configs import CONF, compose
from vfl_repro.studies.job import TASK_KEYS
from vfl_repro.studies.sweeps import TOOLS

WRONG = [[{"wrong": 1}]]  # no key takes this
# What each study runs with, so that a mistake which it overlooks costs little.
STUDIES = {
    "audit": [],
    "backdoor": [],
    "evasion": [],
    "inference": [],
    "leakage": [],
    "simulation": ["rounds=2", "plots=false"],
    "dashboard": ["save=false"],
    "paper": ["figure=ets_fig8", "scale=tiny", "dry_run=true", "overrides='seed=0 arms=2'"],
    "report": [f"runs='{Path(__file__).parents[1] / 'release/0.1.0/simulation'}'"],
}
# The study in which each group's options are tried. A defence's follows from its package.
GROUPS = {
    "attack": "evasion",
    "backdoor_attack": "backdoor",
    "bandit": "simulation",
    "dataset": "evasion",
    "defense": None,
    "feature_attack": "inference",
    "federation": "leakage",
    "inversion": "leakage",
    "label_attack": "inference",
    "logger": "simulation",
    "model": "evasion",
}
# What a dataset needs before it looks at its other keys. `write_files` makes these.
OWN_FILES = {
    "multiview": {"path": "views.mat"},
    "parties": {"files": {"bank": "bank.csv", "shop": "shop.csv"}, "id": "id", "label": "y"},
    "table": {"path": "bank.csv", "label": "y", "clients": 2},
}
# Only torch can tell whether a device works, and the others are not settings of a study.
NOT_TRIED = {"device", "config_version", "data_root", "study", "protocol", "figure", "scale"}


class TooLate(BaseException):
    """The job got as far as torch or a download. No `except Exception` hides this."""


def forbid_torch_and_downloads(event, arguments):
    if event.startswith(("socket.connect", "socket.getaddrinfo")):
        raise TooLate("it went on to download")
    if event == "import" and arguments[0].partition(".")[0] == "torch":
        raise TooLate("it loaded torch")


def option_config(group, name):
    """Read without Hydra, which would take a tenth of a second for each option."""
    option = OmegaConf.load(CONF / group / f"{name}.yaml")
    for parent in option.pop("defaults", []):
        if parent != "_self_":
            option = OmegaConf.merge(option_config(group, parent), option)
    root = OmegaConf.create({"protocol": "strict", "data_root": None, group: option})
    return OmegaConf.to_container(root[group], resolve=True)


def leaves(node, path=()):
    for key, value in node.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*path, key))
        elif key != "_target_":
            yield (*path, key)


def cases():
    """A name, a config, and the paths of the keys to spoil in it."""
    configs = {}
    for study, overrides in STUDIES.items():
        config, _ = compose([f"study={study}", "logger=none", *overrides])
        if "dataset" in config and study != "leakage":  # the digits would load scikit-learn
            config["dataset"] = option_config("dataset", "table") | OWN_FILES["table"]
        configs[study] = config
        own = [path for path in leaves(config) if path[0] not in {*GROUPS, *NOT_TRIED}]
        if study in TOOLS:
            own = [path for path in own if path[0] not in ("seed", "threads", "plots")]
        yield f"study={study}", config, own
    for group, study in GROUPS.items():
        for file in sorted((CONF / group).iterdir()):
            option = option_config(group, file.stem)
            if not option:
                continue
            paths = list(leaves(option, (group,)))
            if group == "dataset":
                option |= OWN_FILES.get(file.stem, {})
                paths = [path for path in paths if path[1] not in TASK_KEYS]
            if group == "defense":
                package = option["_target_"].split(".")[1]
                study = package if package in STUDIES else "evasion"
            yield f"{group}={file.stem}", configs[study] | {group: option}, paths
    yield "study=leakage", configs["leakage"], [("dataset", "samples")]


def write_files():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    table = pd.DataFrame(rng.random((40, 3)), columns=["a", "b", "c"])
    table[["a", "b"]].assign(y=labels).to_csv("bank.csv", index_label="id")
    table[["c"]].to_csv("shop.csv", index_label="id")
    views = np.empty(2, dtype=object)
    views[:] = [rng.random((40, width)) for width in (2, 3)]
    savemat("views.mat", {"X": views, "Y": labels})


def fault(config, path):
    """What is amiss with how a wrong value at `path` is refused, if anything is."""
    spoilt = copy.deepcopy(config)
    node = spoilt
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = WRONG
    try:
        runner.run_job(spoilt, Path("run"), {}, [])
    except UserError as error:
        return None if path[-1] in str(error) else f"the message does not name it: {error}"
    except (Exception, TooLate) as error:
        return repr(error)
    return "it ran"


def test_a_wrong_value_is_refused_before_torch_loads(tmp_path):
    subprocess.run([sys.executable, __file__], cwd=tmp_path, check=True)
    faults = json.loads((tmp_path / "faults.json").read_text())
    assert {key: found for key, found in faults.items() if found} == {}
    assert {"model=small model.epochs", "study=audit threat.beta"} <= set(faults)


def test_every_study_and_every_group_with_a_class_is_tried():
    with_class = [path for path in CONF.glob("*/*.yaml") if "_target_: " in path.read_text()]
    assert {path.parent.name for path in with_class} == set(GROUPS)
    assert {*built_in_studies(), *TOOLS} == set(STUDIES)


if __name__ == "__main__":
    assert "torch" not in sys.modules
    gc.disable()
    runner.marked_unfinished = nullcontext  # or each mistake would write two files
    sys.addaudithook(forbid_torch_and_downloads)
    write_files()
    found = {
        f"{name} {'.'.join(path)}": fault(config, path)
        for name, config, paths in cases()
        for path in paths
    }
    Path("faults.json").write_text(json.dumps(found))
    os._exit(0)  # unloading the libraries would take a while
