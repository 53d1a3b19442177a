import re

import pytest
import yaml

from tests.commands import command
from vfl_repro.studies.configs import CONF
from vfl_repro.studies.options import Option, options_of
from vfl_repro.support.keys import flatten

STUDIES = list(options_of("study", [CONF]))
DECLARATIONS = ("figure", "scale", "experiment")  # nobody sets their keys on the command line


def sections(*arguments, cwd):
    """By the first word of its title, each section's rows: a name and a description."""
    text = command(*arguments, "--help", cwd=cwd).stdout
    assert "${" not in text
    found = {}
    for title, *lines in (part.splitlines() for part in text.split("\n\n")):
        rows = (line.strip().partition("  ") for line in lines)
        found[re.split("[= ]", title)[0]] = {name: text.strip() for name, _, text in rows}
    return found


def test_every_option_and_key_has_a_description():
    lacking = []
    for path in [CONF / "config.yaml", *sorted(CONF.glob("*/*.yaml"))]:
        option = Option(path.parent.name if path.parent != CONF else "", path)
        if not option.description:
            lacking.append(f"{option.group}={option.name}")
        if option.group not in DECLARATIONS:
            for key in flatten(yaml.safe_load(path.read_text(encoding="utf-8"))):
                comment = option.keys.get(key) or option.keys.get(f"{option.group}.{key}")
                if not comment and not re.search(
                    r"^(hydra\.|(defaults|study|protocol)$)|_target_", key
                ):
                    lacking.append(f"{key} in {option.group}/{option.name}")
    assert lacking == []


@pytest.mark.parametrize("study", STUDIES)
def test_a_study_s_help_has_its_own_groups_and_no_other(study, tmp_path):
    found = sections(f"study={study}", cwd=tmp_path)
    groups = {name for name in found if (CONF / name).is_dir()} - {"logger", "experiment"}
    assert groups == {"study", *options_of("study", [CONF])[study].groups}
    assert f"{study} *" in found["study"]
    assert found["Settings"]


def test_help_lists_the_options_that_suit_the_study_and_the_values_that_it_would_use(tmp_path):
    evasion = sections("protocol=authors", "dataset=credit", "warmpu=3", cwd=tmp_path)
    assert evasion["defense"]["smoothing"].startswith("Gaussian noise")
    assert not {"max_norm", "pruning"} & set(evasion["defense"])
    assert "lenet" not in evasion["model"]
    assert evasion["Settings"]["bandit.warmup=50"].startswith("t0")
    assert "bandit.posterior=std" in evasion["Settings"]

    leakage = sections("study=leakage", cwd=tmp_path)
    assert "pruning" in leakage["defense"]
    assert "smoothing" not in leakage["defense"]


def test_a_user_s_options_are_described_as_ours_are(tmp_path):
    files = {
        "bandit/mine": "# Note: mine.\n_target_: mine.Bandit\nname: 'a # b'  # its name\nbare: 1",
        "bandit/broken": "a: [",
        "bandit/elsewhere": "# Evasion and audit: not for simulations.",
        "study/own": "# @package _global_\n# My study.\ndefaults: [{/defense: none}, _self_]\n"
        "study: {_target_: mine.Study}\nsize: ???  # how many",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    found = sections("--config-dir=.", "study=simulation", "bandit=mine", cwd=tmp_path)
    assert found["bandit"]["mine *"] == "Note: mine."
    assert "broken" in found["bandit"]
    assert "elsewhere" not in found["bandit"]
    assert found["Settings"]["bandit.name=a # b"] == "its name"
    assert "bandit.bare=1" in found["Settings"]

    found = sections("--config-dir=.", "study=own", cwd=tmp_path)
    assert found["study"]["own *"] == "My study."
    assert found["Settings"]["size=(required)"] == "how many"
    assert {"smoothing", "max_norm", "pruning"} <= set(found["defense"])
