"""Names of columns as people type them."""

import re
import unicodedata
from collections.abc import Sequence

from vfl_repro.errors import UserError, did_you_mean

INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff]")


def tidy(text: str) -> str:
    """The text as it looks: composed accents, single spaces, no control characters."""
    return " ".join(unicodedata.normalize("NFC", INVISIBLE.sub("", text)).split())


def loosely(name: str) -> str:
    """What "Bill Amt", "bill_amt" and "BILL.AMT" have in common."""
    folded = unicodedata.normalize("NFKC", tidy(name)).casefold()
    return re.sub(r"[\s_.\-]+", " ", folded).strip() or folded


def has_name(cells: Sequence[str], name: str) -> bool:
    wanted = loosely(name)
    if not wanted[-1:].isdigit():  # then the numbers of a wide table need no closer look
        cells = [cell for cell in cells if not cell[-1:].isdigit()]
    return wanted in map(loosely, cells)


def match_column(name: str, columns: Sequence[str]) -> str | None:
    """The column with this name, or else the only one that differs in case and punctuation."""
    if tidy(name) in columns:
        return tidy(name)
    alike = [column for column in columns if loosely(column) == loosely(name)]
    return alike[0] if len(alike) == 1 else None


def find_column(
    name: str, columns: Sequence[str], setting: str, source: object, hint: str = ""
) -> str:
    if found := match_column(name, columns):
        return found
    raise UserError(
        f"{setting}: {source} has no column {name!r}.{did_you_mean(name, columns)} "
        f"Its columns are {listing(columns, 30)}.{hint}"
    )


def listing(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def require_name(setting: str, value: object) -> str:
    # Hydra reads a column called 2024 as a number.
    if not isinstance(value, str | int | float) or value == "":
        raise UserError(f"{setting}={value} is not a name. Put a name with commas in quotes.")
    return str(value)


def require_names(setting: str, value: object) -> tuple[str, ...]:
    """A list of names, one name, or None for none."""
    if value is None:
        return ()
    names = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return tuple(require_name(setting, name) for name in names)
