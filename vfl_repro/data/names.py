"""The names of columns as people type them, and of classes."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from vfl_repro.data import limits
from vfl_repro.errors import UserError, did_you_mean

INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff]")
FEW_FRACTIONS = 20  # so many fractional labels can still be classes, such as ratings in half stars


def tidy(text: str) -> str:
    """The text as it looks: composed accents, single spaces, no control characters."""
    return " ".join(unicodedata.normalize("NFC", INVISIBLE.sub("", text)).split())


def loosely(name: str) -> str:
    """What "Bill Amt", "bill_amt" and "BILL.AMT" have in common."""
    folded = unicodedata.normalize("NFKC", tidy(name)).casefold()
    return re.sub(r"[\s_.\-]+", " ", folded).strip() or folded


def words(name: str) -> str:
    """The name's words, also where capitals set them apart: "customer id" for customerId."""
    return loosely(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def has_name(cells: Sequence[str], name: str) -> bool:
    """Whether a row's cells spell this name, however loosely."""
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
    """`match_column`, or a message about the `setting` that names a column which `source` lacks."""
    if found := match_column(name, columns):
        return found
    raise UserError(
        f"{setting}: {source} has no column {name!r}.{did_you_mean(name, columns)} "
        f"Its columns are {listing(columns, 30)}.{hint}"
    )


def listing(names: Sequence[str], most: int = 8) -> str:
    """The first few names in quotes, for a message."""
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


def number_classes(values: np.ndarray, source: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels from 0 in the order of their values, and each class's name."""
    if not np.isfinite(values).all():
        raise UserError(f"{source} has missing or infinite labels. Give every sample a class.")
    distinct, labels = np.unique(values, return_inverse=True)
    require_few_fractions(distinct, source)
    names = tuple(f"{value + 0.0:.15g}" for value in distinct)  # adding 0 turns -0 into 0
    require_classes(names, len(labels), source)
    return labels.astype(np.int64), names


def require_few_fractions(distinct: np.ndarray, source: str) -> None:
    if len(distinct) > FEW_FRACTIONS and (distinct % 1).any():
        raise UserError(
            f"{source} has {len(distinct):,} different fractional labels, which look like "
            "measurements. Only classification is supported: group them into classes."
        )


def require_classes(names: Sequence[str], samples: int, source: str) -> None:
    if not names:
        raise UserError(f"{source} has no labelled samples. Check that the file is complete.")
    if len(names) == 1:
        raise UserError(f"{source} has only one class, {names[0]!r}. Use data with two or more.")
    if len(names) > min(limits.MAX_CLASSES, max(10, samples // 2)):
        raise UserError(
            f"{source} has {len(names):,} classes for {samples:,} samples. Use labels with at "
            f"most {limits.MAX_CLASSES:,} classes and several samples of each."
        )
