"""The manual against the repository: its links, its index, and the keys that it names."""

import re
from pathlib import Path

import pytest
import yaml

from vfl_repro.analysis.grouping import flatten
from vfl_repro.studies.configs import CONF

ROOT = Path(__file__).resolve().parents[1]
MANUAL = {page: page.read_text(encoding="utf-8") for page in sorted(ROOT.glob("docs/*.md"))}
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *MANUAL,
    *sorted(ROOT.glob("outputs/reference/*/README.md")),
]
DECLARATIONS = ("figure", "scale", "experiment")
GROUPS = sorted(
    path.name
    for path in CONF.iterdir()
    if path.is_dir() and path.name not in (*DECLARATIONS, "study")
)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    """What GitHub calls each heading in a link."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def names_in(text):
    """Every word in backticks."""
    return set(re.findall(r"[\w.]+", " ".join(re.findall(r"`+([^`]+)`+", text))))


def keys_of(path):
    keys = flatten(yaml.safe_load(path.read_text(encoding="utf-8")))
    return {key for key in keys if not re.search("^hydra|^defaults|_target_", key)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([\w-]+\.md)", MANUAL[ROOT / "docs/README.md"])
    assert {page.name for page in MANUAL} - set(listed) == {"README.md"}


def test_the_pages_that_messages_and_comments_cite_exist():
    sources = [*ROOT.glob("vfl_repro/**/*.py"), *CONF.rglob("*.yaml")]
    text = "".join(source.read_text(encoding="utf-8") for source in sources)
    cited = set(re.findall(r"docs/[\w-]+\.md", text))
    assert "docs/extending.md" in cited
    assert [page for page in cited if not (ROOT / page).exists()] == []


@pytest.mark.parametrize(
    "path", [CONF / "config.yaml", *sorted(CONF.glob("study/*"))], ids=lambda path: path.stem
)
def test_the_manual_names_each_key_of_a_study(path):
    named = set().union(*map(names_in, MANUAL.values()))
    assert keys_of(path) - named == set()


def test_the_manual_s_tables_of_keys_name_only_keys_that_exist():
    known = {key for file in CONF.rglob("*.yaml") for key in keys_of(file)}
    known |= {f"{file.parent.name}.{key}" for file in CONF.glob("*/*") for key in keys_of(file)}
    known |= {group.name for group in CONF.iterdir()} | {"model.network"}
    tables = re.findall(r"^\| Key \| Default .*\n((?:\|.*\n)+)", "".join(MANUAL.values()), re.M)
    listed = names_in(" ".join(row.split("|")[1] for row in "".join(tables).splitlines()))
    assert "threat.beta" in listed
    assert listed - known == set()


@pytest.mark.parametrize("group", GROUPS)
def test_each_option_is_in_the_manual_and_each_of_its_keys_is_explained(group):
    """A key is explained by a page that names its option, or by a comment in its file."""
    for path in (CONF / group).iterdir():
        pages = [t for t in MANUAL.values() if re.search(f"`{path.stem}`|{group}={path.stem}", t)]
        assert pages, path
        named = {name.removeprefix(f"{group}.") for page in pages for name in names_in(page)}
        commented = re.findall(r"^ *(\w+):.*  # ", path.read_text(encoding="utf-8"), re.M)
        unnamed = keys_of(path) - named
        assert {key for key in unnamed if key.split(".")[-1] not in commented} == set(), path


def test_the_citation_file_is_of_this_version_and_cites_both_papers():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert f'version = "{citation["version"]}"' in (ROOT / "pyproject.toml").read_text()
    papers = {paper["url"].rpartition("/")[2] for paper in citation["references"]}
    assert papers == {"2408.04310", "2110.15122"}
