"""Evasion and gradient-leakage attacks on simulated vertical federated learning."""

from typing import TYPE_CHECKING

from vfl_repro.support.lazy import lazy_exports

if TYPE_CHECKING:
    from vfl_repro.api import audit as audit
    from vfl_repro.api import audit_federation as audit_federation
    from vfl_repro.api import audit_inference as audit_inference
    from vfl_repro.api import audit_leakage as audit_leakage
    from vfl_repro.errors import UserError as UserError
    from vfl_repro.evasion.replay import replay as replay
    from vfl_repro.evasion.threat import Threat as Threat
    from vfl_repro.inference.recorded.recorder import Recorder as Recorder
    from vfl_repro.models.exported import load_model as load_model
    from vfl_repro.records.record import Record as Record
    from vfl_repro.records.record import read_record as read_record

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "errors": ["UserError"],
        "api": ["audit", "audit_federation", "audit_inference", "audit_leakage"],
        "evasion.replay": ["replay"],
        "inference.recorded.recorder": ["Recorder"],
        "models.exported": ["load_model"],
        "evasion.threat": ["Threat"],
        "records.record": ["Record", "read_record"],
    },
)
