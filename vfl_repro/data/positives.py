"""Which class is the positive one: the one that a user names, or else the rare one."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from vfl_repro.data.names import listing
from vfl_repro.errors import UserError, did_you_mean

UNEVEN = 1.5  # the largest class over the smallest

Threshold = Annotated[float, Field(gt=0, lt=1)]


def is_uneven(labels: np.ndarray) -> bool:
    counts = np.unique(labels, return_counts=True)[1]
    return bool(counts.max() >= UNEVEN * counts.min())


def rare_class(labels: np.ndarray) -> int | None:
    """The rarest of the classes that occur, or None if they are about even."""
    classes, counts = np.unique(labels, return_counts=True)
    return int(classes[counts.argmin()]) if is_uneven(labels) else None


def class_named(given: object, class_names: Sequence[str], key: str = "positive") -> int:
    """The class that `key` names. A number counts from 0 only if no class is called one."""
    names = list(map(str, class_names))
    matches = [number for number, name in enumerate(names) if _spells(given, name)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UserError(
            f"{key}={given} may be any of {listing([names[number] for number in matches])}. "
            f"""Quote the name: '{key}="{names[matches[0]]}"'."""
        )
    is_whole = isinstance(given, int | np.integer) and not isinstance(given, bool)
    if is_whole and given in range(len(names)) and all(_number(name) is None for name in names):
        return int(str(given))
    raise UserError(
        f"{key}={given} is not a class. Use one of: {listing(names, 30)}."
        f"{did_you_mean(str(given), names)}"
    )


def _spells(given: object, name: str) -> bool:
    """A command line has turned `1.50` into a number, and `true` into a truth value."""
    if isinstance(given, str):
        return given == name
    if isinstance(given, bool | np.bool_):
        return name.lower() == str(given).lower()
    return _number(name) is not None and _number(name) == _number(str(given))


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
