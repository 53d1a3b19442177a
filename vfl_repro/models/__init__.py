"""Bottom and top Lightning modules, the architectures built from them, and their training."""

from vfl_repro.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    __name__, {"own": ["OwnModel"], "paper": ["PaperModel"], "small": ["SmallModel"]}
)
