"""The architectures of the papers and our own, and the class that loads a user's."""

from vfl_repro.models.exported import OwnModel
from vfl_repro.models.paper import PaperModel
from vfl_repro.models.small import SmallModel

__all__ = ["OwnModel", "PaperModel", "SmallModel"]
