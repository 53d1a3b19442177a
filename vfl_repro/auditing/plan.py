"""What an audit is to examine. It is checked before any work, so it imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from math import comb
from typing import Any

from vfl_repro.auditing.gate import Requirement, read_requirements
from vfl_repro.errors import UserError, require_choice, require_flag, require_int, require_number
from vfl_repro.evasion.threat import Threat

CHECKS = ("evasion", "labels", "features", "gradients")
# Where an audit's threat differs from the paper's. None is 2, or 1 if there are only two parties.
THREAT: dict[str, Any] = {
    "reach": "any",
    "range": "value",
    "beta": 0.1,
    "queries": 300,
    "corrupt": None,
}
MAX_COALITIONS = 1000


@dataclass(frozen=True)
class Plan:
    """The fields are the config keys of the same names; see docs/audit.md."""

    checks: Sequence[str] = CHECKS
    fixes: bool = True
    betas: Sequence[float] = (0.01, 0.03, 0.3)
    minutes: float | None = None
    precision: float = 0.05
    pool: int = 2000
    examples: int = 3
    seed: int = 0
    require: Mapping[str, str] | None = None
    requirements: tuple[Requirement, ...] = field(init=False)

    def __post_init__(self) -> None:
        checks = [require_choice("checks", one, CHECKS) for one in _listed(self.checks)]
        if not checks:
            raise UserError(f"checks names nothing. Use any of: {', '.join(CHECKS)}.")
        require_flag("fixes", self.fixes)
        checked: dict[str, Any] = {
            "checks": tuple(one for one in CHECKS if one in checks),
            "betas": tuple(require_number("betas", x, above=True) for x in _listed(self.betas)),
            "precision": require_number("precision", self.precision, 0, 0.5),
            "pool": require_int("pool", self.pool, 10),
            "examples": require_int("examples", self.examples, 0, 20),
            "seed": require_int("seed", self.seed, 0, 2**32),
            "requirements": read_requirements(self.require, checks),
        }
        if self.minutes is not None:
            checked["minutes"] = require_number("minutes", self.minutes, above=True)
        for name, value in checked.items():
            object.__setattr__(self, name, value)


PLAN_KEYS = tuple(one.name for one in fields(Plan) if one.init)


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


class Scope:
    """Who may attack, and under which assumptions. Parties are numbered from 0.

    `threat` is the one that the metrics are under, with the largest coalition.
    """

    def __init__(
        self, given: Threat | Mapping[str, Any] | None, names: Sequence[str], built_in: bool
    ) -> None:
        self.names = list(names)
        self.notes = list[str]()
        if len(set(names)) < len(names):
            raise UserError("Two parties have the same name. Give each its own.")
        threat, largest = read_threat(given)
        threat = threat.for_model(built_in)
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

    def among(self, threat: Threat, parties: Sequence[int]) -> Threat:
        trusted = [one + 1 for one in range(len(self.names)) if one not in parties]
        return replace(threat, trusted=trusted, corrupt=min(threat.corrupt, len(parties)))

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
        largest = given.corrupt
    elif given is None or isinstance(given, Mapping):
        settings = THREAT | dict(given or {})
        for key in settings:
            require_choice("threat", key, [one.name for one in fields(Threat)])
        largest = settings.pop("corrupt")
        threat = Threat(**settings, corrupt=1 if largest is None else largest)
        largest = largest and threat.corrupt
    else:
        raise UserError(f"threat={given} is not valid. Give a Threat, or a dict of its settings.")
    require_choice("threat.range", threat.range, ("value", "sample"))
    require_int("threat.queries", threat.queries, 2 * threat.repeats)
    for key in ("beta", "share"):
        require_number(f"threat.{key}", getattr(threat, key), above=True)
    if threat.clamp or threat.bound_on != "rows" or threat.success != "any_row":
        raise UserError(
            "An audit keeps to the strict protocol. Leave out threat.clamp, threat.bound_on and "
            "threat.success, or use study=evasion."
        )
    return threat, largest
