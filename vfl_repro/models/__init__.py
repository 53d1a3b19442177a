"""The architectures of the papers and our own, and the class that loads a user's."""

from typing import TYPE_CHECKING

from vfl_repro.support.lazy import lazy_exports

if TYPE_CHECKING:
    from vfl_repro.models.exported import OwnModel as OwnModel
    from vfl_repro.models.paper import PaperModel as PaperModel
    from vfl_repro.models.small import SmallModel as SmallModel
    from vfl_repro.models.trees.model import TreeModel as TreeModel

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "exported": ["OwnModel"],
        "paper": ["PaperModel"],
        "small": ["SmallModel"],
        "trees.model": ["TreeModel"],
    },
)
