"""Who may attack in an audit, and how. It is checked before any work, so it imports no torch."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import comb
from typing import Any, Literal

from vfl_repro.errors import UserError
from vfl_repro.evasion.settings import DroppingSettings
from vfl_repro.evasion.threat import Threat
from vfl_repro.support.settings import Positive, checked, from_keys, whole_number

# Where an audit's threat differs from the paper's. None is 2, or 1 if there are only two parties.
THREAT: dict[str, Any] = {
    "reach": "any",
    "range": "value",
    "beta": 0.1,
    "queries": 300,
    "corrupt": None,
}
MAX_COALITIONS = 1000
NOBODY_LEFT = "No untrusted party is left."


class Scope:
    """Who may attack, and under which assumptions. Parties are numbered from 0.

    `threat` is the one that the metrics are under, with the largest coalition. If a defence has
    `dropped` all who were `untrusted`, it says no more than how the server receives honest rows.

    Args:
        given: The threat, or its keys that differ from the audit's default.
        names: Of the model's parties.
        built_in: Whether the model is one of ours.
        label_holder: The party that is trusted unless the threat says who is.
        dropped: The parties that an exported model does without.
    """

    def __init__(
        self,
        given: Threat | Mapping[str, Any] | None,
        names: Sequence[str],
        built_in: bool,
        label_holder: str | None = None,
        dropped: Sequence[str] = (),
    ) -> None:
        names = [*names, *dropped]
        self.names = names
        self.numbered = names  # as the settings count them, whoever is dropped
        self.notes = list[str]()
        self.dropped = list[str]()
        if len(set(names)) < len(names):
            raise UserError("Two parties have the same name. Give each its own.")
        threat, largest = read_threat(given)
        threat = threat.for_model(built_in)
        names_nobody = not isinstance(given, Threat) and (given or {}).get("trusted") is None
        if names_nobody and label_holder is not None and len(names) > 1:
            threat = replace(threat, trusted=[label_holder])
            self.notes.append(
                f"{label_holder} holds the labels, and is trusted. To examine it too, set "
                "'threat.trusted=[]'."
            )
        self.untrusted = replace(threat, corrupt=1).corruptible(names)
        size = min(largest or min(2, max(1, len(names) - 1)), len(self.untrusted))
        if largest and size < largest:
            self.notes.append(f"threat.corrupt={largest} is cut to the {size} untrusted parties.")
        if threat.targeted:
            self.notes.append(
                "The audit counts a flip to any class, which includes those to threat.target."
            )
        count = sum(comb(len(self.untrusted), k) for k in range(1, size + 1))
        if count > MAX_COALITIONS:
            raise UserError(
                f"An audit tries every coalition, and {count:,} are more than the limit of "
                f"{MAX_COALITIONS:,}. Lower threat.corrupt, or search them with study=evasion."
            )
        threat = replace(threat, goal="untargeted", target=None, corrupt=size)
        self.threat = self.among(threat, self.untrusted)
        if dropped:
            self._drop(DroppingSettings(dropped))

    def without(self, dropping: DroppingSettings) -> "Scope":
        """Of the parties that stay, which are numbered anew."""
        left = copy.copy(self)
        left.notes = list(self.notes)
        left._drop(dropping)
        return left

    def _drop(self, dropping: DroppingSettings) -> None:
        threat = dropping.threat_left(self.threat, self.names)
        self.names = [self.names[party] for party in dropping.kept(self.names)]
        self.dropped = [name for name in self.numbered if name not in self.names]
        self.untrusted = threat.corruptible(self.names) if threat else ()
        self.threat = threat or replace(self.threat, trusted=[], corrupt=1)

    def attackers(self, threat: Threat) -> tuple[int, ...]:
        """Those that may attack under one of this scope's threats. There may be none."""
        if not self.untrusted or len(threat.trusted) == len(self.names):
            return ()
        return threat.corruptible(self.names)

    def among(self, threat: Threat, parties: Sequence[int]) -> Threat:
        trusted = [party + 1 for party in range(len(self.names)) if party not in parties]
        return replace(threat, trusted=trusted, corrupt=min(threat.corrupt, len(parties) or 1))

    def assumptions(self, betas: Sequence[float] = ()) -> list[Threat]:
        """From the widest to the narrowest."""
        sizes = sorted({self.threat.beta, *betas}, reverse=True)
        whole = [replace(self.threat, reach=reach) for reach in ("any", "features")]
        return whole + [replace(self.threat, reach="bounded", beta=beta) for beta in sizes]

    def coalitions(self, threat: Threat) -> list[Threat]:
        """Any one of the untrusted parties, any two of them, and so on."""
        return [replace(threat, corrupt=size) for size in range(1, self.threat.corrupt + 1)]


def read_threat(given: Threat | Mapping[str, Any] | None) -> tuple[Threat, int | None]:
    """The threat, and the largest coalition if one was given."""
    if isinstance(given, Threat):
        threat = given
        is_sized = True
    elif given is None or isinstance(given, Mapping):
        keys = THREAT | dict(given or {})
        is_sized = keys["corrupt"] is not None
        threat = from_keys(Threat, keys if is_sized else keys | {"corrupt": 1}, "threat")
    else:
        raise UserError(f"threat={given} is not valid. Give a Threat, or a dict of its settings.")
    checked("threat.range", threat.range, Literal["value", "sample"])
    whole_number("threat.queries", threat.queries, 2 * threat.repeats)
    checked("threat.beta", threat.beta, Positive)
    checked("threat.share", threat.share, Positive)
    if threat.clamp or threat.bound_on != "rows" or threat.success != "any_row":
        raise UserError(
            "An audit keeps to the strict protocol. Leave out threat.clamp, threat.bound_on and "
            "threat.success, or use study=evasion."
        )
    return threat, threat.corrupt if is_sized else None
