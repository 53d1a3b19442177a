import re
from pathlib import Path

import pytest
import yaml

from vfl_repro.analysis.grouping import flatten
from vfl_repro.studies.configs import CONF
from vfl_repro.studies.job import TASK_KEYS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DECLARATIONS = ("figure", "scale", "experiment")
# Where the configuration page sends a reader for each group's options and keys.
GROUP_PAGES = {
    "attack": ["evasion.md"],
    "bandit": ["evasion.md"],
    "dataset": ["datasets.md", "own-data.md"],
    "defense": ["configuration.md", "evasion.md", "robustness.md", "leakage.md", "inference.md"],
    "feature_attack": ["inference.md"],
    "label_attack": ["inference.md"],
    "federation": ["configuration.md"],
    "inversion": ["leakage.md"],
    "logger": ["configuration.md"],
    "model": ["configuration.md"],
    "protocol": ["configuration.md"],
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def in_tables(*pages):
    """Every word in backticks in a table of these pages."""
    lines = [line for page in pages for line in (ROOT / "docs" / page).read_text().splitlines()]
    code = re.findall(r"`([^`]+)`", " ".join(line for line in lines if line.startswith("|")))
    return {word for span in code for word in re.findall(r"[\w.]+", span)}


def keys_of(path):
    keys = flatten(yaml.safe_load(path.read_text()))
    return {key for key in keys if not re.search("^hydra|^defaults|_target_", key)}


@pytest.mark.parametrize(
    "path", [CONF / "config.yaml", *sorted(CONF.glob("study/*"))], ids=lambda p: p.stem
)
def test_the_configuration_page_has_exactly_a_study_s_keys(path):
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert keys_of(path) - in_tables("configuration.md") == set()
    rows = re.findall(r"^\| `([a-z_.]+)` \| [^|]+ \| [^|]+ \|$", page, re.MULTILINE)
    known = {key for file in CONF.rglob("*.yaml") for key in keys_of(file)}
    known |= {f"{file.parent.name}.{key}" for file in CONF.glob("*/*") for key in keys_of(file)}
    assert set(rows) - known - {group.name for group in CONF.iterdir()} == set()


@pytest.mark.parametrize("group", GROUP_PAGES)
def test_a_group_s_page_has_its_options_and_keys(group):
    listed = {word.removeprefix(f"{group}.") for word in in_tables(*GROUP_PAGES[group])}
    text = " ".join((ROOT / "docs" / page).read_text() for page in GROUP_PAGES[group])
    for path in (CONF / group).iterdir():
        assert re.search(f"`{path.stem}`|{group}={path.stem}", text), path
        assert keys_of(path) - listed - set(TASK_KEYS) == set(), path


def test_every_group_has_a_page():
    groups = {path.name for path in CONF.iterdir() if path.is_dir()}
    assert groups == {*GROUP_PAGES, *DECLARATIONS, "study"}
