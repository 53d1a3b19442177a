"""Runs the examples of a Markdown page as written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path


def run_examples(guide, folder):
    """Save the blocks with a title, run the other Python as one script, then the commands."""
    blocks = re.findall(r'```(\w+)(?: title="(.+)")?\n((?s:.*?))```', guide.read_text())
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


def python_blocks(guide):
    return re.findall(r"```python\n(.*?)```", guide.read_text(encoding="utf-8"), re.S)
