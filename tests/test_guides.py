"""The guides' examples, run as written."""

import ast
import re
from pathlib import Path

import pytest

from tests.examples import python_blocks
from vfl_repro import read_record

DOCS = Path(__file__).resolve().parents[1] / "docs"
RELEASES = Path(__file__).parent / "release"


@pytest.mark.parametrize(
    "released",
    [*sorted(RELEASES.glob("0.1.0/guides/*.md")), RELEASES / "279bccc/guides/audit.md"],
    ids=lambda path: path.name,
)
def test_a_released_example_is_among_those_that_run_here(released):
    """To change one in its guide, have tests/release run the released form."""
    examples = re.findall(r"```.*?```", released.read_text(encoding="utf-8"), re.S)
    guide = (DOCS / released.name).read_text(encoding="utf-8")
    assert examples
    assert [example for example in examples if example not in guide] == []


def assert_asr_follows_from_the_rounds(folder):
    (summary,) = folder.rglob("summary.json")
    record = read_record(summary.parent)
    successes, attacked = record.rounds[["successes", "attacked"]].sum()
    assert record.metrics["asr"] == pytest.approx(successes / attacked)


def test_own_model(run_guide, tmp_path):
    from_python, from_command = run_guide(DOCS / "own-model.md", "plots=false", "logger=none")
    assert_asr_follows_from_the_rounds(tmp_path / "my_audit")
    assert_asr_follows_from_the_rounds(tmp_path / "outputs")
    assert "billing" in from_python["metrics"]["best_client_names"]
    assert from_command["choices"]["model"] == "own"
    metrics = from_command["metrics"]
    assert 5 <= metrics["queries"] <= 5 * 32 * 50  # rounds, samples a round, queries a sample


def test_extending(run_guide, tmp_path):
    first, second, gate, parts = run_guide(DOCS / "extending.md", "plots=false")
    assert_asr_follows_from_the_rounds(tmp_path / "outputs")
    assert parts["choices"]["bandit"] == "epsilon_greedy"
    assert first["study"] == second["study"] == "contrary"
    assert first["metrics"]["honest_error"] == second["metrics"]["honest_error"]
    assert second["metrics"]["error"] > second["metrics"]["honest_error"]
    assert "honest_error" in (tmp_path / "compared/contrary_comparison.csv").read_text()
    assert "result/error" in (tmp_path / "boards/contrary.json").read_text()
    assert gate["metrics"]["passed"]
    assert gate["metrics"]["verdict"] == "broken"
    assert "a party can spoil the model" in (tmp_path / "gate/report.html").read_text()


def test_the_audit_example(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vfl_repro.evasion.worst_case.WHITE_BOX_STEPS", 3)
    monkeypatch.setattr("vfl_repro.federation.trained.MIN_STEPS", 1)
    exec(*python_blocks(DOCS / "audit.md"), {})
    assert capsys.readouterr().out == "broken False\n"
    assert read_record("my_audit").metrics["passed"] is False


def test_the_leakage_example(capsys):
    (code,) = python_blocks(DOCS / "leakage.md")
    exec(code, {})
    assert ast.literal_eval(capsys.readouterr().out)["exact_share"] == 1
