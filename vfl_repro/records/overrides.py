"""Settings as a command spells them. Text stays text, whatever it holds."""

import re
from typing import Any

COMBINED = "vfl_repro.federation.combined.from_config"  # the `_target_` of defense=[a,b]
WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
NOT_TEXT = ("null", "true", "false", "inf", "nan")


def part_key(option: str) -> str:
    """Under which key of `defense` an option lies when it is combined with others."""
    return re.sub(r"\W", "_", option)


def spelled(value: Any) -> str:
    """What follows the = of an override."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spelled, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if not isinstance(value, str):
        return str(value)
    if WORD.fullmatch(value) and value.lower() not in NOT_TEXT:
        return value
    # Backslashes are doubled only where they would escape something.
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    text = re.sub(r'(\\*)"', r'\1\1\\"', text)
    text = re.sub(r"(\\+)\Z", r"\1\1", text)
    return f'"{text}"'
