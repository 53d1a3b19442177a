"""A Lightning logger that hands each row on, whatever the process's rank."""

from collections.abc import Callable, Mapping
from typing import Any

from pytorch_lightning.loggers import Logger


class RowLogger(Logger):
    """Lightning's own loggers are silent where SLURM_PROCID is above 0, also in a lone job."""

    def __init__(self, log: Callable[[Mapping[str, Any]], None]) -> None:
        super().__init__()
        self._log = log

    @property
    def name(self) -> str:
        return "vfl-repro"

    @property
    def version(self) -> int:
        return 0

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._log(metrics)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The tracker has the whole config already."""
