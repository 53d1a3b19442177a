"""Evasion and gradient-leakage attacks on simulated vertical federated learning."""

from typing import TYPE_CHECKING

from vfl_repro.lazy import lazy_exports

if TYPE_CHECKING:
    from vfl_repro.errors import UserError as UserError
    from vfl_repro.evasion.audit import audit as audit
    from vfl_repro.evasion.threat import Threat as Threat
    from vfl_repro.records.record import Record as Record
    from vfl_repro.records.record import read_record as read_record

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "errors": ["UserError"],
        "evasion.audit": ["audit"],
        "evasion.threat": ["Threat"],
        "records.record": ["Record", "read_record"],
    },
)
