"""The run record, how a study declares what its records hold, and their views in wandb."""

from typing import TYPE_CHECKING

from vfl_repro.support.lazy import lazy_exports

if TYPE_CHECKING:
    from vfl_repro.records.declaration import Study as Study

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "declaration": ["Check", "Context", "Curve", "Fix", "Metric", "Study"],
        "doubts": ["Doubt", "doubts_of", "withhold"],
    },
)
