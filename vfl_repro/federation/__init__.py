"""The one federation: its modules, the exchange across its cut layer, and its training."""

from typing import TYPE_CHECKING

from vfl_repro.support.lazy import lazy_exports

if TYPE_CHECKING:
    from vfl_repro.federation.subject import Subject as Subject

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "check": ["Examination", "Finding"],
        "combined": ["Combined"],
        "defense": ["TrainingDefense"],
        "exchange": ["Actor", "Listener", "Message"],
        "subject": ["Subject"],
    },
)
