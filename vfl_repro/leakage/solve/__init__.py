"""inversion=solve: linear algebra recovers each image's features, and descent its pixels."""

from typing import TYPE_CHECKING

from vfl_repro.support.lazy import lazy_exports

if TYPE_CHECKING:
    from vfl_repro.leakage.solve.method import Solve as Solve

# On first use, because `Solve` imports the solver for rows, which imports the unmixing from here.
__all__, __getattr__ = lazy_exports(__name__, {"method": ["Solve"]})
