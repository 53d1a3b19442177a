"""The one exception that stands for a user's mistake, and the checks that raise it."""

import math
from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral, Real


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints only that."""


def did_you_mean(word: str, choices: Collection[str]) -> str:
    """A sentence that names the nearest choice, with a leading space; empty if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        hint = did_you_mean(str(value), choices)
        raise UserError(f"{name}={value} is not known. Use one of: {', '.join(choices)}.{hint}")
    return value


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise UserError(f"{name}={value} is not valid. Use true or false.")
    return value


def require_int(name: str, value: object, low: int = 0, high: int | None = None) -> int:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if whole and isinstance(value, Real) and not isinstance(value, bool):
        number = int(value)  # type: ignore[call-overload]
        if number >= low and (high is None or number <= high):
            return number
    span = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    raise UserError(f"{name}={value} is not valid. Use a whole number {span}.")


def require_number(
    name: str, value: object, low: float = 0.0, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number in [low, high], or in (low, high] with `above`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and number <= high and (number > low if above else number >= low):
            return number
    span = f"above {low:g}" if above else f"of at least {low:g}"
    if high < math.inf:
        span += f" and at most {high:g}"
    raise UserError(f"{name}={value} is not valid. Use a number {span}.")
