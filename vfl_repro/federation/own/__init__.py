"""A user's own modules and data: loaded, probed, and adapted to the form that the studies use."""

from vfl_repro.federation.own.saved import EvasionModel, OwnModel
from vfl_repro.federation.own.validator import Validated, validate

__all__ = ["EvasionModel", "OwnModel", "Validated", "validate"]
