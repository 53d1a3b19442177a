"""A party that cheats in training, the controls that need no cheating, and the defences."""

from vfl_repro.support.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "view": ["BackdoorAttack", "PartyView", "Trigger"],
        "swap": ["Swap"],
        "filters": ["OutlierFilter", "Vflip"],
        "monitor": ["Monitor"],
        "votes": ["SeparateVote", "Unanimity"],
    },
)
