"""Which of the clients' features are those of the columns in `threat.fixed`. No torch is needed."""

from collections.abc import Sequence

import numpy as np

from vfl_repro.data.names import listing
from vfl_repro.data.types import Client
from vfl_repro.errors import UserError, did_you_mean


def _columns_of(client: Client) -> Sequence[str]:
    """Empty unless it holds a table."""
    return client.holds if client.widths else ()


def require_known(fixed: Sequence[str], clients: Sequence[Client]) -> None:
    known = list(dict.fromkeys(name for client in clients for name in _columns_of(client)))
    if fixed and not known:
        raise UserError(
            "threat.fixed names columns, and no party holds one table of them. Leave it out, or "
            "give each party's features as one frame."
        )
    for name in fixed:
        if name not in known:
            raise UserError(
                f"threat.fixed names {name!r}, which is not a column.{did_you_mean(name, known)} "
                f"Use any of: {listing(known, 30)}."
            )


def features_of(fixed: Sequence[str], client: Client) -> np.ndarray:
    """Their places among a client's features. A category has several."""
    is_fixed = np.array([name in fixed for name in _columns_of(client)], bool)
    return np.flatnonzero(is_fixed.repeat(client.widths))


def notes_on(fixed: Sequence[str]) -> list[str]:
    if not fixed:
        return []
    return [
        f"Under threat.reach=features nobody edits {listing(fixed, 30)}. That does not bind a "
        "party that changes its messages, as under the other threats."
    ]
