"""Runs the examples of a Markdown page as written."""

import json
import os
import re
import shlex

from tests.processes import COMMAND, run_forked


def run_examples(guide, folder, *overrides):
    """Save the blocks with a title, run the other Python as one script, then the commands.

    Each command gets `overrides` too. Returns the summaries of the runs, sorted by path.
    """
    text = guide.read_text(encoding="utf-8")
    scripts = {"python": "", "sh": ""}
    for language, title, code in re.findall(r'```(\w+)(?: title="(.+)")?\n((?s:.*?))```', text):
        if title:
            (folder / title).parent.mkdir(parents=True, exist_ok=True)
            (folder / title).write_text(code)
        else:
            scripts[language] += code
    if scripts["python"]:
        run_forked(scripts["python"], cwd=folder)
    for arguments, variables in commands(scripts["sh"]):
        run_forked(COMMAND, *arguments, *overrides, cwd=folder, env=os.environ | variables)
    return [json.loads(path.read_text()) for path in sorted(folder.rglob("summary.json"))]


def commands(script):
    """The arguments of each `vfl-repro` in a shell script, and the variables that it is given."""
    exported = {}
    for line in script.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["export"]:
            exported |= _variables(words[1:])
        elif words:
            start = words.index("vfl-repro")
            yield words[start + 1 :], exported | _variables(words[:start])


def _variables(assignments):
    return dict(assignment.split("=", 1) for assignment in assignments)


def python_blocks(guide):
    return re.findall(r"```python\n(.*?)```", guide.read_text(encoding="utf-8"), re.S)
