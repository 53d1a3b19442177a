"""study=audit: which party can do what, what can be proved, and which change helps."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from vfl_repro.auditing.gate import ACCURACIES, Requirement, read_requirements
from vfl_repro.auditing.scope import Scope, read_threat
from vfl_repro.backdoor.study import BackdoorStudy
from vfl_repro.data.positives import Threshold, class_named
from vfl_repro.errors import UserError, did_you_mean
from vfl_repro.evasion.fixed import require_known
from vfl_repro.evasion.study import EVASION
from vfl_repro.inference.study import InferenceStudy
from vfl_repro.leakage.study import GRADIENTS
from vfl_repro.records.declaration import Check, Context, Study, built_in_checks
from vfl_repro.records.record import Record
from vfl_repro.support.files import destination
from vfl_repro.support.settings import Name, Positive, Seed

if TYPE_CHECKING:
    from vfl_repro.data.types import VerticalData
    from vfl_repro.federation.subject import Subject

CHECKS = (EVASION, *InferenceStudy.audit_checks, GRADIENTS, *BackdoorStudy.audit_checks)
DEFAULT_CHECKS = tuple(check.name for check in CHECKS)


@dataclass(frozen=True)
class AuditStudy(Study):
    """The fields are the config keys of the same names; see docs/audit.md."""

    name = "audit"
    metrics = (*ACCURACIES, *(metric for check in CHECKS for metric in check.metrics))
    refuses_other_keys = True  # a misspelt +require would pass every model

    threat: Any = None
    defense: Any = None
    positive: Any = None
    threshold: Threshold | None = None
    checks: Any = DEFAULT_CHECKS
    worth: bool = True
    fixes: bool = True
    auc_budget: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    betas: Sequence[Positive] = (0.01, 0.03, 0.3)
    minutes: Positive | None = None
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    precision: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    pool: Annotated[int, Field(ge=10)] = 2000
    examples: Annotated[int, Field(ge=0, le=20)] = 3
    examples_on_page: bool = False
    seed: Seed = 0
    require: Any = None
    export: Any = None
    messages: Name | Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        read_threat(self.threat)
        destination("export", self.export, Path())
        if not self.chosen:
            raise UserError(f"checks names nothing. Use any of: {', '.join(built_in_checks())}.")
        _ = self.requirements

    @cached_property
    def _named(self) -> list[Check]:
        given = self.checks if isinstance(self.checks, list | tuple) else [self.checks]
        return [check for item in given if item is not None for check in _checks_in(item)]

    @cached_property
    def known_checks(self) -> dict[str, Check]:
        """Ours, which each have a finding even if they are left out, and then the user's."""
        known = built_in_checks()
        for check in self._named:
            if known.setdefault(check.name, check) != check:
                raise UserError(f"Two checks are called {check.name}. Give each its own name.")
        return known

    @property
    def chosen(self) -> list[str]:
        """The names of the checks to run."""
        return [name for name, check in self.known_checks.items() if check in self._named]

    @cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        return read_requirements(self.require, list(self.known_checks.values()), self.chosen)

    def check_data(self, data: "VerticalData") -> None:
        names = [client.name for client in data.clients]
        scope = Scope(
            self.threat, names, built_in=False, label_holder=data.label_holder, dropped=data.dropped
        )
        for requirement in self.requirements:
            requirement.check_names(scope, data.class_names)
        require_known(scope.threat.fixed, data.clients)
        if self.positive is not None:
            class_named(self.positive, data.class_names)

    def run(self, subject: "Subject", context: Context) -> Record:
        from vfl_repro.auditing.advice import Advice
        from vfl_repro.auditing.findings import record_of
        from vfl_repro.auditing.recommendation import add_advice
        from vfl_repro.auditing.run import Audit

        subject.decide(self.positive, self.threshold)
        require_known(read_threat(self.threat)[0].fixed, subject.clients)
        context.tracker.start()
        audit = Audit(self, subject, context)
        audit.run()
        advice = Advice(audit)
        advice.run()
        audit.close()
        record = record_of(audit)
        add_advice(record, advice)
        return record

    @classmethod
    def dashboard(cls) -> None:
        """An audit has its own page."""


def _checks_in(item: Any) -> Sequence[Check]:
    """A built-in check's name, a `Check`, a study that declares some, or the import path of one."""
    built_in = built_in_checks()
    if isinstance(item, str) and item in built_in:
        return [built_in[item]]
    found = item
    if isinstance(item, str) and "." in item:
        try:
            found = pkgutil.resolve_name(item)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(
                f"Cannot import checks={item} ({error}). Check its spelling, and install its "
                "package or add its folder to PYTHONPATH."
            ) from error
    is_study = isinstance(found, type) and issubclass(found, Study)
    checks = found.audit_checks if is_study else [found]
    if not checks or not all(isinstance(check, Check) for check in checks):
        raise UserError(
            f"checks={item} is not known. Use one of: {', '.join(built_in)}, or the import path "
            f"of a study or check of your own.{did_you_mean(str(item), built_in)}"
        )
    return checks


STUDY = AuditStudy
