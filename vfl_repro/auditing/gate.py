"""What `require` asks of an audit. It is read before any work, so it imports no torch.

`require` is a rule or a list of rules. A rule holds limits, and may say what they are about:

    {robust_accuracy: ">=0.5", class: default, party: shop, reach: all}
"""

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vfl_repro.analysis.pages.audit_words import STATUSES
from vfl_repro.auditing.scope import Scope
from vfl_repro.data.names import listing
from vfl_repro.data.positives import class_named
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.evasion.directions import WITHOUT_ATTACK
from vfl_repro.evasion.threat import Threat
from vfl_repro.records.declaration import Check, Metric
from vfl_repro.support.settings import Positive, checked, whole_number

# What every audit measures, whatever its checks.
ACCURACIES = (
    Metric("auc", "AUC", worse="lower", compared=True),
    *WITHOUT_ATTACK,
    Metric("balanced_accuracy", worse="lower"),
    # It comes last, since tables show the accuracies under attack as its parts.
    Metric("clean_accuracy", "Accuracy", worse="lower", compared=True),
)
SIGNS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
CONDITION = re.compile(r"\s*(>=|<=|>|<)\s*(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*")
EXAMPLE = """'+require={robust_accuracy:">=0.5"}'"""
VERDICT = "verdict"
ALL = "all"
REACHES = ("any", "features", "bounded")
OF_THREATS = ("reach", "corrupt", "beta")
QUALIFIERS = ("class", "party", *OF_THREATS, "check")
BY_CLASS = re.compile(r"(clean|robust|certified)_accuracy(_low)?")


@dataclass(frozen=True)
class Requirement:
    """One limit. It must hold for each class, party and threat that it names.

    Args:
        metric: A metric's name, or "verdict".
        sign, limit: The condition. A verdict's limit is the worst status that passes.
        checks: Those that measure it. The audit itself measures the plain accuracies.
        classes, parties, reaches, corrupt, beta: As its rule gave them, and otherwise empty.
    """

    metric: str
    sign: str
    limit: Any
    checks: tuple[str, ...] = ()
    classes: tuple[object, ...] = ()
    parties: tuple[object, ...] = ()
    reaches: tuple[str, ...] = ()
    corrupt: int | None = None
    beta: float | None = None

    @property
    def is_narrowed(self) -> bool:
        return bool(self.classes or self.parties or self.reaches or self.corrupt)

    @property
    def condition(self) -> str:
        if self.metric == VERDICT:
            return f"at least “{self.limit}”"
        return f"{self.sign} {self.limit:g}"

    def rank(self, value: Any) -> float:
        """Of two values, the one that is further on the good side has the higher rank."""
        if self.metric == VERDICT:
            return STATUSES.index(value)
        return value if self.sign.startswith(">") else -value

    def holds(self, value: Any) -> bool:
        if self.metric == VERDICT:
            return self.rank(value) >= self.rank(self.limit)
        return bool(SIGNS[self.sign](value, self.limit))

    def labels(self, class_names: Sequence[str]) -> list[int]:
        """The classes that it names, numbered from 0."""
        names = [str(name) for name in class_names]
        if self.classes == (ALL,) and ALL not in names:
            return list(range(len(names)))
        return [class_named(given, names, "require.class") for given in self.classes]

    def attackers(self, scope: Scope) -> list[int]:
        """The parties that it names, or else all that are not trusted, less those dropped."""
        numbers = set()
        for party in self.parties:
            if type(party) is int:
                number = whole_number("require.party", party, 1, len(scope.numbered)) - 1
                name = scope.numbered[number]
            else:
                name = _among("party", str(party), scope.numbered)
            if name in scope.dropped:
                continue
            number = scope.names.index(name)
            if number not in scope.untrusted:
                raise UserError(
                    f"require names the party {scope.names[number]!r}, which is trusted, and so "
                    "is not examined. Name another, or change threat.trusted."
                )
            numbers.add(number)
        return sorted(numbers if self.parties else scope.untrusted)

    def threats(self, scope: Scope) -> list[Threat]:
        """Those under which it must hold. A verdict covers all, unless it names some."""
        if "evasion" not in self.checks:
            return []
        attackers = self.attackers(scope)
        largest = min(scope.threat.corrupt, len(attackers) or 1)
        # A coalition that has lost members to a defence is as large as it can be.
        is_everyone = bool(scope.dropped) and largest >= len(attackers)
        if self.corrupt and self.corrupt > largest and not is_everyone:
            remedy = "Raise threat.corrupt" if self.corrupt <= len(attackers) else "Lower it"
            raise UserError(
                f"require has corrupt={self.corrupt}, but the largest coalition of these parties "
                f"that the audit tries has {largest}. {remedy}."
            )
        largest = min(self.corrupt or largest, largest)
        is_verdict = self.metric == VERDICT
        threats = []
        for reach in self.reaches or (REACHES if is_verdict else [scope.threat.reach]):
            beta = self.beta if self.beta and reach == "bounded" else scope.threat.beta
            changes: dict[str, Any] = {"reach": reach, "beta": beta}
            for size in range(1 if is_verdict else largest, largest + 1):
                threat = replace(scope.threat, corrupt=size, **changes)
                threats.append(scope.among(threat, attackers))
        return threats

    def check_names(self, scope: Scope, class_names: Sequence[str]) -> None:
        """Refuse a class, party or coalition that this audit does not have."""
        self.labels(class_names)
        self.attackers(scope)
        self.threats(scope)


def read_requirements(
    given: Any, checks: Sequence[Check], chosen: Collection[str]
) -> tuple[Requirement, ...]:
    """`checks` are all that are known, and `chosen` the names of those that will run."""
    reader = _Reader(checks, chosen)
    if given is None:
        return ()
    rules = _as_list(given)
    if not rules or not all(isinstance(rule, Mapping) for rule in rules):
        raise UserError(f"require={given} is not valid. Give a metric and its limit: {EXAMPLE}.")
    return tuple(requirement for rule in rules for requirement in reader.rule(rule))


class _Reader:
    def __init__(self, checks: Sequence[Check], chosen: Collection[str]) -> None:
        self.checks = {check.name: check for check in checks}
        self.chosen = chosen
        self.metrics: dict[str, tuple[Metric, Check | None]] = {
            metric.name: (metric, None) for metric in ACCURACIES
        }
        for check in checks:
            for metric in check.metrics:
                if metric.name in self.metrics:
                    raise UserError(
                        f"The check {check.name} declares the metric {metric.name}, which the "
                        "audit has already. Give it another name."
                    )
                self.metrics[metric.name] = metric, check

    def rule(self, rule: Mapping[str, Any]) -> list[Requirement]:
        about = {key: rule[key] for key in rule if key in QUALIFIERS and key not in self.metrics}
        limits = {key: rule[key] for key in rule if key not in about}
        if not limits:
            raise UserError(
                f"require={dict(rule)} is not valid. Give a metric and its limit: {EXAMPLE}."
            )
        return [
            self._verdict(limit, about) if name == VERDICT else self._limit(name, limit, about)
            for name, limit in limits.items()
        ]

    def _limit(self, name: str, condition: Any, about: Mapping[str, Any]) -> Requirement:
        if name not in self.metrics:
            raise UserError(
                f"require names {name!r}, which is not a number that the audit measures."
                f"{did_you_mean(str(name), [*self.metrics, VERDICT, *QUALIFIERS])} Use verdict or "
                f"any of: {', '.join(self.metrics)}. Narrow it with: {', '.join(QUALIFIERS)}."
            )
        metric, check = self.metrics[name]
        if check and check.name not in self.chosen:
            raise UserError(f"require names {name}, but checks leaves out {check.name}. Add it.")
        allowed = _qualifiers_of(check) - {"class"}
        _refuse_others(name, about, allowed | {"class"} if BY_CLASS.fullmatch(name) else allowed)
        sign, limit = _condition(metric, condition)
        return Requirement(name, sign, limit, (check.name,) if check else (), **_narrowing(about))

    def _verdict(self, given: Any, about: Mapping[str, Any]) -> Requirement:
        status = str(given).removeprefix(">=").strip().replace("_", " ")
        passing = STATUSES[STATUSES.index("not broken") :]
        if status not in passing:
            raise UserError(
                f"require.verdict={given} is not valid. Give the worst status that may pass: "
                f"'not broken' or 'proved safe'.{did_you_mean(status, passing)}"
            )
        narrowed = {key: value for key, value in about.items() if key != "check"}
        if "check" in about:
            names = [_among("check", name, self.checks) for name in _texts("check", about["check"])]
        else:  # all that can be narrowed in these ways
            names = [
                name
                for name, check in self.checks.items()
                if narrowed.keys() <= _qualifiers_of(check)
            ]
        for name in names:
            _refuse_others(f"the check {name}", narrowed, _qualifiers_of(self.checks[name]))
        if left_out := [name for name in names if name not in self.chosen]:
            raise UserError(
                f"require has a verdict on {', '.join(left_out)}, which checks leaves out, so it "
                f"cannot pass. Add that to checks, or say in the rule which you mean: "
                f"check:[{','.join(self.chosen)}]."
            )
        if status == "proved safe" and names != ["evasion"]:
            raise UserError(
                "Only decisions can be proved safe, so this verdict cannot pass. Add check:evasion "
                "to its rule, and require 'not broken' of the rest."
            )
        return Requirement(VERDICT, ">=", status, tuple(names), **_narrowing(narrowed))


def _qualifiers_of(check: Check | None) -> set[str]:
    if check is None or not check.by_party:
        return set()
    return {"class", "party", *OF_THREATS} if check.name == "evasion" else {"party"}


def _refuse_others(what: str, about: Collection[str], allowed: Collection[str]) -> None:
    if others := [key for key in about if key not in allowed]:
        raise UserError(
            f"In require, {others[0]} does not apply to {what}. Give that a rule of its own: "
            """'+require=[{clean_accuracy:">=0.8"},{robust_accuracy:">=0.5",reach:all}]'."""
        )


def _condition(metric: Metric, condition: Any) -> tuple[str, float]:
    if not (found := CONDITION.fullmatch(str(condition))):
        raise UserError(
            f"require.{metric.name}={condition} is not valid. Give >=, <=, > or < and a number, "
            f"in quotes: {EXAMPLE}."
        )
    limit = float(found[2])
    if metric.at_most is not None and limit > metric.at_most:
        raise UserError(
            f"{metric.name} is at most {metric.at_most:g}, so {condition} says nothing. Write 50% "
            "as 0.5."
        )
    return found[1], limit


def _narrowing(about: Mapping[str, Any]) -> dict[str, Any]:
    """A rule's qualifiers, as the fields of a `Requirement`."""
    fields: dict[str, Any] = {}
    if "class" in about:
        fields["classes"] = _several("class", about["class"])
    if "party" in about:
        fields["parties"] = _several("party", about["party"])
    if "corrupt" in about:
        fields["corrupt"] = whole_number("require.corrupt", about["corrupt"], 1)
    if "reach" in about:
        named = [_among("reach", name, (*REACHES, ALL)) for name in _texts("reach", about["reach"])]
        fields["reaches"] = REACHES if ALL in named else tuple(named)
    if "beta" in about:
        fields["beta"] = checked("require.beta", about["beta"], Positive)
        if "bounded" not in fields.setdefault("reaches", ("bounded",)):
            raise UserError("In require, beta is the size of a nudge, and needs reach:bounded.")
    return fields


def _as_list(given: Any) -> list[Any]:
    is_list = isinstance(given, Sequence) and not isinstance(given, str)
    return list(given) if is_list else [given]


def _several(key: str, given: Any) -> tuple[object, ...]:
    names = _as_list(given)
    if not names or None in names:
        raise UserError(f"require.{key}={given} names nothing. Give a name, or a list of names.")
    return tuple(names)


def _texts(key: str, given: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(str, _several(key, given))))


def _among(key: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        raise UserError(
            f"require names the {key} {name!r}, which this audit does not have."
            f"{did_you_mean(name, known)} Use any of: {listing(list(known), 12)}."
        )
    return name
