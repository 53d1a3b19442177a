"""The options of each config group, as their YAML files describe them.

An option's description is its file's first comment line. It may start with the studies that the
option suits: "# Evasion, audit: ...". A key's description is the comment at the end of its line.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import yaml


@dataclass(frozen=True)
class Option:
    """One YAML file of a `group`. The main config's group is empty."""

    group: str
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    @cached_property
    def _lines(self) -> list[str]:
        return self.path.read_text(encoding="utf-8-sig", errors="replace").split("\n")

    @cached_property
    def _tree(self) -> yaml.Node | None:
        try:
            return yaml.compose("\n".join(self._lines), Loader=yaml.SafeLoader)
        except yaml.YAMLError:  # Hydra says what is wrong once the option is chosen
            return None

    @property
    def description(self) -> str:
        """The first comment line, or else a figure's title."""
        for line in self._lines:
            if line.strip() and not line.startswith("#"):
                break
            if line.strip("# ") and "@package" not in line:
                return line.lstrip("#").strip()
        titles = [value for key, _, value in _entries(self._tree) if key == "title"]
        return str(titles[0].value) if titles else ""

    def describe_for(self, study: str | None, studies: Sequence[str]) -> str | None:
        """Its description, or None if it is for other `studies`. A `study` of None takes all."""
        opening, _, rest = self.description.partition(": ")
        named = re.split(r",? and |, ", opening.lower())
        if study is None or not rest or not set(named) <= set(studies):
            return self.description
        return rest[0].upper() + rest[1:] if study in named else None

    @cached_property
    def keys(self) -> dict[str, str]:
        """Each key as a command spells it, with its comment."""
        is_global = not self.group or any("@package _global_" in line for line in self._lines)
        found = {}
        for key, name, value in _entries(self._tree, "" if is_global else f"{self.group}."):
            on_one_line = value.end_mark.line == name.end_mark.line
            end = value.end_mark if on_one_line else name.end_mark
            found[key] = self._lines[end.line][end.column :].partition(" #")[2].strip()
        return found

    @property
    def groups(self) -> list[str]:
        """Those that a study's defaults list brings."""
        return re.findall(r"^\s*- /(\w+):", "\n".join(self._lines), re.MULTILINE)


def options_of(group: str, folders: Sequence[Path]) -> dict[str, Option]:
    """By name. As in Hydra, an earlier folder's option hides a later one's."""
    paths = [path for folder in reversed(folders) for path in (folder / group).glob("*.yaml")]
    found = {path.stem: Option(group, path) for path in paths}
    return dict(sorted(found.items()))


def _entries(
    node: yaml.Node | None, prefix: str = ""
) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Each dotted key at any depth, with the nodes of its name and of its value."""
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            yield f"{prefix}{name.value}", name, value
            yield from _entries(value, f"{prefix}{name.value}.")
