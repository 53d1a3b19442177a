import re
from pathlib import Path

import pytest
import yaml

from vfl_repro.analysis.grouping import flatten
from vfl_repro.studies.runner.configs import CONF

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DECLARATIONS = ("figure", "scale", "experiment")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_docs_name_every_option_and_key():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    for path in CONF.rglob("*.yaml"):
        if path.parent.name not in DECLARATIONS:
            keys = [key for key in flatten(yaml.safe_load(path.read_text())) if "hydra" not in key]
            names = {path.stem, *(key.rpartition(".")[2] for key in keys)} - {"defaults"}
            assert names - words == set(), path
