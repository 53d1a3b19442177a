"""Which of our code and which keys a result depends on."""

import ast
import shutil

import numpy as np
import pytest

from vfl_repro.studies.identity import changes, identity_of
from vfl_repro.support import cache, identity, keys

MODULES = ("federation.trained", "evasion.defenses.harden", "leakage.training", "bandits.base")


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Adds a line to a file in a copy of our source, which then counts as ours."""

    def forget():
        identity._layers.cache_clear()
        identity._read_layer.cache_clear()

    def append(file):
        with (identity.SOURCE / file).open("a") as source:
            source.write("edited = True\n")
        forget()

    copy = shutil.copytree(
        identity.SOURCE, tmp_path / "source", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(identity, "SOURCE", copy)
    forget()
    yield append
    forget()


def test_an_edit_counts_for_its_layer_and_those_above(edit):
    def identities():
        return {name: identity.code_identity([f"vfl_repro.{name}"]) for name in MODULES}

    def voided_by(file):
        before = identities()
        edit(file)
        return {name.partition(".")[0] for name, now in identities().items() if now != before[name]}

    assert voided_by("analysis/pages/__init__.py") == set()
    assert voided_by("analysis/figures/plots.py") == set()
    assert voided_by("analysis/statistics.py") >= {"evasion"}
    assert voided_by("leakage/a_new_file.py") == {"leakage"}
    assert voided_by("bandits/thompson.py") == {"bandits", "evasion"}
    assert voided_by("federation/exchange.py") == {"federation", "evasion", "leakage"}
    assert voided_by("support/files.py") == {"federation", "evasion", "leakage", "bandits"}


def test_a_job_depends_on_all_our_code_but_the_figures(edit):
    config = {"study": "simulation", "seed": 0}
    stored = identity_of(config)
    edit("analysis/figures/plots.py")
    assert changes(stored, identity_of(config)) == []
    edit("studies/runner.py")
    assert changes(stored, identity_of(config)) == ["the code of vfl-repro changed"]


def test_a_user_s_study_is_hashed_like_any_group(plug_in):
    config = {"study": {"_target_": "mine.Toy"}}
    plug_in(mine="class Toy: size = 1")
    stored = identity_of(config)
    plug_in(mine="class Toy: size = 2")
    assert changes(stored, identity_of(config)) == ["the code or a file of its study changed"]


def test_the_pattern_finds_every_import_that_a_parser_does():
    for path in identity.SOURCE.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        parsed = set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                parsed.add(node.module)
            elif isinstance(node, ast.Import):
                parsed.update(alias.name for alias in node.names)
        assert set(filter(identity.is_ours, parsed)) <= set(identity.OUR_IMPORT.findall(text)), path


@pytest.mark.parametrize(
    ("key", "role"),
    [
        ("~logger", keys.Role.PLUMBING),
        ("+logger.mode=online", keys.Role.PLUMBING),
        ("hydra/launcher=joblib", keys.Role.PLUMBING),
        ("export=out", keys.Role.OUTPUT),
        ("dataset.path=a.csv", keys.Role.DATA_PLACE),
        ("dataset.files.bank", keys.Role.DATA_PLACE),
        ("dataset=path", keys.Role.SETTING),
        ("attack.threads=2", keys.Role.SETTING),
        ("plots_seen=2", keys.Role.SETTING),
    ],
)
def test_a_key_s_role_holds_below_it_and_nowhere_else(key, role):
    assert keys.role_of(key) is role


def test_an_older_cache_is_computed_again_with_one_message(empty_home, caplog):
    (cache.folder("weights") / "first.safetensors").write_bytes(b"of an older release")
    for key in ("first", "second"):
        assert cache.cached_arrays("weights", key, lambda: {"value": np.ones(1)})["value"] == 1
    (message,) = caplog.messages
    assert "older release" in message
