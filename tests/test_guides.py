"""The guides' examples, run as written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[1] / "docs"


def run_examples(guide, folder):
    """Save the blocks with a title, run the other Python as one script, then the commands."""
    blocks = re.findall(r'```(\w+)(?: title="(.+)")?\n((?s:.*?))```', (DOCS / guide).read_text())
    scripts = {"python": "", "sh": ""}
    for language, title, code in blocks:
        if title:
            (folder / title).parent.mkdir(parents=True, exist_ok=True)
            (folder / title).write_text(code)
        else:
            scripts[language] += code
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for command in ([sys.executable, "-c", scripts["python"]], ["bash", "-ec", scripts["sh"]]):
        options = {"cwd": folder, "env": os.environ | {"PATH": path}, "text": True}
        result = subprocess.run(command, capture_output=True, **options)
        assert result.returncode == 0, result.stderr
    return [json.loads(path.read_text()) for path in sorted(folder.rglob("summary.json"))]


@pytest.mark.skipif(sys.platform == "win32", reason="the examples use a POSIX shell")
class TestGuides:
    def test_own_model(self, tmp_path):
        from_python, from_command = run_examples("own-model.md", tmp_path)
        assert "billing" in from_python["metrics"]["best_client_names"]
        assert from_command["choices"]["model"] == "own"
        assert from_command["metrics"]["queries"] > 0

    def test_extending(self, tmp_path):
        (summary,) = run_examples("extending.md", tmp_path)
        assert summary["choices"]["bandit"] == "epsilon_greedy"
        assert summary["metrics"]["asr"] > 0
