"""The one exception that stands for a user's mistake, and a hint for misspelt words."""

from collections.abc import Collection
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints only that."""


def did_you_mean(word: str, choices: Collection[str]) -> str:
    """A sentence that names the nearest choice, with a leading space; empty if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
